import { query, settings } from "../api.js";
import { historyIsOff, lookUp, whenRead } from "../database.js";
import { h } from "../dom.js";
import { ago, count, moment, plural, span } from "../format.js";
import { icon } from "../icons.js";
import { link } from "../route.js";
import { badge, button, card, empty, goTo, heading, labelled, queueLink, table, textField } from "../widgets.js";

const TONES = { delayed: "info", held: "info", queued: "", running: "good", done: "good", dead: "bad", cancelled: "" };
const filtersOf = ({ arguments: given, actor, queue, state, since, until }) => ({ arguments: given, actor, queue, state, since, until });
const capital = (word) => word[0].toUpperCase() + word.slice(1);
export const jobBadge = ({ state }) => badge(capital(state), TONES[state]);

export default {
  title: "Jobs",
  symbol: "search",
  needs: settings.database,
  load: (parameters) => lookUp("jobs", filtersOf(parameters)),
  draw: (live, parameters, answer) => [
    heading("Jobs", "Find a job that waits, runs or has ended.", settings.database && byId()),
    settings.database && form(live, parameters),
    whenRead(live, "Jobs", answer?.asked === query(filtersOf(parameters)) ? answer : null, (found) => results(found, live.now)),
  ],
};

function byId() {
  const props = { name: "id", placeholder: "Open a job by its id", "aria-label": "Open a job by its id", required: true, maxlength: 255 };
  return h("form.search", { onsubmit: goTo("job") }, icon("next"), h("input", props));
}

function form(live, parameters) {
  const field = (name, placeholder, props) => labelled(capital(name), textField(name, parameters[name], placeholder, props));
  const states = Object.keys(TONES).map((state) => h("option", { value: state }, capital(state)));
  return h(
    "form.card.filters",
    { key: "filters", role: "search", onsubmit: goTo("jobs") },
    field("arguments", 'order_id=123 city="New York"', { type: "search" }),
    field("actor", "Any"),
    field("queue", "Any", { list: "queue-names" }),
    labelled("State", h("select", { name: "state", value: parameters.state ?? "" }, h("option", { value: "" }, "Any"), states)),
    field("since", "2h, or a time"),
    field("until", "2030-01-31T09:00Z"),
    button("search", "Search", null, { type: "submit", class: "primary" }),
    h("datalist", { id: "queue-names" }, live.queues.map(({ name }) => h("option", { key: name, value: name }))),
  );
}

function results({ jobs, more, history, state }, now) {
  if (!history && state !== "held") return historyIsOff();
  const note = (job) => (job.due_at ? `due in ${span(job.due_at - now)}` : job.reason !== job.state && job.reason);
  const columns = [
    { name: "Job", kind: "name", cell: (job) => h("a", { href: link("job", { id: job.id }) }, job.actor, h("span.id.muted", { title: job.id }, job.id)) },
    { name: "State", cell: (job) => [jobBadge(job), h("small.muted.under", note(job))] },
    { name: "Arguments", kind: "clipped", cell: (job) => h("code.bare", job.arguments) },
    { name: "Queue", kind: "wide", cell: (job) => queueLink(job.queue) },
    { name: "Attempts", kind: "number wide", cell: (job) => count(job.attempts) },
    { name: "Changed", kind: "number wide", cell: (job) => h("span", { title: moment(job.updated_at) }, ago(job.updated_at, now)) },
  ];
  const order = state === "held" ? "Oldest first" : "Most recently changed first";
  const list = jobs.length ? table(columns, jobs, (job) => `${job.queue}/${job.id}`) : empty("search", "No job matches", "Names and values must match in full.");
  const rest = more && h("p.muted.footnote", "There are more. Narrow the search to find them.");
  const number = more ? `The first ${count(jobs.length)}` : plural(jobs.length, "job");
  return [!history && historyIsOff(), card(state ? `${capital(state)} jobs` : "Results", jobs.length > 0 && `${number} · ${order}`, list, rest)];
}
