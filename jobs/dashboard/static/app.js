// Polls the server, and draws the page that the address names.

import { settings } from "./api.js";
import { h, keepFocus, patch } from "./dom.js";
import { compact, span } from "./format.js";
import { icon } from "./icons.js";
import actors from "./pages/actors.js";
import dead from "./pages/dead.js";
import flow from "./pages/flow.js";
import job from "./pages/job.js";
import jobs from "./pages/jobs.js";
import key from "./pages/key.js";
import keys from "./pages/keys.js";
import playground from "./pages/playground.js";
import queues from "./pages/queues.js";
import run from "./pages/run.js";
import schedules from "./pages/schedules.js";
import workers from "./pages/workers.js";
import workflows from "./pages/workflows.js";
import { aged, isDown, poller, readLive, since } from "./readings.js";
import { link, route } from "./route.js";
import { badge, notice } from "./widgets.js";

const LIVE_SECONDS = 4; // Older figures show their age.
const PAGE_GOOD_SECONDS = 20;
const PAGES = { flow, queues, keys, key, actors, workers, jobs, job, workflows, run, schedules, dead, ...(settings.playground && { playground }) };
const TABS = Object.keys(PAGES).filter((name) => !PAGES[name].under);
const main = document.querySelector("main");

let shared = null; // What every page shows: {data, asked}.
let offline = null;
let own = {}; // What the current page has read for itself: {data: {view, content}, error, asked}.

function current() {
  const { page, parameters } = route();
  const name = Object.hasOwn(PAGES, page) ? page : "flow";
  return { name, page: PAGES[name], parameters, view: `${name}/${PAGES[name].subject?.(parameters) ?? ""}` };
}

async function readPage() {
  const { page, parameters, view } = current();
  return { view, content: await page.load?.(parameters) };
}

const pollLive = poller(readLive, (answer) => {
  offline = answer.error;
  if (!offline) shared = answer;
  draw();
});
const pollPage = poller(readPage, (answer) => ((own = answer), draw()));
const poll = () => (pollLive(), pollPage());

function pageData(live, { page, view }) {
  const unreadable = live.stale || (page.needs && isDown(live, page.needs));
  return own.data?.view === view && !unreadable && since(own.asked) < PAGE_GOOD_SECONDS ? own.data.content : null;
}

function draw() {
  const { name, page, parameters, view } = current();
  const focused = document.activeElement;
  const live = shared?.data.at ? aged(shared, offline) : null;
  document.title = `${page.title} · ${settings.namespace}`;
  patch(document.querySelector("nav"), TABS.map((other) => tab(other, page.under ?? name, live)));
  patch(document.getElementById("health"), settings.read_only && badge("Read-only"), health(live));
  patch(document.getElementById("problems"), problems(live));
  const content = live ? page.draw(live, parameters, pageData(live, { page, view })) : !offline && h("p.muted.loading", "Reading…");
  const around = focused.closest("main section");
  patch(main, h(".stack", { key: view }, content));
  // A row loses the focus when it moves to another place in its table, or leaves it.
  if (document.activeElement !== focused) keepFocus(focused, around);
  page.drawn?.(live, parameters);
}

function tab(name, active, live) {
  const { title, symbol } = PAGES[name];
  const letters = name === "dead" && live?.totals?.dead;
  const props = { href: link(name), "aria-current": name === active ? "page" : null };
  return h("a", props, icon(symbol), h("span", title), letters > 0 && badge(compact(letters), "bad"));
}

function health(live) {
  if (offline) return badge("Disconnected", "bad dot");
  if (!live) return badge("Connecting", "dot");
  const down = live.outages.map(({ server }) => (server === settings.database ? "Database" : server));
  if (down.length) return badge(`${down.join(" and ")} down`, "bad dot");
  return live.age > LIVE_SECONDS ? badge(`${span(live.age)} old`, "warn dot") : badge("Live", "good dot");
}

function problems(live) {
  const lastRead = (at) => (at ? ` Its figures were last read ${span(live.now - at)} ago.` : " Its figures have not been read yet.");
  if (offline || live?.stale) return notice("bad", h("strong", offline ?? "The dashboard is behind."), lastRead(live?.at), " This page keeps trying.");
  const outage = ({ server, effect, error, read_at }) =>
    notice("bad", h("strong", `${server} is down.`), lastRead(read_at), ` ${effect} This page recovers by itself.`, h("small", error));
  return live?.outages.length ? live.outages.map(outage) : own.error && notice("bad", own.error);
}

let lastView = current().view;
addEventListener("hashchange", () => {
  draw();
  poll();
  if (current().view === lastView) return;
  lastView = current().view;
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
addEventListener("keydown", (event) => {
  const box = document.querySelector("input[type=search]");
  if (event.key !== "/" || !box || event.target.closest("input, textarea, dialog")) return;
  event.preventDefault();
  box.focus();
});
addEventListener("redraw", draw);
addEventListener("resize", draw);
addEventListener("reload", poll);
document.addEventListener("visibilitychange", () => document.hidden || (draw(), poll()));
document.getElementById("skip").onclick = () => main.focus();
setInterval(() => document.hidden || !shared || since(shared.asked) < 2 || draw(), 1000); // Figures age unanswered too.
draw();
poll();
