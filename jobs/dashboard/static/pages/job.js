import { query, settings } from "../api.js";
import { historyIsOff, lookUp, whenRead } from "../database.js";
import { ask } from "../dialogs.js";
import { h } from "../dom.js";
import { count, duration, moment, span } from "../format.js";
import { icon } from "../icons.js";
import { button, card, empty, fact, heading, notice, queueLink, table } from "../widgets.js";
import { actorLink } from "./actors.js";
import { jobBadge } from "./jobs.js";

export default {
  title: "Job",
  under: "jobs",
  needs: settings.database,
  subject: ({ id }) => id,
  load: ({ id }) => lookUp("job", { id }),
  draw: (live, { id = "" }, answer) => {
    const copies = answer?.found?.copies ?? [];
    const only = copies.length === 1 && copies[0];
    return [
      heading(only ? [only.actor, jobBadge(only)] : "Job", h("code", id), runButton(answer?.found)),
      whenRead(live, "This job", answer, (found) => story(found, live.now)),
    ];
  },
};

function story({ copies, history }, now) {
  const nothing = () => h(".card", empty("search", "Nothing is known of this job", history ? "It may have been pruned, or not have reached the history yet." : "It does not wait in the database. It may be delayed, running or finished."));
  return [!history && historyIsOff(), copies.length ? copies.map((job) => copy(job, copies.length > 1, history, now)) : nothing()];
}

function copy(job, several, history, now) {
  const letter = job.state === "dead" && h("a.button", { href: `${query({ letter: job.id, queue: job.queue })}#/dead` }, icon("dead"), "Open its dead letter");
  const facts = h(
    "dl.facts",
    fact("Actor", actorLink(job)),
    fact("Queue", queueLink(job.queue)),
    fact("Sent", moment(job.sent_at)),
    fact("Last change", moment(job.updated_at)),
    fact("Due", job.due_at && `${moment(job.due_at)}, in ${span(job.due_at - now)}`),
    fact("Attempts", count(job.attempts)),
    fact("Reason", job.reason === job.state ? null : job.reason),
  );
  const given = h("", h("h3", "Arguments"), h("pre", { tabindex: 0 }, job.arguments));
  return h(
    ".stack",
    { key: job.queue },
    several && h("h2.section.row", job.queue, jobBadge(job)),
    card("Details", "", h(".stack.inset", job.error && notice(job.state === "dead" ? "bad" : "warn", job.error), facts, given, letter && h("", letter))),
    history && card("Attempts", "Times are in your own time zone", attempts(job.history)),
  );
}

function attempts(rows) {
  if (!rows.length) return h("p.muted.footnote", "No attempt has been recorded.");
  const ending = ({ error, reason, duration }) => error ?? reason ?? (duration == null ? "Running" : "Succeeded");
  const columns = [
    { name: "Attempt", cell: (row) => count(row.number) },
    { name: "Started", kind: "wide", cell: (row) => moment(row.started_at) },
    { name: "Worker", kind: "wide", cell: (row) => row.worker },
    { name: "Outcome", kind: "prose", cell: (row) => [ending(row), h("small.muted.under.narrow", `${moment(row.started_at)} on ${row.worker}`)] },
    { name: "Duration", kind: "number", cell: (row) => duration(row.duration) },
  ];
  return table(columns, rows, (row) => row.started_at);
}

function runButton(found) {
  const job = found?.copies.find(({ state }) => state === "held") ?? found?.copies.find(({ state }) => state === "delayed");
  if (!job || settings.read_only) return null;
  const effect = job.state === "held" ? "It goes to the front of its line. Its limits, a pause and its order still apply." : `It will not run again at ${moment(job.due_at)}.`;
  const copies = found.copies.length > 1 ? ` That holds for each group in which this event is ${job.state}.` : "";
  const question = { title: `Run ${job.actor} now?`, text: effect + copies, verb: "Run now", path: "job/run", body: { id: job.id, version: found.version } };
  return button("play", "Run now", () => ask(question), { class: "primary" });
}
