import { get, settings } from "../api.js";
import { lastHour } from "../charts.js";
import { run } from "../dialogs.js";
import { h } from "../dom.js";
import { backlog, compact, count, duration, plural, rate } from "../format.js";
import { icon } from "../icons.js";
import { link } from "../route.js";
import { PATTERNS, badge, button, card, empty, figures, finding, heading, isTroubled, keysLink, queueLink, searchBox, stat, stateBadge, table, unreadable } from "../widgets.js";
import { actorTable, breakers, schedules } from "./actors.js";
import { nothingYet } from "./flow.js";

export default {
  title: "Queues",
  symbol: "queue",
  needs: "Redis",
  subject: ({ queue }) => queue,
  load: ({ queue }) => get("history", { queue }),
  draw: (live, parameters, history) => (parameters.queue ? one : all)(live, parameters, history),
};

const SHOWN_OTHERWISE = ["paused", "dead"];
const COLUMNS = [
  { name: "Queue", kind: "name", cell: (queue) => h(".row", kindIcon(queue), queueLink(queue.name), hotBadge(queue)) },
  { name: "State", cell: stateBadge },
  { ...figures("Waiting", (queue) => queue.waiting ?? queue.ready), cell: (queue) => h("span", { class: !(queue.waiting ?? queue.ready) && "faint" }, backlog(queue)) },
  figures("Running", (queue) => queue.running, count, "wide"),
  figures("Wait", (queue) => queue.wait, duration, "wide"),
  figures("In", (queue) => queue.produced_rate, rate, "wide"),
  figures("Out", (queue) => queue.delivered_rate, rate, "wide"),
  figures("Errors", (queue) => queue.error_rate, rate, "wide"),
  { ...figures("Dead", (queue) => queue.dead, count, "wide"), cell: deadLink },
  { name: "Action", kind: "action wide", cell: pauseButton },
];

function all(live, { q = "", sort }, history) {
  const needle = q.trim().toLowerCase();
  const matching = live.queues.filter((queue) => queue.name.toLowerCase().includes(needle));
  const rows = matching.toSorted((a, b) => isTroubled(b) - isTroubled(a));
  const list = rows.length ? table(COLUMNS, rows, (queue) => queue.name, sort) : empty("search", "No queue matches", "Try another name.");
  return [
    heading("Queues", live.queues_known ? `${plural(live.queues.length, "queue")}. Those that need attention come first.` : "Their number is not known at the moment.", keysLink(), searchBox("Find a queue", q)),
    h("section.card.list", live.queues.length ? list : nothingYet(live)),
    h("h2.section", "All queues, in the last hour"),
    lastHour(history),
  ];
}

function one(live, { queue: name, sort }, history) {
  const queue = live.queues.find((queue) => queue.name === name);
  if (!queue && !live.queues_known) return [heading(name, ""), h(".card", unreadable("This queue", settings.broker))];
  if (!queue) return [heading(name, ""), h(".card", empty("queue", "There is no such queue", h("a", { href: link("queues") }, "See all queues")))];
  const own = (items) => items?.filter((item) => item.queue === name);
  const about = [PATTERNS[queue.kind].name, queue.patterns.map((pattern) => [" ", h("code", pattern)])];
  return [
    heading([name, stateBadge(queue)], about, settings.database && queue.kind !== "broadcast" && keysLink(name), pauseButton(queue)),
    h(".stack.tight.findings", own(live.findings)?.filter(({ code }) => !SHOWN_OTHERWISE.includes(code)).map(finding)),
    h(
      ".stats",
      { key: "stats" },
      stat("Waiting", backlog(queue), `${count(queue.ready)} ready · ${count(queue.throttled)} throttled · ${count(queue.running)} running`),
      stat("Wait", duration(queue.wait), `${queue.workers == null ? "Unknown workers" : plural(queue.workers, "worker")}`),
      stat("Throughput", rate(queue.delivered_rate), `${rate(queue.produced_rate)} coming in`),
      stat("Dead letters", deadLink(queue), `${rate(queue.error_rate)} failing`),
    ),
    lastHour(history),
    queue.partitions.length > 0 && partitions(queue),
    own(live.breakers)?.length > 0 && breakers(own(live.breakers)),
    card("Actors", "Last hour", actorTable(history?.actors, sort)),
    own(live.schedules)?.length > 0 && schedules(own(live.schedules), live.now),
  ];
}

function partitions({ partitions, hot_partitions: hot }) {
  const deepest = Math.max(...partitions, 1);
  const bar = (ready, index) =>
    h(
      "li",
      { class: hot.includes(index) && "hot", "--fill": `${(ready / deepest) * 100}%`, "aria-label": `Partition ${index}: ${count(ready)} ready` },
      h("b", compact(ready)),
      h("span.bar"),
      h("small.muted", `#${index}`),
    );
  const note = hot.length ? `Hot: partition ${hot.join(", ")}` : "Ready jobs in each";
  return card("Partitions", note, h("ol.partitions", partitions.map(bar)));
}

function kindIcon({ kind }) {
  return h("span.kind", { class: `tone-${kind}`, title: PATTERNS[kind].name }, icon(kind));
}

function hotBadge({ hot_partitions: hot }) {
  return hot.length > 0 && h("span.wide", badge(plural(hot.length, "hot partition"), "warn"));
}

function deadLink({ name, dead }) {
  return dead ? h("a.alarm", { href: link("dead", { queue: name }) }, count(dead)) : h("span.faint", count(dead));
}

function pauseButton({ name, paused, kind }) {
  if (settings.read_only || paused == null || (kind === "broadcast" && !paused)) return null;
  const [symbol, text, path] = paused ? ["play", "Resume", "resume"] : ["pause", "Pause", "pause"];
  return button(symbol, text, () => run(path, { queue: name }), { "aria-label": `${text} ${name}` });
}
