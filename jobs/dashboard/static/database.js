// What the pages that read the database share.

import { get, query, settings } from "./api.js";
import { h } from "./dom.js";
import { ago } from "./format.js";
import { icon } from "./icons.js";
import { isDown } from "./readings.js";
import { empty, notice, unreadable } from "./widgets.js";

const FRESH_SECONDS = 5;

/** Resolves to {asked, found} or {asked, error}. `found` is null while a slow reading goes on. */
export async function lookUp(path, parameters) {
  if (!settings.database) return null;
  const answer = await get(path, parameters).then((found) => ({ found }), (error) => ({ error: error.message }));
  return { ...answer, asked: query(parameters) };
}

/** Draw what was found, or else say why there is nothing to draw. */
export function whenRead(live, what, answer, draw) {
  const instead = (content) => h("section.card", { key: "instead" }, content);
  if (!settings.database) return instead(noDatabase(what));
  if (isDown(live, settings.database)) return instead(unreadable(what, live.stale ? "the dashboard’s server" : "the database"));
  if (answer?.error) return h("", { key: "refused", role: "alert" }, notice("bad", answer.error));
  if (!answer?.found) return instead(h("p.muted.loading", "Reading…"));
  const { read_at } = answer.found;
  const age = live.now - read_at > FRESH_SECONDS && h(".freshness.muted", { key: "age" }, icon("clock"), `Read ${ago(read_at, live.now)}`);
  return [draw(answer.found), age];
}

const noDatabase = (what) =>
  empty(
    "database",
    `${what} cannot be shown without a database`,
    "Set ",
    h("code", "JOBS_DATABASE_URL"),
    " to postgresql://… or sqlite:///PATH for senders, workers and this dashboard. For finished and delayed jobs, also set ",
    h("code", "JOBS_HISTORY=7d"),
    ".",
  );

export const historyIsOff = () =>
  notice("info", h("strong", "The history is off,"), " or has no entry yet, so only held jobs can be found, and positional arguments are named 0, 1 and so on. Set ", h("code", "JOBS_HISTORY=7d"), " for senders and workers.");
