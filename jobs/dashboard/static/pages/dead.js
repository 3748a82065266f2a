import { get, settings } from "../api.js";
import { ask, run } from "../dialogs.js";
import { h } from "../dom.js";
import { ago, count, moment, plural } from "../format.js";
import { icon } from "../icons.js";
import { letterLink } from "../letter.js";
import { isDown } from "../readings.js";
import { choose } from "../route.js";
import { badge, button, empty, heading, meter, notice, pager, searchBox, table, unreadable } from "../widgets.js";

export default {
  title: "Dead letters",
  symbol: "dead",
  needs: settings.broker,
  load: ({ q, queue, group, page }) => get("dead", { q, queue, group, page }),
  draw: (live, parameters, found) => [
    heading("Dead letters", found?.count ? summary(found) : "Jobs that failed for good, by error.", queueChoice(live, parameters), searchBox("Search errors, arguments, ids", parameters.q)),
    found && freshness(found),
    found?.error && !live.outages.length && notice("warn", found.error),
    h("section.card.groups", { key: "groups" }, isDown(live, settings.broker) ? unreadable("The dead letters", settings.broker) : found && groups(found, parameters)),
  ],
};

const summary = ({ count, group_count }) => `${plural(count, "letter")} in ${plural(group_count, "group")}, by error.`;

function queueChoice(live, { queue = "" }) {
  const names = new Set([...live.queues.filter(({ dead }) => dead).map(({ name }) => name), queue || []].flat());
  const props = { "aria-label": "Queue", value: queue, onchange: (event) => choose({ queue: event.target.value, group: null, page: null }) };
  return h("select", props, h("option", { value: "" }, "All queues"), [...names].map((name) => h("option", { key: name, value: name }, name)));
}

function freshness({ read_at, reading, now }) {
  const progress = reading && [
    h("span", `Reading ${reading.queue}: ${count(reading.done)} of ${count(reading.total)}`),
    meter(reading.done / reading.total, "Reading the dead letters"),
  ];
  return h(
    ".freshness.muted",
    { key: "freshness" },
    icon("clock"),
    h("span", { "data-age": true }, read_at ? `Summary read ${ago(read_at, now)}` : "The summary is not complete yet"),
    h("button.plain.link", { onclick: () => run("dead/refresh", {}) }, "Read again"),
    progress,
  );
}

function groups(found, parameters) {
  if (!found.groups.length) return nothing(found, parameters);
  const others = found.group_count - found.groups.length;
  return [
    found.groups.map((one) => group(one, found, parameters)),
    others > 0 && h("p.muted.loading", `${plural(others, "smaller group")} more. Search to find them.`),
  ];
}

function nothing({ read_at, error }, { q, queue }) {
  if (error) return unreadable("The dead letters", settings.broker);
  if (!read_at) return empty("clock", "Not read yet", "The dead letters appear as they are read.");
  if (q || queue) return empty("search", "Nothing matches", "Try other words, or all queues.");
  return empty("check", "No dead letters", "A job that fails for good is kept here, with its traceback and arguments.");
}

function group(one, found, parameters) {
  const { key, error, reason, actor, queue } = one;
  const open = parameters.group === key;
  return h(
    "article.group",
    { key },
    h(
      "button.plain.summary",
      { "aria-expanded": open, onclick: () => choose({ group: open ? null : key, page: null }) },
      icon("next"),
      h(
        "span.story",
        h("b", error || "No error was recorded"),
        h("span.row.muted", badge(reason, "bad"), h("span", `${actor ?? "Not a job"} · ${queue} · newest ${ago(one.last_died_at, found.now)}`)),
      ),
      h("strong", count(one.count)),
    ),
    !settings.read_only && h(".buttons", groupButtons(one, parameters)),
    open && found.open?.key === key && letters(one, found),
  );
}

function groupButtons({ key, queue, actor, error, count, last_died_at }, { q }) {
  // Letters that die after this moment were not on the screen, and are left alone.
  const body = { queue, group: key, count, q: q ?? "", until: last_died_at };
  const what = plural(count, "dead letter");
  const which = `They are those of ${actor ?? queue} with “${error}”${q ? ` that match “${q}”` : ""}.`;
  const replay = { title: `Replay ${what}?`, text: `${which} Each goes back to ${queue} with its attempts reset.`, verb: "Replay" };
  const discard = { title: `Discard ${what}?`, text: `${which} This cannot be undone.`, verb: "Discard", danger: true };
  return [
    button("replay", "Replay group", () => ask({ ...replay, path: "dead/replay-group", body })),
    button("discard", "Discard group", () => ask({ ...discard, path: "dead/discard-group", body })),
  ];
}

function letters(one, { open: { letters, page, pages }, now }) {
  const columns = [
    { name: "Job", cell: (letter) => letterLink(letter, { class: "id", title: letter.id }, letter.id) },
    { name: "Arguments", kind: "clipped", cell: (letter) => h("code.bare", letter.preview) },
    { name: "Attempts", kind: "number wide", cell: (letter) => count(letter.died_at ? letter.attempts : null) },
    { name: "Died", kind: "number wide", cell: (letter) => h("span", { title: moment(letter.died_at) }, ago(letter.died_at, now)) },
  ];
  return h(
    ".letters",
    table(columns, letters.map((letter) => ({ ...letter, queue: one.queue })), (letter) => letter.id),
    pager({ page, pages }, "Newer", "Older"),
  );
}
