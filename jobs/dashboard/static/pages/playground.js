import { settings } from "../api.js";
import { run } from "../dialogs.js";
import { h } from "../dom.js";
import { backlog, count, plural, rate, sum } from "../format.js";
import { icon } from "../icons.js";
import { connect, picture } from "../picture.js";
import { link, redraw } from "../route.js";
import { PATTERNS, button, card, empty, finding, heading, notice, stat, unreadable } from "../widgets.js";

let draft = null; // {plan, over}: what the controls say, until the plan that they were set `over` changes.
const stamp = ({ plan, running }) => JSON.stringify([plan, running]);

const REASONS = ["busy", "broadcast"];

export default {
  title: "Playground",
  symbol: "play",
  drawn: connect,
  draw(live) {
    const { playground } = live;
    const queues = live.queues.filter((queue) => playground.queues.includes(queue.name));
    const workers = live.workers?.filter((worker) => playground.pids.includes(worker.parent_pid));
    return [
      heading("Playground", "Real messages, through the real broker, to real worker processes."),
      controls(playground),
      playground.error && !live.outages.length && notice("bad", playground.error),
      playground.running && counters(playground, queues),
      h(".stack.tight.findings", { key: "findings" }, live.findings?.filter(({ code, queue }) => playground.queues.includes(queue) && REASONS.includes(code)).map(finding)),
      playground.running && queues.length ? picture(queues, workers) : card("Message flow", "", waiting(playground, live)),
      settings.database && workflows(),
    ];
  },
};

function workflows() {
  const start = async () => (await run("playground/workflows", {})) && (location.hash = link("workflows"));
  const about = h("p.muted", "Three orders: one is shipped, one waits for your approval, and one fails and is refunded.");
  return card("Workflows", "", h(".stack.tight.inset", about, h("", button("timeline", "Place three orders", start))));
}

function waiting({ running }, live) {
  if (live.stale || (running && !live.queues_known)) return unreadable("The flow", settings.broker);
  if (running) return empty("clock", "Starting the consumers", "Each is a worker process of its own.");
  return empty("play", "Nothing is being sent", "Choose a pattern and press Start. Then raise the rate until the queue backs up.");
}

function controls(playground) {
  if (draft && !draft.sending && draft.over !== stamp(playground)) draft = null;
  const plan = draft?.plan ?? playground.plan;
  const set = (changes) => {
    draft = { plan: { ...plan, ...changes }, over: stamp(playground), sending: draft?.sending };
    redraw();
  };
  const start = async () => {
    const sent = (draft = { plan: draft?.plan ?? plan, over: stamp(playground), sending: true });
    const done = await run("playground/start", sent.plan);
    if (draft) draft.sending = false;
    if (draft === sent && !done) draft = null;
  };
  const apply = () => playground.running && start();
  const option = ([kind, { name, rule }]) =>
    h(
      "label.pattern",
      { class: `tone-${kind}` },
      h("input.unseen", { type: "radio", name: "pattern", value: kind, checked: plan.pattern === kind, onchange: () => (set({ pattern: kind }), apply()) }),
      h("span.symbol", icon(kind)),
      h("span", h("b", name), h("small.muted.under", rule)),
    );
  const slider = (name, label, text) =>
    h(
      "label.slider",
      h("span.row", label, h("b", text)),
      h("input", { type: "range", name, min: 1, max: playground.limits[name], value: plan[name], oninput: (event) => set({ [name]: event.target.valueAsNumber }), onchange: apply }),
    );
  return h(
    "section.card.controls",
    h(".patterns", { role: "radiogroup", "aria-label": "Pattern" }, Object.entries(PATTERNS).map(option)),
    slider("rate", "Rate", rate(plan.rate)),
    slider("consumers", "Consumers", plan.consumers),
    playground.running ? button("stop", "Stop", () => run("playground/stop", {})) : button("play", "Start", start, { class: "primary" }),
  );
}

function counters({ sent, delivered_before, plan, capacity }, queues) {
  const total = (name) => (queues.length ? sum(queues, (queue) => queue[name]) : null);
  const delivered = total("delivered") == null || delivered_before == null ? null : Math.max(total("delivered") - delivered_before, 0);
  return h(
    ".stats",
    { key: "stats" },
    stat("Produced", count(sent), `${rate(plan.rate)} asked for`),
    stat("Delivered", count(delivered), `to ${plural(plan.consumers, "consumer")}`),
    stat("In queue", backlog({ waiting: total("waiting"), ready: total("ready") }), `${count(total("running"))} running`),
    stat("Throughput", rate(total("delivered_rate")), `a consumer takes about ${rate(capacity)}`),
  );
}
