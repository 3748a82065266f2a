// What the page has read, for as long as it is true. A reading that has grown old becomes unknown.

import { get } from "./api.js";

const POLL_MS = 1000;
const seconds = () => performance.now() / 1000;

/** Reads again a second after each answer. One that hangs holds up no other. */
export function poller(read, changed) {
  let timer = null;
  let latest = 0;
  return async function poll() {
    clearTimeout(timer);
    const [turn, asked] = [++latest, seconds()];
    const answer = await read().then((data) => ({ data }), (error) => ({ error: error.message }));
    if (turn !== latest) return;
    if (!document.hidden) timer = setTimeout(poll, POLL_MS);
    changed({ ...answer, asked });
  };
}

export const since = (asked) => seconds() - asked;
export const readLive = () => get("live");

/** The figures as of now: with their `age`, and with only names left once they are `stale`. */
export function aged({ data, asked }, offline) {
  const now = data.now + since(asked);
  const age = now - data.at;
  if (!offline && age <= data.good_for) return { ...data, now, age };
  const queue = ({ name, kind, patterns }) => ({ name, kind, patterns, state: "unknown", partitions: [], hot_partitions: [] });
  const playground = data.playground && { ...data.playground, sent: null, error: null };
  return { at: data.at, now, age, stale: true, outages: [], queues: data.queues.map(queue), totals: {}, trends: {}, playground };
}

export const isDown = (live, name) => live.stale || live.outages.some(({ server }) => server === name);
