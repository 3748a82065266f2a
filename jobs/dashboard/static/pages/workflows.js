import { query, settings } from "../api.js";
import { lookUp, whenRead } from "../database.js";
import { h } from "../dom.js";
import { ago, count, moment, plural, until } from "../format.js";
import { link } from "../route.js";
import { badge, button, card, empty, goTo, heading, labelled, table, textField } from "../widgets.js";

const STATES = {
  stopped: ["Stopped", "warn", "The code no longer fits the record"],
  compensation_failed: ["Compensation failed", "bad", "Waits to be retried or given up"],
  failed: ["Failed", "bad", "Ended with an error"],
  pending: ["Pending", ""],
  running: ["Running", "good"],
  waiting: ["Waiting", "info"],
  cancelling: ["Cancelling", "info"],
  compensating: ["Compensating", "warn"],
  done: ["Done", "good"],
  cancelled: ["Cancelled", ""],
};
const filtersOf = ({ q, workflow, state }) => ({ q, workflow, state });
export const runBadge = ({ state }) => badge(...(STATES[state] ?? [state]));
export const runLink = (id) => h("a", { href: link("run", { id }) }, id);

export default {
  title: "Workflows",
  symbol: "timeline",
  needs: settings.database,
  load: (parameters) => lookUp("runs", filtersOf(parameters)),
  draw: (live, parameters, answer) => [
    heading("Workflows", "Find a run, and see what it has done and what it waits for."),
    settings.database && form(parameters, answer?.found?.runs ?? []),
    whenRead(live, "Workflows", answer?.asked === query(filtersOf(parameters)) ? answer : null, (found) => [
      troubled(found, filtersOf(parameters)),
      results(found, filtersOf(parameters), live.now),
    ]),
  ],
};

function form({ q, workflow, state = "" }, runs) {
  const states = Object.entries(STATES).map(([value, [name]]) => h("option", { value }, name));
  const names = [...new Set(runs.map((run) => run.workflow))].filter(Boolean).sort();
  return h(
    "form.card.filters.few",
    { key: "filters", role: "search", onsubmit: goTo("workflows") },
    labelled("Id", textField("q", q, "Any part of it", { type: "search" })),
    labelled("Workflow", textField("workflow", workflow, "Any", { list: "workflow-names" })),
    labelled("State", h("select", { name: "state", value: state }, h("option", { value: "" }, "Any"), states)),
    button("search", "Search", null, { type: "submit", class: "primary" }),
    h("datalist", { id: "workflow-names" }, names.map((name) => h("option", { key: name, value: name }))),
  );
}

function troubled({ troubled, most }, filters) {
  const tile = ([state, number]) => {
    const [name, tone, meaning] = STATES[state];
    const chosen = filters.state === state;
    return h(
      "a.card.stat",
      { class: number > 0 && tone, href: link("workflows", { ...filters, state: chosen ? null : state }), "data-stat": name, "aria-current": chosen },
      h("span.muted", name),
      h("strong", number > most ? `${count(most)}+` : count(number)),
      h("small.muted.wide", meaning),
    );
  };
  return h(".stats.troubled", { key: "troubled", role: "group", "aria-label": "Runs that need a person" }, Object.entries(troubled).map(tile));
}

export function waitOf({ state, waits_for, due_at }, now) {
  if (state === "pending") return "Has signals, and has not started";
  if (state !== "waiting") return null;
  return waits_for ? `For the signal ${waits_for}${due_at ? `, times out ${until(due_at, now)}` : ""}` : `Asleep, due ${until(due_at, now)}`;
}

function results({ runs, more }, filters, now) {
  const note = (run) => run.error ?? waitOf(run, now);
  const time = (name, field) => ({ name, kind: "number wide", cell: (run) => h("span", { title: moment(run[field]) }, ago(run[field], now)) });
  const columns = [
    { name: "Run", kind: "name", cell: (run) => [runLink(run.id), h("small.muted.under", run.workflow), h("small.muted.under.narrow", note(run))] },
    { name: "State", cell: runBadge },
    { name: "Why", kind: "clipped why wide", cell: (run) => h("span.muted", { title: note(run) }, note(run)) },
    time("Started", "started_at"),
    time("Changed", "updated_at"),
  ];
  const playground = settings.playground && [" Or start a few in the ", h("a", { href: link("playground") }, "playground"), "."];
  const none = query(filters)
    ? empty("search", "No run matches", "A workflow’s name must match in full.")
    : empty("timeline", "No runs yet", "Declare a function with ", h("code", "@jobs.workflow"), " and call its ", h("code", "start()"), ".", playground);
  const rest = more && h("p.muted.footnote", "There are more. Narrow the search to find them.");
  const number = more ? `The first ${count(runs.length)}` : plural(runs.length, "run");
  return card("Runs", runs.length > 0 && `${number} · Latest to start first`, runs.length ? table(columns, runs, (run) => run.id) : none, rest);
}
