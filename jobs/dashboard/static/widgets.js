// The parts that pages share.

import { settings } from "./api.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { icon } from "./icons.js";
import { choose, link, reload } from "./route.js";

export const PATTERNS = {
  direct: { name: "Point-to-point", rule: "Each job goes to one worker" },
  group: { name: "Consumer groups", rule: "A copy for each group, shared by its workers" },
  broadcast: { name: "Publish/subscribe", rule: "A copy for every worker" },
};

const STATES = {
  paused: ["Paused", "info"],
  unserved: ["No worker", "warn"],
  backed_up: ["Backed up", "warn"],
  throttled: ["Throttled", "info"],
  flowing: ["Flowing", "good"],
  idle: ["Idle", ""],
  unknown: ["Unknown", ""],
};

export const badge = (text, tone) => h("span.badge", { class: tone }, text);
export const stateBadge = (queue) => badge(...STATES[queue.state]);
export const isStuck = (queue) => STATES[queue.state][1] === "warn";
export const isTroubled = (queue) => ["warn", "info"].includes(STATES[queue.state][1]);
export const queueLink = (name) => h("a", { href: link("queues", { queue: name }) }, name);

export const jobLink = (id, props) => (settings.database ? h("a", { ...props, href: link("job", { id }) }, id) : id);
export const keysLink = (queue) => h("a.row.onward", { href: link("keys", { queue }) }, icon("key"), "Busiest keys");

export const heading = (title, text, ...tools) =>
  h("header.heading", { key: "heading" }, h("", h("h1", title), h("p.muted", text)), h(".tools", tools));

export const card = (title, aside, ...content) =>
  h("section.card", { key: title }, h("header", h("h2", title), h(".muted", aside)), content);

export const empty = (symbol, title, ...text) =>
  h(".empty", { key: "empty" }, icon(symbol), h("strong", title), h("p.muted", text));

export const unreadable = (what, server) => empty("warning", `${what} cannot be read`, `That needs ${server}. This page recovers by itself.`);

export const notice = (tone, ...text) => h("p.notice", { class: tone }, icon(tone === "info" ? "info" : "warning"), h("span", text));

/** One of the doctor's sentences. Some end in a command. */
export function finding({ level, code, text, queue }) {
  const [sentence, command] = code === "no_worker" ? text.split(" Run: ") : [text];
  const keys = code === "throttled" && settings.database && [" ", h("a", { href: link("keys", { queue }) }, "See its keys, and any limits set at run time")];
  return notice(level === "note" ? "info" : "warn", sentence, command && [" Run ", h("code", command)], keys);
}

export const button = (symbol, text, onclick, props = {}) =>
  h("button.button", { type: "button", onclick, ...props }, icon(symbol), text);

export const stat = (label, value, note, ...extra) =>
  h(".card.stat", { "data-stat": label }, h("span.muted", label), h("strong", value), h("small.muted", note), extra);

export function meter(fraction, label) {
  const share = Math.round(Math.min(Math.max(fraction || 0, 0), 1) * 100);
  return h("span.meter", { role: "progressbar", "aria-label": label, "aria-valuenow": share, "--fill": `${share}%` });
}

export function searchBox(label, value = "") {
  const oninput = (event) => choose({ q: event.target.value, page: null, group: null });
  // While someone types, the box is ahead of the address, and must not be set back to it.
  const typed = document.activeElement?.type === "search" ? document.activeElement.value : value;
  const props = { type: "search", placeholder: label, "aria-label": label, maxlength: 200, value: typed, oninput };
  return h("label.search", { key: "search" }, icon("search"), h("input", props));
}

/** What a form does to open a page with its fields as the choices. */
export const goTo = (page) => (event) => {
  event.preventDefault();
  location.hash = link(page, Object.fromEntries(new FormData(event.target)));
  reload();
};

export const labelled = (label, control) => h("label.labelled", h("span.muted", label), control);

export const textField = (name, value, placeholder, props) =>
  h("input.field", { name, placeholder, value: value ?? "", maxlength: 255, autocapitalize: "off", spellcheck: "false", ...props });

export function pager({ page, pages }, back, on) {
  const turn = (text, to) => h("button.button", { "aria-disabled": to < 1 || to > pages, onclick: () => to >= 1 && to <= pages && choose({ page: to }) }, text);
  return pages > 1 && h(".buttons.pager", { key: "pager" }, h("span.muted", `Page ${count(page)} of ${count(pages)}`), turn(back, page - 1), turn(on, page + 1));
}

export const part = (name, text) => text && h("section", { key: name }, h("h3", name), h("pre", { tabindex: 0 }, text));

export const fact = (name, value) => value != null && h("", h("dt.muted", name), h("dd", value));

/** Columns are {name, cell, kind, order}. `kind` is CSS classes, and `order` makes a column sortable. */
export function table(columns, rows, keyOf, sort) {
  const order = columns.find((column) => column.order && column.name === sort)?.order;
  const sorted = heldStill(order ? rows.toSorted((a, b) => (order(b) ?? -1) - (order(a) ?? -1)) : rows, keyOf);
  const head = ({ name, kind, order }) => {
    const onclick = () => choose({ sort: name === sort ? null : name });
    const props = { class: kind, scope: "col", "aria-sort": order && name === sort ? "descending" : null };
    return h("th", props, order ? h("button.plain", { onclick }, name) : h("span", name));
  };
  const row = (item) => h("tr", { key: keyOf(item), "data-key": keyOf(item) }, columns.map(({ cell, kind }) => h("td", { class: kind }, cell(item))));
  return h(".scroll", { key: "table" }, h("table", h("thead", h("tr", columns.map(head))), h("tbody", sorted.map(row))));
}

/** While the pointer or the focus is on a row, the rows keep their places, and new ones come last. */
function heldStill(rows, keyOf) {
  const inUse = document.querySelectorAll("tbody:is(:hover, :has(:focus-visible)) > tr");
  const places = new Map([...inUse].map((row, place) => [row.dataset.key, place]));
  const place = (row) => places.get(String(keyOf(row))) ?? places.size;
  return rows.toSorted((a, b) => place(a) - place(b));
}

/** A column of numbers, with its zeros dimmed. */
export function figures(name, pick, format = count, kind = "") {
  const cell = (item) => h("span", { class: !pick(item) && "faint" }, format(pick(item)));
  return { name, cell, order: pick, kind: `number ${kind}` };
}
