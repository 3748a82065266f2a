import { settings } from "../api.js";
import { sparkline } from "../charts.js";
import { h } from "../dom.js";
import { backlog, count, plural, rate } from "../format.js";
import { connect, picture } from "../picture.js";
import { link, redraw } from "../route.js";
import { card, empty, finding, stat, unreadable } from "../widgets.js";

const MAX_FINDINGS = 4;
const SHOWN_OTHERWISE = ["paused", "no_worker", "redis", "database", "dead", "undeclared", "unknown"];
let allFindings = false;

export default {
  title: "Live flow",
  symbol: "flow",
  drawn: connect,
  draw: (live) => [
    h("h1.unseen", "Live flow"),
    live.first_steps && live.queues.length > 0 && firstSteps(live.first_steps),
    counters(live),
    reasons(live.findings ?? []),
    live.queues.length ? picture(live.queues, live.workers) : card("Message flow", "", nothingYet(live)),
  ],
};

/** Why jobs wait. Problems come first. */
function reasons(findings) {
  const open = findings.filter(({ code }) => !SHOWN_OTHERWISE.includes(code)).toSorted((a, b) => (a.level === "note") - (b.level === "note"));
  const others = open.length - MAX_FINDINGS;
  const onclick = () => ((allFindings = !allFindings), redraw());
  const rest = others > 0 && h("button.plain.link.more", { key: "more", onclick }, allFindings ? "Show fewer" : `+ ${plural(others, "more reason")} why jobs wait`);
  return h(".stack.tight.findings", { key: "findings" }, open.slice(0, allFindings ? Infinity : MAX_FINDINGS).map(finding), rest);
}

function firstSteps(steps) {
  const step = ({ actor, command, call }) => h("", { key: actor }, h("pre", command), h("small.muted", "In Python: ", h("code", call)));
  const playground = settings.playground && h("p", "Or watch sample traffic in the ", h("a", { href: link("playground") }, "playground"), ".");
  const how = steps.length ? steps.map(step) : h("p", "Call an actor’s ", h("code", "send()"), ", or ", h("code", "jobs.publish()"), " for a subscriber.");
  return card("Send your first job", "No job has run yet", h(".stack.first-steps", how, playground));
}

function counters({ totals, trends }) {
  const line = (name, tone) => sparkline(trends[name], tone);
  const first = trends.delivered?.find((total) => total != null);
  const gained = trends.delivered?.map((total) => total && Math.max(total - first, 0));
  const elsewhere = `${count(totals.running)} running · ${count(totals.delayed)} delayed`;
  const cancelled = totals.cancelled ? ` · ${count(totals.cancelled)} cancelled` : "";
  return h(
    ".stats",
    { key: "stats" },
    stat("Produced", count(totals.produced), `${rate(totals.produced_rate)} now`, line("produced_rate", "direct")),
    stat("Delivered", count(totals.delivered), `${rate(totals.error_rate)} failing${cancelled}`, sparkline(gained, "group")),
    stat("In queue", backlog(totals), elsewhere, line("waiting", "warn")),
    stat("Throughput", rate(totals.delivered_rate), "over the last seconds", line("delivered_rate", "broadcast")),
  );
}

export function nothingYet(live) {
  if (!live.queues_known) return unreadable("The queues", settings.broker);
  return empty(
    "flow",
    "No queues yet",
    "They appear as soon as you send a job, or start a worker with ",
    h("code", "jobsctl worker tasks"),
    ".",
    settings.playground && [" Or try the ", h("a", { href: link("playground") }, "playground"), "."],
  );
}
