// Chooses the nodes and edges of the flow picture. It touches no page.

import { sum } from "./format.js";
import { PATTERNS, isTroubled } from "./widgets.js";

const MAX_QUEUES = 9;
const MAX_WORKER_NODES = 6;
const MAX_WORKER_EDGES = 18;
const MAX_DEAD = 5;

const byName = (a, b) => a.name.localeCompare(b.name, "en", { numeric: true });
const laneOf = (queue) => Object.keys(PATTERNS).indexOf(queue.kind);
const byLane = (a, b) => laneOf(a) - laneOf(b) || byName(a, b);
const urgency = (queue) =>
  (queue.waiting || queue.ready || queue.running ? 1 : 0) +
  Math.round(Math.log2(1 + (queue.delivered_rate ?? 0) + (queue.produced_rate ?? 0))) * 2 +
  (queue.dead ? 1 : 0);

/** A broadcast is counted once for each worker, and leaves the entrance once. */
export const arrivals = ({ kind, produced_rate, workers }) =>
  kind === "broadcast" && produced_rate && workers ? produced_rate / workers : produced_rate;

export function topology(queues, workers) {
  const shown = mostUrgent(queues);
  const lanes = Object.keys(PATTERNS)
    .map((kind) => ({ kind, queues: shown.filter((queue) => queue.kind === kind) }))
    .filter((lane) => lane.queues.length);
  const allPools = poolsOf(workers, lanes.flatMap((lane) => lane.queues));
  const pools = allPools.slice(0, MAX_WORKER_NODES);
  const withDead = queues.filter((queue) => queue.dead > 0);
  const dead = withDead.toSorted((a, b) => b.dead - a.dead).slice(0, MAX_DEAD).sort(byLane);
  const hidden = {
    queues: queues.length - shown.length,
    workers: sum(allPools.slice(MAX_WORKER_NODES), (pool) => pool.workers.length),
    dead: withDead.length - dead.length,
  };
  return { lanes, pools, dead, hidden, edges: edgesOf(shown, pools, dead) };
}

/** Every queue in trouble, however many. Any room that is left goes to one of each pattern, and then the busiest. */
function mostUrgent(queues) {
  // With no states to go by, any queue that holds jobs may be in trouble.
  const troubled = queues.filter((queue) => isTroubled(queue) || (queue.state === "unknown" && queue.ready));
  const ranked = queues.toSorted((a, b) => urgency(b) - urgency(a) || byName(a, b));
  const leaders = Object.keys(PATTERNS).flatMap((kind) => ranked.find((queue) => queue.kind === kind) ?? []);
  return [...new Set([...troubled, ...leaders, ...ranked])].slice(0, Math.max(MAX_QUEUES, troubled.length)).sort(byName);
}

/** A node for each worker while that stays legible, and otherwise for all that serve the same queues. */
function poolsOf(workers, shown) {
  const rows = (worker) => shown.flatMap((queue, row) => (worker.queues.includes(queue.name) ? [row] : []));
  const few = workers.length <= MAX_WORKER_NODES && sum(workers, (worker) => rows(worker).length) <= MAX_WORKER_EDGES;
  const pools = [...Map.groupBy(workers, (worker) => (few ? worker.id : rows(worker).join()))].map(([id, members]) => {
    const served = rows(members[0]);
    return { id, workers: members, row: served.length ? sum(served, Number) / served.length : shown.length };
  });
  return pools.sort((a, b) => a.row - b.row);
}

function edgesOf(queues, pools, dead) {
  const serving = (queue) => pools.filter((pool) => pool.workers.some(({ queues }) => queues.includes(queue.name)));
  const taken = (queue, pool) => sum(pool.workers, (worker) => (worker.queues.includes(queue.name) ? worker.rates[queue.name] : 0));
  const feeding = (queue) => [
    { from: `entrance/${queue.kind}`, to: `queue/${queue.name}`, tone: queue.kind, rate: arrivals(queue) },
    ...serving(queue).map((pool) => ({
      from: `queue/${queue.name}`,
      to: `pool/${pool.id}`,
      tone: queue.kind,
      rate: taken(queue, pool),
    })),
  ];
  // Deaths are counted by queue, so they are shared out among its workers.
  const dying = (queue) =>
    serving(queue).map((pool, _, all) => ({
      from: `pool/${pool.id}`,
      to: `dead/${queue.name}`,
      tone: "bad",
      rate: queue.dead_rate / all.length,
    }));
  return [...queues.flatMap(feeding), ...dead.flatMap(dying)];
}
