// Asks the server once a second while the page is seen, and keeps what the user has chosen.

import { byId, show } from "./dom.js";
import { duration } from "./format.js";
import { listenToMap } from "./map.js";
import { showBanner, showView } from "./panels.js";

const PERIOD_MS = 1000;
const PATIENCE_MS = 10_000;
const THEMES = ["auto", "light", "dark"];

/** Until the user picks a table, the server charts the one that most needs attention. */
const wishes = { table: /^#table=(\d{1,18})$/.exec(location.hash)?.[1], filter: "", first: 0 };
let view = null;
let answeredAt = null;
let isPaused = false;
let asking = new AbortController();
let timer;

async function ask(signal) {
  const given = Object.entries({ ...wishes, shown: view?.chosen?.id }).filter(([, value]) => value);
  const limited = AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)]);
  const response = await fetch(`dashboard/view?${new URLSearchParams(given)}`, { signal: limited });
  return response.ok ? { answer: await response.json() } : { refusal: await response.text() };
}

async function refresh() {
  clearTimeout(timer);
  asking.abort();
  const { signal } = (asking = new AbortController());
  const started = performance.now();
  const { answer, refusal } = await ask(signal).catch(() => ({}));
  if (signal.aborted) return;
  if (!isPaused && !document.hidden) timer = setTimeout(refresh, Math.max(PERIOD_MS / 4, started + PERIOD_MS - performance.now()));
  byId("data").classList.toggle("stale", !answer);
  if (answer) {
    [view, answeredAt] = [answer, performance.now()];
    showView(view);
  } else if (refusal) {
    showBanner("waiting", refusal);
  } else {
    const age = view ? ` What follows is ${duration((performance.now() - answeredAt) / 1000)} old.` : "";
    showBanner("unreachable", `The replica does not answer.${age}`);
  }
}

function wish(changes) {
  Object.assign(wishes, changes);
  refresh();
}

function choose(table) {
  history.replaceState(null, "", `#table=${table}`);
  wish({ table });
  byId("detail").scrollIntoView({ block: "nearest" });
}

function setTheme(theme) {
  document.documentElement.dataset.theme = localStorage.theme = theme;
  show("theme", `Theme: ${theme}`);
  redraw();
}

function redraw() {
  if (view && !byId("data").classList.contains("stale")) showView(view);
}

byId("tables").addEventListener("click", ({ target }) => {
  const row = target.closest("[data-table]");
  if (row) choose(row.dataset.table);
});
byId("filter").addEventListener("input", ({ target }) => wish({ filter: target.value, first: 0 }));
for (const [id, direction] of [["previous", -1], ["next", 1]]) {
  byId(id).addEventListener("click", () => wish({ first: Math.max(0, view.tables.first + direction * view.tables.page) }));
}
byId("pause").addEventListener("click", () => {
  isPaused = !isPaused;
  show("pause", isPaused ? "Resume" : "Pause");
  refresh();
});
byId("theme").addEventListener("click", () => setTheme(THEMES[(THEMES.indexOf(localStorage.theme) + 1) % THEMES.length]));
document.addEventListener("visibilitychange", () => document.hidden || isPaused || refresh());
addEventListener("resize", redraw);
listenToMap(choose);
setTheme(THEMES.includes(localStorage.theme) ? localStorage.theme : "auto");
refresh();
