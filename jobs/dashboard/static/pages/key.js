import { settings } from "../api.js";
import { lookUp, whenRead } from "../database.js";
import { ask, run } from "../dialogs.js";
import { h } from "../dom.js";
import { count, plural } from "../format.js";
import { link } from "../route.js";
import { badge, button, card, fact, heading } from "../widgets.js";
import { KINDS, cause, pauseButton, scopeOf } from "./keys.js";

const EXAMPLES = { rate_limit: "50/s", concurrency: "4", weight: "3" };

export default {
  title: "Key",
  under: "queues",
  needs: settings.database,
  subject: ({ queue, key }) => `${queue}/${key}`,
  load: ({ queue, key }) => lookUp("key", { queue, key }),
  draw: (live, { queue, key }, answer) => {
    const row = answer?.found;
    const about = ["One of the ", h("a", { href: link("keys", { queue }) }, `keys of ${queue}`), "."];
    return [
      heading([key, row?.paused && badge("Paused", "info")], about, row && [pauseButton(row), dropButton(row)]),
      whenRead(live, "This key", answer, () => [
        card("Jobs", "", h("dl.facts.inset", fact("Held", count(row.held)), fact("Waits for", cause(row, live)))),
        card("Limits and weight", "A change lasts until it is cleared", [...row.limits, { ...row.weight, per: "key" }].map((each) => setting(row, each))),
      ]),
    ];
  },
};

function setting({ queue, key }, limit) {
  const { kind, name, own, general, value, per } = limit;
  const label = `${KINDS[kind]} ${kind === "weight" ? "in" : "of"} ${name}`;
  const change = (value) => run("key/limit", { queue, key, kind, name, was: own, value });
  const onsubmit = async (event) => {
    event.preventDefault();
    if (await change(event.target.elements.value.value)) event.target.reset();
  };
  const origin = own ? "Set for this key" : general ? "Set at run time" : kind === "weight" ? "The default" : value && "From the code";
  const controls = () =>
    h(
      ".row",
      h("input.field", { name: "value", placeholder: `Such as ${EXAMPLES[kind]}`, "aria-label": label, required: true, maxlength: 100, autocomplete: "off" }),
      h("button.button", { "aria-label": `Set ${label}` }, "Set"),
      h("button.button", { type: "button", "aria-label": `Clear ${label}`, "aria-disabled": !own, onclick: () => own && change(null) }, "Clear"),
    );
  return h(
    "form.setting",
    { key: label, onsubmit },
    h("span", label),
    h("", h("b", value ?? "None"), origin && h("small.muted.under", origin, scopeOf(limit))),
    per === "key" && !settings.read_only && controls(),
  );
}

function dropButton({ queue, key, held, newest }) {
  const question = {
    title: `Drop ${plural(held, "held job")} of ${key}?`,
    text: "They are cancelled, and this cannot be undone. Jobs that have started, and those that arrive from now on, still run.",
    verb: "Drop",
    danger: true,
    path: "key/drop",
    body: { queue, key, newest },
  };
  return held > 0 && !settings.read_only && button("discard", "Drop its jobs", () => ask(question));
}
