import { settings } from "../api.js";
import { lookUp, whenRead } from "../database.js";
import { ask, run } from "../dialogs.js";
import { h } from "../dom.js";
import { ago, moment, plural, span } from "../format.js";
import { badge, button, card, empty, heading, pager, searchBox, table } from "../widgets.js";
import { OVERDUE_SECONDS, actorLink, schedules as cron } from "./actors.js";

export default {
  title: "Schedules",
  symbol: "clock",
  needs: settings.database,
  load: ({ q, page }) => lookUp("schedules", { q, page }),
  draw: (live, { q = "" }, answer) => {
    const inCode = live.schedules?.filter(({ actor, queue }) => `${actor} ${queue}`.toLowerCase().includes(q.trim().toLowerCase()));
    return [
      heading("Schedules", "Jobs that are sent again and again.", searchBox("Find a name, actor or queue", q)),
      whenRead(live, "Schedules set at run time", answer, (found) => list(found, q, live.now)),
      inCode?.length > 0 && cron(inCode, live.now),
      !inCode && h("p.muted", "The cron of the code is not known at the moment."),
    ];
  },
};

function list(found, q, now) {
  const rule = (row) => [h("code", row.cron), " ", h("span.muted", row.timezone)];
  const name = (row) => [
    h("b", row.name),
    row.error && h("small.alarm.under", row.error),
    h(".narrow", h("small.under", row.actor, " ", rule(row)), buttons(row)),
  ];
  const columns = [
    { name: "Name", kind: "name", cell: name },
    { name: "Actor", kind: "wide", cell: actorLink },
    { name: "Schedule", kind: "wide", cell: rule },
    { name: "Last run", kind: "number wide", cell: (row) => (row.last_run ? ago(row.last_run, now) : h("span.faint", "Never")) },
    { name: "Next run", kind: "number", cell: (row) => nextRun(row, now) },
    { name: "Action", kind: "action wide", cell: buttons },
  ];
  const none = () => (q ? empty("search", "No schedule matches", "Try other words.") : empty("clock", "No schedules yet", "Set one with ", h("code", "jobs.schedule()"), "."));
  const note = found.count > 0 && `${plural(found.count, "schedule")} · Times are in your own time zone`;
  return card("Set at run time", note, found.count ? table(columns, found.schedules, (row) => row.name) : none(), pager(found, "Previous", "Next"));
}

function nextRun({ paused, next_run, error }, now) {
  if (paused) return badge("Paused", "info");
  const due = error ? badge("Failing", "bad") : now - next_run > OVERDUE_SECONDS ? badge("Overdue", "warn") : `in ${span(next_run - now)}`;
  return [due, h("small.muted.under.wide", moment(next_run))];
}

function buttons({ name, version, paused, actor, cron }) {
  if (settings.read_only) return null;
  const body = { name, version };
  const [symbol, text, path] = paused ? ["play", "Resume", "schedule/resume"] : ["pause", "Pause", "schedule/pause"];
  const send = { title: `Run ${name} now?`, text: `One job of ${actor} is sent. The ticks stay as they are.`, verb: "Run now", path: "schedule/run", body };
  const remove = { title: `Remove ${name}?`, text: `${actor} is no longer sent at “${cron}”. This cannot be undone.`, verb: "Remove", danger: true, path: "schedule/remove", body };
  return h(
    ".buttons",
    button(symbol, text, () => run(path, body), { "aria-label": `${text} ${name}` }),
    button("replay", "Run now", () => ask(send), { "aria-label": `Run now ${name}` }),
    button("discard", "Remove", () => ask(remove), { "aria-label": `Remove ${name}` }),
  );
}
