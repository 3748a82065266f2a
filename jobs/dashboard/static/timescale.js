// A time axis on which a wait of days leaves room for steps of milliseconds.

const LEAST_FOLDED = 1; // Seconds.
const TIMES_USUAL = 30;

/**
 * A stretch between two `moments` is folded if it is far longer than the usual one of the `durations` of work.
 * All else is to scale. `at` gives a moment's place, from 0 to 1.
 */
export function timescale(moments, durations) {
  const times = [...new Set(moments)].sort((a, b) => a - b);
  const usual = durations.toSorted((a, b) => a - b)[durations.length >> 1] ?? 0;
  const gaps = times.slice(1).map((time, index) => time - times[index]);
  const isFolded = (gap) => gap > Math.max(LEAST_FOLDED, usual * TIMES_USUAL);
  const kept = gaps.filter((gap) => !isFolded(gap));
  const toScale = kept.reduce((total, gap) => total + gap, 0);
  // A fold is never narrower than a shorter stretch.
  const fold = Math.max(toScale / Math.max(gaps.length - kept.length, 4), ...kept) || 1;
  const offsets = [0];
  for (const gap of gaps) offsets.push(offsets.at(-1) + (isFolded(gap) ? fold : gap));
  const places = new Map(times.map((time, index) => [time, offsets[index] / (offsets.at(-1) || 1)]));
  const folds = gaps.flatMap((gap, index) => (isFolded(gap) ? [{ from: times[index], to: times[index + 1] }] : []));
  return { at: (time) => places.get(time), folds, first: times[0], last: times.at(-1) };
}
