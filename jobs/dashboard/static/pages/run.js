import { settings } from "../api.js";
import { lookUp, whenRead } from "../database.js";
import { ask } from "../dialogs.js";
import { h } from "../dom.js";
import { count, duration, moment, plural } from "../format.js";
import { choose, link, reload } from "../route.js";
import { timeline } from "../timeline.js";
import { button, card, empty, fact, heading, labelled, notice, pager, part, queueLink, textField } from "../widgets.js";
import { runBadge, runLink, waitOf } from "./workflows.js";

const ADVICE = {
  stopped: "It goes on by itself once a worker has code that fits its record.",
  compensation_failed: "A compensation is dead, and holds back the others. Retry it, or give it up.",
};
const typed = new Map(); // Each run's unsent signal value, which outlasts its dialog.
let sought = null; // The row that the address names, once it has been brought into view.

export default {
  title: "Run",
  under: "workflows",
  needs: settings.database,
  subject: ({ id }) => id,
  load: ({ id, page }) => lookUp("run", { id, page }),
  draw: (live, { id = "" }, answer) => {
    const run = answer?.found?.run;
    const missing = () => h(".card", empty("search", "There is no such run", "It may not have started yet, or be past its retention."));
    return [
      heading([run?.workflow ?? "Run", run && runBadge(run)], h("code.whole", id), run && !settings.read_only && buttons(answer.found)),
      whenRead(live, "This run", answer, (found) => (run ? [trouble(found), details(found), run.workflow && record(found)] : missing())),
    ];
  },
  drawn(_, { step }) {
    const row = step && document.querySelector(`[data-step="${Number(step)}"] summary`);
    if (row && row !== sought) {
      row.parentNode.open = true;
      row.focus({ preventScroll: true });
      row.scrollIntoView({ block: "center" });
    }
    sought = row;
  },
};

const placeOf = (step, { page_size }) => ({ page: Math.ceil(step / page_size), step });
const seekAgain = () => ((sought = null), reload()); // The address may name that step already.

function trouble(found) {
  const { run, last_failed } = found;
  if (!run.error && !ADVICE[run.state]) return null;
  const failed = last_failed && [" ", h("a", { href: link("run", { id: run.id, ...placeOf(last_failed, found) }), onclick: seekAgain }, `Go to step ${count(last_failed)}`)];
  return h("", { key: "trouble" }, notice(run.state === "stopped" ? "warn" : "bad", run.error, h("small", ADVICE[run.state], failed)));
}

function details({ run, signals, arguments: given, result, now }) {
  const kept = [...Map.groupBy(signals, (name) => name)].map(([name, { length }]) => (length > 1 ? `${name} × ${count(length)}` : name));
  const facts = h(
    "dl.facts",
    fact("Workflow", run.workflow && h("a", { href: link("workflows", { workflow: run.workflow }) }, run.workflow)),
    fact("Queue", run.queue && queueLink(run.queue)),
    fact("Parent", run.parent && runLink(run.parent)),
    fact("Started", run.workflow && moment(run.started_at)),
    run.ended_at ? fact("Ended", `${moment(run.ended_at)}, after ${duration(run.ended_at - run.started_at)}`) : fact("Last change", moment(run.updated_at)),
    fact("Waits", waitOf(run, now)),
    fact("Signals not yet taken", kept.join(", ") || null),
  );
  const values = run.workflow && h(".values", part("Arguments", given), run.state === "done" && part("Result", result));
  return card("Details", "", h(".stack.inset", facts, values));
}

function record(found) {
  const { steps, step_count, pages } = found;
  if (!steps.length) return card("Timeline", "", h("p.muted.footnote", "No step is on record."));
  const onsubmit = (event) => {
    event.preventDefault();
    choose(placeOf(event.target.elements.step.valueAsNumber, found));
    seekAgain();
  };
  const box = { name: "step", type: "number", min: 1, max: step_count, required: true, placeholder: "Step", "aria-label": "Go to a step by its number" };
  const jump = h("form.buttons.jump", { onsubmit }, h("input.field", box), h("button.button", "Go"));
  const last = h("button.button", { onclick: () => choose({ page: pages }), "aria-disabled": found.page === pages }, "Last");
  const range = pages > 1 ? `Steps ${count(steps[0].position)} to ${count(steps.at(-1).position)} of ${count(step_count)}` : plural(step_count, "step");
  const turning = pages > 1 && h(".turning", { key: "turning" }, jump, h(".buttons", pager(found, "Previous", "Next"), last));
  return card("Timeline", `${range} · Times are in your own time zone`, turning, timeline(found));
}

function buttons(found) {
  const { run, actions } = found;
  const body = { id: run.id, version: run.version };
  const asking = (symbol, path, question) => button(symbol, question.label, () => ask({ path, ...question, body: { ...body, ...question.body } }), { key: path });
  return [
    actions.includes("retry") && asking("replay", "run/retry", retrying(found)),
    actions.includes("cancel") && asking("stop", "run/cancel", cancelling(run)),
    actions.includes("signal") && button("broadcast", "Signal", () => signal(run, body), { key: "signal", class: run.waits_for && "primary" }),
  ];
}

function retrying({ run, compensated }) {
  const title = `Retry ${run.id}?`;
  if (run.state === "failed" && compensated) {
    const text = "This run has been compensated. It would go on from the step that failed, as if the steps before it had not been undone. A new run is usually safer.";
    return { label: "Retry", title, text, verb: "Retry with force", danger: true, body: { force: true } };
  }
  const texts = {
    failed: "It goes on from the call that failed. The steps before that do not run again.",
    compensation_failed: "The compensation that failed runs again, and then the others.",
    stopped: "A worker compares its code with the record again, now.",
  };
  const text = texts[run.state] ?? "The steps that wait in a queue are sent again, in case a purge deleted their jobs. Only one copy of each runs.";
  return { label: "Retry", title, text, verb: "Retry" };
}

function cancelling({ id, state }) {
  if (state === "compensation_failed") {
    const text = "What it was to undo stays as it is, and the other compensations go on. This cannot be undone.";
    return { label: "Give up", title: `Give up the failed compensation of ${id}?`, text, verb: "Give it up", danger: true };
  }
  const text = "No more steps start, and its children are cancelled. Steps that have begun finish, and then its compensations run. This cannot be undone.";
  return { label: "Cancel", title: `Cancel ${id}?`, text, verb: "Cancel the run", danger: true };
}

async function signal({ id, waits_for }, seen) {
  const body = { ...seen, name: waits_for ?? "", value: typed.get(id) ?? "" };
  const oninput = ({ target }) => {
    body[target.name] = target.value;
    typed.set(id, body.value);
  };
  const details = [
    labelled("Name", textField("name", body.name, "", { oninput, autofocus: !waits_for, autocomplete: "off" })),
    labelled("Value, as JSON. Empty means null", h("textarea", { name: "value", rows: 5, value: body.value, oninput, autofocus: true, spellcheck: "false" })),
  ];
  const text = waits_for ? `It waits for ${waits_for}. A signal of another name is kept until the run waits for that.` : "It waits for no signal now. This one is kept until it does.";
  if (await ask({ title: `Signal ${id}`, text, details, verb: "Send", path: "run/signal", body })) typed.delete(id);
}
