// The flow picture: entrances, queues, workers and dead queues, from left to right.

import { settings } from "./api.js";
import { h } from "./dom.js";
import { drawEdges, messagesPerDot, stillness } from "./edges.js";
import { amount, backlog, compact, count, duration, plural, rate, sum } from "./format.js";
import { icon } from "./icons.js";
import { link } from "./route.js";
import { arrivals, topology } from "./topology.js";
import { PATTERNS, card, isStuck, isTroubled, meter, stateBadge } from "./widgets.js";

const MAX_POOL_ROWS = 5;

let edges = [];

export function picture(queues, workers) {
  const shape = topology(queues, workers ?? []);
  const { lanes, pools, dead, hidden } = shape;
  edges = shape.edges;
  const noWorker = workers ? "No worker is running" : "Workers are unknown";
  const noDead = queues.some((queue) => queue.dead == null) ? vacancy("dead", "Unknown") : vacancy("check", "No dead letters");
  return card(
    "Message flow",
    scaleNote(),
    h(
      ".picture",
      h("svg.wires", { "aria-hidden": true, unmanaged: true }),
      h("svg.dots", { "aria-hidden": true, unmanaged: true }),
      h(".titles", { "aria-hidden": true }, [settings.entrances_title, "Queues", "Workers", "Dead queues"].map((name) => h("span", name))),
      h(".lanes", lanes.map(lane), more(hidden.queues, queues.some(({ state }) => state === "unknown") ? "more queue" : "quieter queue", "queues")),
      h(".column.pools", pools.length ? pools.map(pool) : vacancy("worker", noWorker), more(hidden.workers, "more worker", "workers")),
      h(".column.deaths", dead.length ? dead.map(deadQueue) : noDead, more(hidden.dead, "more queue", "dead")),
    ),
  );
}

export function connect() {
  const drawn = document.querySelector(".picture");
  if (drawn) drawEdges(drawn, edges);
}

function scaleNote() {
  if (stillness.matches) return "A thicker line carries more messages";
  return h("span.key.tone-direct", `One dot is ${plural(messagesPerDot(edges), "message")}`);
}

const bare = (name) => name.replace(/^(group|broadcast):/, "");
const more = (n, what, page) => n > 0 && h("a.more", { key: "more", href: link(page) }, `+ ${plural(n, what)}`);
const vacancy = (symbol, text) => h(".node.vacant", { title: text }, icon(symbol), h("span.wide", text));

function lane({ kind, queues }) {
  const { name, rule } = PATTERNS[kind];
  const [entrance, entranceKind] = settings.entrances[kind];
  return h(
    "section.lane",
    { key: kind, class: `tone-${kind}`, "aria-label": name },
    h("header", h("h3", name), h("span.muted", rule)),
    h(
      ".node.entrance",
      { "data-node": `entrance/${kind}`, title: entrance },
      h("span.symbol", icon(kind)),
      h(".wide", h("b", entrance), h("small.muted", entranceKind)),
    ),
    h(".column", queues.map(queueNode)),
  );
}

function queueNode(queue) {
  const { name, kind, state, wait, patterns } = queue;
  const ready = queue.waiting ?? queue.ready;
  const stuck = isStuck(queue);
  const fill = ready ? Math.min(Math.log10(1 + ready) / 4, 1) : 0;
  const rates = `${rate(arrivals(queue))} in · ${rate(queue.delivered_rate)} out`;
  return h(
    "a.node.queue",
    { key: name, "data-node": `queue/${name}`, href: link("queues", { queue: name }), class: `${kind} ${stuck ? "stuck" : state}`, title: name },
    h(
      ".row",
      h("b", bare(name)),
      patterns.length > 0 && h("code.wide", patterns.join(" ")),
      (isTroubled(queue) || state === "unknown") && stateBadge(queue),
      h("strong", backlog(queue, amount), h("span.unseen", " waiting")),
    ),
    h(
      ".row",
      h("small.muted", rates, stuck && wait > 0 && h("span.wide", ` · waits ${duration(wait)}`)),
      ready != null && h("span.slots.wide", { "--fill": `${Math.ceil(fill * 10) * 10}%` }),
    ),
  );
}

function pool({ id, workers }) {
  const total = (pick) => sum(workers, pick);
  const [first] = workers;
  const title = workers.length > 1 ? plural(workers.length, "worker") : `${first.host} ${first.pid}`;
  const busy = `${count(total(({ busy, late }) => (late ? null : busy)))} of ${count(total(({ threads }) => threads))} busy`;
  const row = (worker) =>
    h(".row", { key: worker.id }, workers.length > 1 && h("small.muted", `${worker.host} ${worker.pid}`), !worker.late && meter(worker.busy / worker.threads, "Busy threads"));
  return h(
    "a.node.pool",
    { key: id, "data-node": `pool/${id}`, href: link("workers"), title, "aria-label": `${title}, ${busy}` },
    h(".row", icon("worker"), h("b.wide", title), workers.length > 1 && h("b.narrow", workers.length)),
    h("small.muted.wide", `${rate(total((worker) => worker.rate))} · ${busy}`),
    h(".members.wide", workers.slice(0, MAX_POOL_ROWS).map(row)),
  );
}

function deadQueue({ name, dead }) {
  return h(
    "a.node.dead",
    { key: name, "data-node": `dead/${name}`, href: link("dead", { queue: name }), title: name, "aria-label": `${name}: ${plural(dead, "dead letter")}` },
    h(".row", icon("dead"), h("b.wide", bare(name)), h("strong", compact(dead))),
  );
}
