// A page of a run's steps, each as a bar on one time axis. A row opens to show the rest.

import { h } from "./dom.js";
import { count, duration, moment, plural, until } from "./format.js";
import { icon } from "./icons.js";
import { link } from "./route.js";
import { timescale } from "./timescale.js";
import { badge, fact, jobLink, notice, part } from "./widgets.js";

const KINDS = { child: "Child", undo: "Compensation", sleep: "Sleep", signal: "Signal", value: "Recorded value" };
const PHASES = {
  queued: "In the queue",
  running: "Running",
  failed: "Failed attempt",
  unrecorded: "Attempts not on record",
  waiting: "Waiting",
  ahead: "Until its deadline",
};
const STATES = { queued: ["Queued", ""], running: ["Running", "good"], waiting: ["Waiting", "info"], failed: ["Failed", "bad"], cancelled: ["Cancelled", ""] };
const MOST_LABELS = 4;

const isWait = ({ kind }) => kind === "sleep" || kind === "signal";
const length = ({ from, to }) => to - from;

export function timeline({ run, steps, now }) {
  const rows = steps.map((step) => ({ step, phases: phasesOf(step, now) }));
  const all = rows.flatMap(({ phases }) => phases);
  const work = rows.flatMap(({ step, phases }) => (step.kind === "child" ? [] : phases)).filter(({ kind }) => kind === "running" || kind === "failed");
  const scale = timescale([...steps.map((step) => step.created_at), ...all.flatMap(({ from, to }) => [from, to])], work.map(length));
  const place = ({ from, to }) => ({ "--from": String(scale.at(from)), "--to": String(scale.at(to)) });
  const fold = (each) => h("span.fold", place(each), scale.folds.length <= MOST_LABELS && h("span", duration(length(each))));
  const used = Object.entries(PHASES).filter(([kind]) => all.some((phase) => phase.kind === kind));
  const key = (kind, name) => h("span.row", h("span.swatch", { class: kind }), name);
  return h(
    ".timeline",
    { key: "timeline" },
    h(".legend", used.map(([kind, name]) => key(kind, name)), scale.folds.length > 0 && key("folded", "Not to scale")),
    h(".axis.columns", h(".times", h("span", moment(scale.first)), h("span", `+ ${duration(scale.last - scale.first)}`))),
    h(
      ".steps",
      h(".folds.columns", { "aria-hidden": true }, h(".track", scale.folds.map(fold))),
      rows.map(({ step, phases }) =>
        h(
          "details.step",
          { key: step.position, "data-step": step.position },
          h("summary.columns", title(step, now), bar(step, phases, place), outcome(step, phases, run)),
          story(step, phases),
        ),
      ),
    ),
  );
}

/** What a step was doing, from when to when. */
function phasesOf(step, now) {
  const { kind, state, created_at, started_at, due_at, attempts, failures } = step;
  if (kind === "value" || state === "ready") return [];
  const end = step.ended_at ?? now;
  const phases = [];
  let reached = Math.min(created_at, failures[0]?.started_at ?? created_at);
  const add = (kind, to) => phases.push({ kind, from: reached, to: (reached = Math.max(reached, to)) });
  if (isWait(step)) {
    add("waiting", end);
    if (state === "waiting" && due_at > end) add("ahead", due_at);
    return phases;
  }
  for (const failure of failures) {
    add("queued", failure.started_at);
    add("failed", failure.ended_at);
  }
  // A worker that died recorded no end, and only the first failures are kept.
  const inAttempt = started_at != null && (state === "running" || state === "done");
  const before = attempts > failures.length + inAttempt ? "unrecorded" : "queued";
  if (inAttempt) add(before, started_at), add("running", end);
  else if (state !== "failed" || end - reached > 0.001) add(before, end);
  return phases;
}

function title(step, now) {
  const { position, kind, name, state, attempts, due_at, job_id } = step;
  const deadline = state === "waiting" && (due_at ? `${kind === "sleep" ? "due" : "times out"} ${until(due_at, now)}` : "no deadline");
  const notes = [name && KINDS[kind], attempts > 1 && plural(attempts, "attempt"), deadline].filter(Boolean).join(" · ");
  const named = kind === "child" ? h("a", { href: link("run", { id: job_id }), title: job_id }, name) : name || KINDS[kind];
  return h(".title", icon("next"), h("span.faint", count(position)), h("p", h("b", named), " ", h("small.muted", notes)));
}

function bar({ created_at, state }, phases, place) {
  const drawn = (phase) => h("span.phase", { class: phase.kind, title: `${PHASES[phase.kind]}: ${duration(length(phase))}`, ...place(phase) });
  const point = () => h("span.point", { class: state, ...place({ from: created_at, to: created_at }) });
  return h(".track", { "aria-hidden": true }, phases.length ? phases.map(drawn) : point());
}

function outcome({ kind, state, reason }, phases, run) {
  const past = phases.filter((phase) => phase.kind !== "ahead");
  const special =
    (state === "ready" && [run.state === "done" ? "Not needed" : "Not run", ""]) ||
    (state === "failed" && kind === "signal" && reason === "timeout" && ["Timed out", "warn"]) ||
    (state === "cancelled" && kind === "undo" && ["Given up", "warn"]);
  const word = special || STATES[state];
  return h(".outcome", word && badge(...word), past.length > 0 && h("span.muted", duration(past.at(-1).to - past[0].from)));
}

function story(step, phases) {
  const { kind, state, error, reason, job_id } = step;
  const totals = [...Map.groupBy(phases, (phase) => phase.kind)].filter(([kind]) => kind !== "ahead");
  const isJob = job_id != null;
  return h(
    ".stack.inset",
    error && notice(state === "failed" ? "bad" : "warn", error),
    h(
      "dl.facts",
      fact(state === "ready" ? "Registered" : "Began", moment(step.created_at)),
      fact("Ended", step.ended_at && moment(step.ended_at)),
      fact(kind === "sleep" ? "Until" : "Deadline", step.due_at && moment(step.due_at)),
      totals.map(([kind, parts]) => fact(kind === "failed" ? plural(parts.length, "failed attempt") : PHASES[kind], duration(parts.reduce((total, each) => total + length(each), 0)))),
      fact("Reason", reason === "error" ? null : reason),
      isJob && state !== "ready" && (kind === "child" ? fact("Run", job_id) : fact("Job", jobLink(job_id))),
    ),
    h(".values", isJob && part("Arguments", step.arguments), state === "done" && kind !== "sleep" && kind !== "undo" && part(isJob ? "Result" : "Value", step.result)),
  );
}
