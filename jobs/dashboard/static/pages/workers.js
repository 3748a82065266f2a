import { settings } from "../api.js";
import { ask } from "../dialogs.js";
import { h } from "../dom.js";
import { ago, bytes, count, percent, plural, rate, span, sum } from "../format.js";
import { badge, button, card, empty, fact, heading, jobLink, meter, queueLink, table, unreadable } from "../widgets.js";
import { actorLink } from "./actors.js";

const MAX_JOBS = 100;
const MAX_QUEUE_NAMES = 3;

export default {
  title: "Workers",
  symbol: "worker",
  draw: ({ workers, decisions, now }) => [
    heading("Workers", workers?.length ? summary(workers) : "The processes that run your jobs."),
    workers?.length ? [h(".workers", workers.map((worker) => process(worker, now))), running(workers, now)] : h(".card", nobody(workers)),
    autoscaler(decisions, now),
  ],
};

function summary(workers) {
  const total = (name) => sum(workers, (worker) => worker[name]);
  return `${plural(workers.length, "process", "processes")}, with ${count(total("busy"))} of ${plural(total("threads"), "thread")} busy.`;
}

function nobody(workers) {
  if (!workers) return unreadable("The workers", "their heartbeats in Redis");
  return empty("worker", "No worker is running", "Start one with ", h("code", "jobsctl worker tasks"), ".");
}

function process(worker, now) {
  const { id, host, pid, busy, threads, queues } = worker;
  const others = queues.length - MAX_QUEUE_NAMES;
  return h(
    "article.card.worker",
    { key: id },
    h(".row", h("h2", { title: host }, host), h("span.muted", `pid ${pid}`), trouble(worker, now)),
    meter(busy / threads, "Busy threads"),
    h("dl", fact("Busy", `${busy} of ${threads}`), worker.tasks > 0 && fact("Async", `${worker.busy_tasks} of ${worker.tasks}`), fact("Memory", bytes(worker.memory)), fact("Rate", rate(worker.rate)), fact("Up", span(now - worker.started_at))),
    h("small.muted", { title: queues.join(", ") }, queues.slice(0, MAX_QUEUE_NAMES).join(", "), others > 0 && ` and ${others} more`),
  );
}

function trouble({ late, seen_at, connected, alarm, draining }, now) {
  if (late) return badge(`Silent for ${span(now - seen_at)}`, "warn");
  if (!connected) return badge("Disconnected", "bad");
  return alarm ? badge("Broker alarm", "bad") : draining && badge("Draining", "warn");
}

function running(workers, now) {
  const jobs = workers.flatMap((worker) => worker.jobs.map((job) => ({ ...job, worker })));
  const oldest = jobs.sort((a, b) => a.started_at - b.started_at).slice(0, MAX_JOBS);
  const runningFor = (job) => span((job.worker.late ? job.worker.seen_at : now) - job.started_at);
  const columns = [
    { name: "Job", kind: "name", cell: (job) => [actorLink(job), h("small.muted.under", jobLink(job.id)), h("small.muted.under.narrow", `${runningFor(job)} on ${job.worker.host} ${job.worker.pid}`)] },
    { name: "Queue", kind: "wide", cell: (job) => queueLink(job.queue) },
    { name: "Worker", kind: "wide", cell: ({ worker }) => `${worker.host} ${worker.pid}` },
    { name: "Progress", kind: "prose", cell: progress },
    { name: "Attempt", kind: "number wide", cell: (job) => job.attempt },
    { name: "Running for", kind: "number wide", cell: runningFor },
    { name: "Action", kind: "action", cell: (job) => !settings.read_only && cancelButton(job) },
  ];
  const list = jobs.length ? table(columns, oldest, (job) => `${job.worker.id}/${job.queue}/${job.id}`) : empty("check", "Nothing is running", "No worker has reported a running job.");
  return card("Running jobs", jobs.length > MAX_JOBS ? `The ${MAX_JOBS} oldest` : "Oldest first", list);
}

function progress({ progress, note }) {
  if (progress == null) return h("span.faint", note || "–");
  return [h(".row", meter(progress, "Progress"), h("small", percent(progress))), h("small.muted.under", note)];
}

function cancelButton({ id, actor, queue, attempt }) {
  const copies = queue.includes(":") ? " It is an event, so its copies for other subscribers are cancelled too." : "";
  const question = {
    title: `Cancel ${actor}?`,
    text: `Job ${id} is interrupted and will not be retried. What it has already done stays done.${copies}`,
    verb: "Cancel the job",
    danger: true,
    path: "cancel",
    body: { id, attempt },
  };
  return button("close", "Cancel", () => ask(question), { "aria-label": `Cancel ${actor} ${id}` });
}

function autoscaler(decisions, now) {
  if (!decisions) return card("Autoscaler", "", h("p.muted.loading", "Its decisions are not known at the moment."));
  const change = ({ before, wanted, after, dry_run }) =>
    h(".row", h("b", `${before} → ${dry_run ? wanted : after}`), dry_run ? badge("Dry run") : wanted !== after && badge(`Wanted ${wanted}`, "warn"));
  const columns = [
    { name: "When", cell: (entry) => ago(entry.at, now) },
    { name: "Workers", cell: change },
    { name: "Reason", kind: "prose", cell: (entry) => entry.reason },
    { name: "Target", kind: "wide", cell: (entry) => h("code", entry.target) },
  ];
  const none = () => empty("clock", "No decisions yet", "They appear while ", h("code", "jobsctl autoscale"), " runs.");
  return card("Autoscaler", "Latest decisions", decisions.length ? table(columns, decisions, (entry) => entry.at) : none());
}
