// Turns one answer of the server into the page.

import { USUAL_SAFE_TS_AGE, drawCharts, sparkline } from "./charts.js";
import { byId, html, pill, show, table } from "./dom.js";
import { PARTS, bytes, compact, count, counted, duration, lagText } from "./format.js";
import { drawMap } from "./map.js";

/** A smaller difference between the clocks may be only a round trip. */
const NOTABLE_SKEW = 0.1;

export function showBanner(state, headline) {
  byId("banner").dataset.state = state;
  show("state", state);
  show("headline", headline);
  document.title = state === "fresh" ? "Tideline" : `${state} · Tideline`;
}

function showCopy({ regions, missing_regions: missing, incomplete_tables: tables, estimate, is_paused, bytes_per_second }) {
  if (missing === 0) return show("copy");
  const time = estimate === null ? "no estimate until regions arrive" : `about ${duration(estimate)} to go`;
  const rest = is_paused ? "paused" : time + (bytes_per_second ? `, limited to ${bytes(bytes_per_second)}/s` : "");
  const share = Math.floor((100 * regions) / (regions + missing));
  show("copy",
    html("progress", { value: regions, max: regions + missing, "aria-label": "Initial copy" }),
    html("p", { class: "note" }, `Initial copy ${share}%: ${counted(missing, "region")} of ${counted(tables, "table")} to come, ${rest}`));
}

function showTiles({ lag, safe_ts_age: age, storage, memory, queries }) {
  const tile = (id, label, figure, note, state) =>
    html("div", { id, "data-state": state }, html("dt", {}, label), html("dd", { class: "figure" }, figure), html("dd", { class: "note" }, note));
  const most = lag && PARTS.reduce((a, b) => (lag[b[0]] > lag[a[0]] ? b : a))[1].toLowerCase();
  const ageNote = age > USUAL_SAFE_TS_AGE + 5 ? "A fresh read raises it at once" : `Up to ${USUAL_SAFE_TS_AGE} s is usual`;
  show("tiles",
    tile("lag", "Visibility lag, worst of 5 s", lagText(lag), lag ? `Mostly ${most}` : "No commits, no waits", lag?.total >= 1 ? "blocked" : null),
    tile("age", "Safe-ts age", duration(age), lag?.total >= 1 ? "Of the oldest table" : ageNote),
    tile("running", "Running queries", count(queries.running), `${count(queries.waiting)} waiting; ${compact(queries.ended)} ended`),
    tile("delta", "Delta", bytes(memory.delta), `${compact(storage.delta_rows)} recent versions`),
    tile("memory", "Memory", bytes(memory.process), `Cache ${bytes(memory.cache)}${memory.queries ? `; queries ${bytes(memory.queries)}` : ""}`),
    tile("disk", "Disk", bytes(storage.used), `${bytes(storage.available)} free${storage.spilled ? `; ${bytes(storage.spilled)} spilled` : ""}`));
}

function showWindow({ window, pinned }) {
  byId("window-box").hidden = !window;
  const stop = (name, when, note) => html("li", {}, html("b", {}, name), when, html("span", { class: "note" }, note));
  const ago = (mark) => html("span", { title: `Timestamp ${mark.ts}` }, `${duration(mark.age)} ago`);
  show("window", window && [
    stop("Oldest", window.oldest.ts === "0" ? "the beginning" : ago(window.oldest), "History is kept from here"),
    stop("Pinned", pinned ? ago(pinned) : "nothing", "The oldest reader; GC waits for it"),
    stop("Safe-ts", ago(window.safe_ts), "Stale reads up to here ask nobody"),
    stop("Now", null, "A fresh read raises safe-ts to here"),
  ]);
}

function showDetail(chosen) {
  byId("detail").hidden = !chosen;
  if (!chosen) return;
  show("detail-name", chosen.name);
  show("detail-note", pill(chosen.state), " ", chosen.reason ?? `${counted(chosen.regions, "region")}, ${counted(chosen.rows, "row")}`);
  drawCharts(chosen.history);
  showWindow(chosen);
}

function showTables({ total, matching, first, rows }, chosen) {
  const regions = (row) => (row.progress < 1 ? `${count(row.regions)} (${Math.floor(row.progress * 100)}%)` : count(row.regions));
  const columns = [
    ["Table", "name", (row) => html("button", { type: "button", title: row.name, "aria-pressed": row.id === chosen }, row.name)],
    ["State", "state", (row) => pill(row.state)],
    ["Last minute", "trend", (row) => sparkline(row.history)],
    ["Visibility lag", "number", (row) => lagText(row.lag), (row) => (row.lag ? row.lag.total >= 1 && "alarm" : "quiet")],
    ["Safe-ts age", "number medium quiet", (row) => duration(row.window?.safe_ts.age)],
    ["Regions", "number minor", regions],
    ["Rows", "number minor", (row) => compact(row.rows)],
    ["Delta", "number minor", (row) => compact(row.delta_rows)],
  ];
  const attributes = (row) => ({ "data-table": row.id, class: row.id === chosen ? "chosen" : null });
  show("tables", table(columns, rows, total ? "No table matches." : "No table is replicated.", attributes));
  const range = rows.length < matching ? `${count(first + 1)}–${count(first + rows.length)} of ` : "";
  show("tables-note", `${range}${counted(matching, "table")}, those in trouble first`);
  for (const [id, isEnd] of [["previous", first === 0], ["next", first + rows.length >= matching]]) {
    byId(id).setAttribute("aria-disabled", isEnd);
    byId(id).hidden = rows.length === matching;
  }
}

function showLocks({ total, rows }) {
  const columns = [
    ["Transaction", "stamp", (lock) => html("code", {}, lock.start_ts)],
    ["Table", "", (lock) => html("span", { title: `${lock.table}, region ${lock.region}` }, lock.table)],
    ["Locks", "number short medium", (lock) => compact(lock.locks)],
    ["Age", "number short medium", (lock) => duration(lock.age)],
    ["In the way", "number short", (lock) => duration(lock.blocks_for), (lock) => lock.blocks_for >= 1 && "alarm"],
  ];
  show("locks", table(columns, rows, "No transaction holds a lock on a replicated row."));
  show("locks-note", total > rows.length ? `${rows.length} of ${count(total)}; the rest are in tideline.locks` : "");
}

function showQueries({ rows }) {
  const columns = [
    ["SQL", "", (query) => html("code", { title: query.error ?? query.sql }, query.sql)],
    ["State", "state", (query) => pill(query.state)],
    ["Waited", "number short medium", (query) => duration(query.safe_ts_wait)],
    ["Took", "number short", (query) => duration(query.elapsed)],
  ];
  show("queries", table(columns, rows, "No query has run yet."));
  show("queries-note", rows.length ? "Those that run, then the latest" : "");
}

export function showView(view) {
  byId("data").hidden = false;
  showBanner(view.state, view.headline);
  showCopy(view.copy);
  showTiles(view);
  showDetail(view.chosen);
  showTables(view.tables, view.chosen?.id);
  drawMap(view.regions, view.chosen?.id ?? null);
  showLocks(view.locks);
  showQueries(view.queries);
  const skew = `This host's is ${duration(Math.abs(view.clock_skew))} ${view.clock_skew > 0 ? "ahead" : "behind"}.`;
  show("clock", "Ages are on PD's clock. ", Math.abs(view.clock_skew) >= NOTABLE_SKEW ? skew : null);
}
