import { settings } from "../api.js";
import { lookUp, whenRead } from "../database.js";
import { run } from "../dialogs.js";
import { h } from "../dom.js";
import { UNKNOWN, count } from "../format.js";
import { link } from "../route.js";
import { badge, button, card, empty, figures, heading, queueLink, searchBox, table } from "../widgets.js";

export const KINDS = { rate_limit: "Rate", concurrency: "Concurrency", weight: "Weight" };
const CAUSES = { rate_limit: "A rate limit", concurrency: "A concurrency limit", breaker: "An open breaker", retry: "A retry of its first job", redis: "An outage of Redis" };
const PER = { key: "", all: ", shared by all keys", other: ", by another key" };

export default {
  title: "Busiest keys",
  under: "queues",
  needs: settings.database,
  subject: ({ queue }) => queue,
  load: ({ queue, q }) => lookUp("keys", { queue, q }),
  draw: (live, { queue, q = "" }, answer) => [
    heading("Busiest keys", queue ? ["Of the queue ", queueLink(queue), "."] : "The keys with the most held jobs in each queue.", settings.database && searchBox("Find a key", q)),
    whenRead(live, "The keys", answer, ({ queues, others }) => [
      queues.length ? queues.map((one) => section(one, live, q.trim(), !queue)) : h(".card", noKeys()),
      others.length > 0 && h("p.muted", "Queues with fewer held jobs:", others.map((name) => [" ", h("a", { href: link("keys", { queue: name }) }, name)])),
    ]),
  ],
};

const noKeys = () => empty("key", "No keys to show", "A queue has keys once a worker runs an actor with ", h("code", "fair_by"), ", ", h("code", "order_by"), " or a limit with ", h("code", "per="), ".");
const keyLink = (queue, key, text = key) => h("a", { href: link("key", { queue, key }) }, text);

function section({ name, held, keyed, keys, more }, live, q, brief) {
  const columns = [
    { name: "Key", kind: "name", cell: ({ key }) => (!key ? h("span.muted", "No key") : keyed ? keyLink(name, key) : key) },
    { ...figures("Held", (row) => row.held), order: null },
    { name: "Waits for", kind: "prose", cell: (row) => (row.paused ? badge("Paused", "info") : cause(row, live)) },
    { name: "Limits", kind: "prose wide", cell: limits },
    { name: "Weight", kind: "number wide", cell: ({ weight }) => h("span", { class: !weight.own && "faint" }, weight.value) },
    { name: "Action", kind: "action wide", cell: (row) => keyed && row.key && !settings.read_only && h(".buttons", h("a.button", { href: link("key", { queue: name, key: row.key }) }, "Limits"), pauseButton(row)) },
  ];
  const none = q ? ["No such key has held jobs or a setting. ", keyed && keyLink(name, q, `Open the key “${q}”`)] : "No job is held, and no key has a setting of its own.";
  const rest = brief ? h("a", { href: link("keys", { queue: name, q }) }, "See more of its keys") : "There are more. Search to find them.";
  return card(name, `${count(held)} held`, keys.length ? h(".keys", table(columns, keys, (row) => row.key)) : h("p.muted.footnote", none), more && h("p.muted.footnote", rest));
}

/** Why a key's jobs wait. A limit shows only once a worker has tried it, and the queue may not be served at all. */
export function cause({ queue: name, held, paused, blocked_by, ordered, limits }, live) {
  if (paused) return "Its pause to end";
  if (!held) return "Nothing";
  const queue = live.queues.find((queue) => queue.name === name);
  if (queue?.paused) return "The paused queue";
  if (queue?.workers === 0 && queue.consumers === 0) return "A worker";
  if (Object.hasOwn(CAUSES, blocked_by)) return CAUSES[blocked_by];
  if (queue?.paused == null) return UNKNOWN;
  if (ordered) return "Its earlier jobs";
  return limits.some(({ value, applies }) => value && applies) ? "Its turn, or a limit" : "Its turn";
}

export const scopeOf = ({ per }) => PER[per];

function limits(row) {
  const one = (limit) => h("span", h(limit.own ? "b" : "span", limit.kind === "concurrency" ? `${limit.value} at once` : limit.value), h("span.muted", ` ${limit.name}${scopeOf(limit)}`));
  const inForce = row.limits.filter(({ value, applies }) => value && applies);
  return inForce.length ? h(".limits", inForce.map(one)) : h("span.faint", "None");
}

export function pauseButton({ queue, key, paused }) {
  const [symbol, text, path] = paused ? ["play", "Resume", "key/resume"] : ["pause", "Pause", "key/pause"];
  return !settings.read_only && button(symbol, text, () => run(path, { queue, key }), { "aria-label": `${text} ${key}` });
}
