import { get } from "../api.js";
import { lastHour } from "../charts.js";
import { h } from "../dom.js";
import { ago, count, duration, moment, span } from "../format.js";
import { link } from "../route.js";
import { badge, card, empty, figures, heading, queueLink, searchBox, stat, table } from "../widgets.js";

export default {
  title: "Actors",
  symbol: "actor",
  needs: "Redis",
  subject: ({ actor, queue }) => (actor ? `${queue}/${actor}` : ""),
  load: ({ actor, queue }) => get("history", { actor, queue }),
  draw: (live, parameters, history) => (parameters.actor ? one : all)(live, parameters, history),
};

export const actorLink = ({ actor, queue }) => h("a", { href: link("actors", { actor, queue }) }, actor);
export const OVERDUE_SECONDS = 30;
const QUEUE = { name: "Queue", kind: "wide", cell: (row) => queueLink(row.queue) };
const COLUMNS = [
  { name: "Actor", kind: "name", cell: actorLink },
  QUEUE,
  figures("Done", (row) => row.done),
  figures("Retries", (row) => row.retried, count, "wide"),
  figures("Dead", (row) => row.dead),
  figures("Cancelled", (row) => row.cancelled, count, "wide"),
  figures("Wait p95", (row) => row.wait.p95, duration, "wide"),
  figures("Run p50", (row) => row.run.p50, duration, "wide"),
  figures("Run p95", (row) => row.run.p95, duration),
  figures("Run p99", (row) => row.run.p99, duration, "wide"),
];

function all(live, { q = "", sort }, history) {
  const matching = history?.actors.filter((row) => row.actor.toLowerCase().includes(q.trim().toLowerCase()));
  return [
    heading("Actors", "What each has done in the last hour.", searchBox("Find an actor", q)),
    live.breakers?.length > 0 && breakers(live.breakers),
    h("section.card.list", { key: "list" }, actorTable(matching, sort)),
    live.schedules?.length > 0 && schedules(live.schedules, live.now),
    !live.breakers && h("p.muted", "Open breakers and cron are not known at the moment."),
  ];
}

function one(live, { actor, queue }, history) {
  const hour = history?.actors.find((row) => row.actor === actor);
  const open = live.breakers?.filter((breaker) => breaker.name === actor);
  const cron = live.schedules?.filter((schedule) => schedule.actor === actor);
  const dead = hour?.dead ? h("a.alarm", { href: link("dead", { queue, q: actor }) }, count(hour.dead)) : count(hour?.dead);
  return [
    heading(actor, queue && ["An actor of ", queueLink(queue), ". The depth is that of the whole queue."]),
    h(
      ".stats",
      stat("Done", count(hour?.done), `in the last hour · ${count(hour?.cancelled)} cancelled`),
      stat("Retries", count(hour?.retried), `${count(hour?.deferred)} deferred`),
      stat("Dead", dead, "in the last hour"),
      stat("Run time, p95", duration(hour?.run.p95), `p50 ${duration(hour?.run.p50)} · p99 ${duration(hour?.run.p99)}`),
    ),
    lastHour(history),
    open?.length > 0 && breakers(open),
    cron?.length > 0 && schedules(cron, live.now),
  ];
}

export function actorTable(rows, sort) {
  if (!rows) return h("p.muted.loading", "The actors are not known at the moment.");
  if (!rows.length) return empty("actor", "No actors to show", "An actor is listed for an hour after it runs.");
  return table(COLUMNS, rows.toSorted((a, b) => a.actor.localeCompare(b.actor)), (row) => `${row.queue}/${row.actor}`, sort);
}

export function breakers(rows) {
  const columns = [
    { name: "Breaker", kind: "name", cell: (row) => h(".row", h("b", row.name), row.key && h("code", row.key), badge("Open", "bad")) },
    QUEUE,
    { name: "Last failure", kind: "prose wide", cell: (row) => row.error },
    { name: "Open for", kind: "number wide", cell: (row) => span(row.open_for) },
    { name: "Next probe", kind: "number", cell: (row) => (row.probe_in > 0 ? `in ${span(row.probe_in)}` : "now") },
  ];
  return card("Open breakers", "Their jobs wait, and use no retries", table(columns, rows, (row) => `${row.name}/${row.key}`));
}

export function schedules(rows, now) {
  const columns = [
    { name: "Actor", kind: "name", cell: actorLink },
    { name: "Schedule", kind: "wide", cell: (row) => [h("code", row.cron), " ", h("span.muted", row.timezone)] },
    { name: "Last run", kind: "number wide", cell: (row) => ago(row.last_run, now) },
    { name: "Next run", kind: "number wide", cell: (row) => moment(row.next_run) },
    { name: "Due in", kind: "number", cell: (row) => (now - row.next_run > OVERDUE_SECONDS ? badge("Overdue", "warn") : span(row.next_run - now)) },
  ];
  return card("Cron", "Times are in your own time zone", table(columns, rows, (row) => row.actor));
}
