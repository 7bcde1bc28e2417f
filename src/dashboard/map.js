// The heat map: a cell for each region, by table and key. It is a canvas, as there may be ten thousand.

import { byId, html, show, swatch } from "./dom.js";
import { count, counted, duration, lagText } from "./format.js";

const canvas = byId("map");
/** Cells shrink until the map is about this high. */
const HEIGHT = 280;
const SMALLEST_WIDTH = 200;
const [SMALLEST, LARGEST] = [3, 26];
/** A larger cell has room for a mark under it. */
const LARGE_CELL = 12;
/** Room for the rings around cells at the edge. */
const PAD = 6;
const HINT = "Point at a region, or use the arrow keys. N goes to the next in trouble, and Enter charts its table.";

const TROUBLE = ["blocked", "silent", "stopped"];
/** For each way to colour: the figure, and its levels as `[ink, label, upper bound in seconds]`. */
const SHADES = {
  lag: [["lag1", "< 10 ms", 0.01], ["lag2", "< 100 ms", 0.1], ["lag3", "< 1 s", 1], ["lagging", "≥ 1 s", Infinity]],
  age: [["age1", "< 5 s", 5], ["age2", "< 1 min, usual", 60], ["age3", "< 10 min", 600], ["lagging", "≥ 10 min", Infinity]],
};

let map = { cells: [], states: [] };
let chosenTable = null;
let grid = { size: LARGEST, columns: 1 };
let cursor = null;
let describing = new AbortController();

function cell(index) {
  const [table, region, state, lagMs, age] = map.cells[index];
  return { table, region, state: map.states[state], lag: lagMs === null ? null : lagMs / 1000, age };
}

function inkOf(cell, shade) {
  if (cell.state === "copying" || TROUBLE.includes(cell.state)) return cell.state;
  return cell[shade] === null ? "idle" : SHADES[shade].find(([, , bound]) => cell[shade] < bound)[0];
}

const corner = (index) => [PAD + (index % grid.columns) * grid.size, PAD + Math.floor(index / grid.columns) * grid.size];

function drawLegend(shade, inks) {
  const levels = [["idle", shade === "lag" ? "idle" : "none yet"], ...SHADES[shade]];
  const states = ["copying", ...TROUBLE].filter((state) => inks.includes(state)).map((state) => [state, state]);
  show("map-legend", [...levels, ...states].map(([ink, label]) => swatch(ink, label)));
  const swatches = [...byId("map-legend").querySelectorAll("i")];
  return Object.fromEntries(swatches.map((swatch) => [swatch.dataset.ink, getComputedStyle(swatch).color]));
}

function fitCanvas() {
  const width = Math.max(SMALLEST_WIDTH, canvas.clientWidth) - 2 * PAD;
  const size = Math.max(SMALLEST, Math.min(LARGEST, Math.floor(Math.sqrt((width * HEIGHT) / map.cells.length))));
  grid = { size, columns: Math.floor(width / size) };
  const height = Math.ceil(map.cells.length / grid.columns) * size + 2 * PAD;
  [canvas.width, canvas.height] = [(width + 2 * PAD) * devicePixelRatio, height * devicePixelRatio];
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return pen;
}

