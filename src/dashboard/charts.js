// The charts of one table's history. A point is one second: `{ago, lag, commits, safe_ts_age}`.

import { byId, html, show, svg, swatch } from "./dom.js";
import { PARTS, counted, duration } from "./format.js";

const MARGIN = { left: 48, right: 4, top: 10, bottom: 20 };
const SMALLEST_WIDTH = 200;
const SPANS = [60, 120, 300];
/** CheckLeader comes every 20 s, with a timestamp that is up to one round old. */
export const USUAL_SAFE_TS_AGE = 40;
/** The steps of an axis of seconds. */
const STEPS = [0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600];

let points = [];
/** How many seconds back the pointer or the keyboard points, if it does. */
let cursor = null;

const span = () => SPANS.find((seconds) => seconds >= (points[0]?.ago ?? 0)) ?? SPANS.at(-1);

/** Scales and axes for a chart that must reach `highest`. */
function frame(id, highest) {
  const [width, height] = [Math.max(SMALLEST_WIDTH, byId(id).clientWidth), byId(id).clientHeight];
  const step = STEPS.find((step) => step * 4 >= highest) ?? Math.ceil(highest / 4 / 3600) * 3600;
  const lines = Math.ceil(highest / step);
  const [left, right, bottom] = [MARGIN.left, width - MARGIN.right, height - MARGIN.bottom];
  const x = (ago) => Math.max(left, right - (ago / span()) * (right - left));
  const y = (value) => bottom - (value / (lines * step)) * (bottom - MARGIN.top);
  const levels = Array.from({ length: lines + 1 }, (_, line) => [
    svg("line", { class: "grid", x1: left, x2: right, y1: y(line * step), y2: y(line * step) }),
    svg("text", { x: left - 8, y: y(line * step) + 4, "text-anchor": "end" }, line ? duration(line * step) : "0"),
  ]);
  const times = [[span(), "start"], [span() / 2, "middle"], [0, "end"]].map(([ago, anchor]) =>
    svg("text", { x: x(ago), y: height - 3, "text-anchor": anchor }, ago ? `${duration(ago)} ago` : "now"));
  const mark = cursor === null ? null : svg("line", { class: "cursor", x1: x(cursor), x2: x(cursor), y1: 0, y2: bottom });
  const draw = (behind, front) => show(id, svg("svg", { width, height, "aria-hidden": true }, behind, levels, times, front, mark));
  return { x, y, left, right, draw };
}

/** One bar for each second that had a lag, in a path for each part. The newest ends at the right edge. */
function bars(points, x, y, width) {
  const newest = points.at(-1)?.ago ?? 0;
  return PARTS.map(([part], index) => {
    const bar = ({ ago, lag }) => {
      const below = PARTS.slice(0, index).reduce((sum, [lower]) => sum + lag[lower], 0);
      // A lag that is small beside the largest must still differ from none.
      const top = Math.min(y(below + lag[part]), index ? Infinity : y(0) - 1);
      return `M${x(ago - newest)} ${y(below)}V${top}h${-width}V${y(below)}z`;
    };
    const drawn = points.filter(({ ago, lag }) => lag && x(ago - newest + 1) < x(ago - newest));
    return svg("path", { class: "fill", "data-ink": part, d: drawn.map(bar).join("") });
  });
}

const highestLag = (points) => Math.max(0.008, ...points.map(({ lag }) => lag?.total ?? 0));

function drawLag(point) {
  const { x, y, left, right, draw } = frame("lag-chart", highestLag(points));
  const hint = svg("text", { x: (left + right) / 2, y: 78, "text-anchor": "middle" }, "No commits and no waits in this time");
  draw(null, points.some(({ lag }) => lag) ? bars(points, x, y, (x(0) - x(1)) * 0.8) : hint);
  const commits = html("span", {}, counted(point?.commits ?? 0, "commit"), cursor === null ? "/s" : `, ${cursor} s ago`);
  show("lag-legend", PARTS.map(([part, label]) => swatch(part, label, duration(point?.lag?.[part]))), commits);
}

function drawAge(point) {
  const { x, y, left, right, draw } = frame("age-chart", Math.max(60, ...points.map((point) => point.safe_ts_age ?? 0)));
  const top = y(USUAL_SAFE_TS_AGE);
  const band = svg("rect", { class: "band", x: left, width: right - left, y: top, height: y(0) - top });
  const label = svg("text", { x: left + 6, y: top - 5 }, `Up to ${USUAL_SAFE_TS_AGE} s is usual while nobody reads`);
  const newest = points.at(-1)?.ago ?? 0;
  const line = points.map(({ ago, safe_ts_age: age }, index) =>
    age == null ? "" : `${points[index - 1]?.safe_ts_age == null ? "M" : "L"}${x(ago - newest)} ${y(age)}h0`);
  draw(band, [label, svg("path", { class: "stroke", "data-ink": "age", d: line.join("") })]);
  show("age-legend", swatch("age", "Age", duration(point?.safe_ts_age)));
}

export function drawCharts(history = points) {
  points = history;
  const newest = points.at(-1);
  const point = cursor === null ? newest : points.find(({ ago }) => Math.abs(ago - newest.ago - cursor) <= 0.5);
  drawLag(point);
  drawAge(point);
}

/** The last minute of a table's lag, at the size of a line of text. */
export function sparkline(points) {
  const [width, height, highest] = [180, 24, highestLag(points)];
  const x = (ago) => Math.max(0, width - ago * 3);
  const y = (value) => height - 1 - (value / highest) * (height - 2);
  const base = svg("line", { class: "grid", x1: 0, x2: width, y1: height - 0.5, y2: height - 0.5 });
  return svg("svg", { width, height, role: "img", "aria-label": "The last minute of lag" }, base, bars(points, x, y, 2));
}

function point(ago) {
  cursor = ago === null ? null : Math.max(0, Math.min(span() - 1, Math.round(ago)));
  drawCharts();
}

for (const chart of [byId("lag-chart"), byId("age-chart")]) {
  chart.addEventListener("pointermove", ({ clientX }) => {
    const { right, width } = chart.getBoundingClientRect();
    point(((right - MARGIN.right - clientX) / (width - MARGIN.left - MARGIN.right)) * span() - 0.5);
  });
  chart.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: 1, ArrowRight: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    point((cursor ?? 0) + step * (event.shiftKey ? 10 : 1));
  });
  for (const leaving of ["pointerleave", "blur"]) chart.addEventListener(leaving, () => point(null));
}