function draw() {
  const shade = byId("shade").querySelector(":checked").value;
  const cells = map.cells.map((_, index) => cell(index));
  const inks = cells.map((cell) => inkOf(cell, shade));
  const colours = drawLegend(shade, inks);
  const [pen, text] = [fitCanvas(), getComputedStyle(canvas).color];
  const side = grid.size - (grid.size > LARGE_CELL ? 4 : 1);
  const shape = (index, grow) => {
    const [x, y] = corner(index);
    pen.beginPath();
    pen.roundRect(x - grow, y - grow, side + 2 * grow, side + 2 * grow, (side > 8 ? 4 : 0) + Math.max(0, grow));
  };
  const ring = (index, colour, grow, width) => {
    shape(index, grow);
    [pen.strokeStyle, pen.lineWidth] = [colour, width];
    pen.stroke();
  };
  inks.forEach((ink, index) => {
    if (ink === "copying") return ring(index, colours[ink], -0.5, 1);
    shape(index, 0);
    pen.fillStyle = colours[ink];
    pen.fill();
  });
  pen.fillStyle = text;
  cells.forEach(({ table }, index) => {
    const [x, y] = corner(index);
    if (table === chosenTable && grid.size > LARGE_CELL) pen.fillRect(x + 2, y + side + 1, side - 4, 2);
  });
  // One small cell in trouble would be lost among thousands.
  const troubled = inks.flatMap((ink, index) => (TROUBLE.includes(ink) ? [index] : []));
  if (side <= 8 && troubled.length <= 100) troubled.forEach((index) => ring(index, colours[inks[index]], 4, 2));
  if (cursor !== null) ring(cursor, text, 1, 2);
}

async function describe() {
  describing.abort();
  if (cursor === null) return show("region", HINT);
  describing = new AbortController();
  const { table, region } = cell(cursor);
  const asked = fetch(`dashboard/region?table=${table}&region=${region}`, { signal: describing.signal });
  const found = await asked.then((response) => response.json()).catch(() => null);
  if (!found) return;
  const facts = [found.state, `lag ${lagText(found.lag)}`, `safe-ts age ${duration(found.safe_ts_age)}`];
  const leader = found.leader_store && `leader on store ${found.leader_store}`;
  show("region", html("b", {}, `Region ${region} of ${found.table}`), ": ", [...facts, leader, found.reason].filter(Boolean).join(" · "));
}

function moveTo(index) {
  const inside = index !== null && index >= 0 && index < map.cells.length;
  if ((inside ? index : null) === cursor) return;
  cursor = inside ? index : null;
  draw();
  describe();
}

function nextInTrouble() {
  const indexes = map.cells.map((_, step) => ((cursor ?? -1) + 1 + step) % map.cells.length);
  return indexes.find((index) => cell(index).state !== "fresh") ?? cursor;
}

export function drawMap(regions = map, table = chosenTable) {
  [map, chosenTable] = [regions, table];
  if (cursor >= map.cells.length) cursor = null;
  const grouped = map.per_cell > 1 ? `; a cell shows the worst of ${count(map.per_cell)}` : "";
  draw();
  show("regions-note", `${counted(map.total, "region")}, by table and key${grouped}${map.cells.length && grid.size > LARGE_CELL ? ". The charted table's are underlined" : ""}`);
  describe();
}

/** Lets the pointer and the keyboard move over the map, and `choose` a cell's table. */
export function listenToMap(choose) {
  const pointAt = ({ offsetX, offsetY }) => {
    const [column, row] = [offsetX, offsetY].map((offset) => Math.floor((offset - PAD) / grid.size));
    moveTo(column >= 0 && column < grid.columns ? row * grid.columns + column : null);
  };
  const chooseCursor = () => cursor !== null && choose(cell(cursor).table);
  canvas.addEventListener("pointermove", pointAt);
  canvas.addEventListener("click", (event) => {
    pointAt(event);
    chooseCursor();
  });
  canvas.addEventListener("keydown", (event) => {
    const [at, last] = [cursor ?? 0, map.cells.length - 1];
    const moves = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -grid.columns, ArrowDown: grid.columns, Home: -at, End: last - at };
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key in moves) moveTo(cursor === null ? 0 : Math.max(0, Math.min(last, at + moves[event.key])));
    else if (event.key.toLowerCase() === "n") moveTo(nextInTrouble());
    else if (event.key === "Enter") chooseCursor();
    else return;
    event.preventDefault();
  });
  for (const leaving of ["pointerleave", "blur"]) canvas.addEventListener(leaving, () => moveTo(null));
  byId("shade").addEventListener("change", draw);
}
