// Numbers and times as people read them. An unknown value is a dash, never a zero.

export const UNKNOWN = "–";
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const rough = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });
const known = (format) => (value) => (value == null ? UNKNOWN : format(value));

export const count = known(whole.format);
export const compact = known(short.format);
export const amount = known((value) => (value < 10 ? rough : value < 1e4 ? whole : short).format(value));
export const rate = known((value) => `${amount(value < 0.005 ? 0 : value)}/s`);
export const percent = known((fraction) => `${amount(fraction * 100)}%`);
export const bytes = known((n) => (n < 2 ** 30 ? `${count(n / 2 ** 20)} MB` : `${amount(n / 2 ** 30)} GB`));
export const plural = (n, one, many = `${one}s`) => `${count(n)} ${n === 1 ? one : many}`;

export const duration = known((seconds) => {
  if (seconds <= 0) return "0 s";
  if (seconds < 0.9995) return `${amount(seconds * 1000)} ms`;
  if (seconds < 90) return `${amount(seconds)} s`;
  if (seconds < 5400) return `${amount(seconds / 60)} min`;
  return seconds < 172800 ? `${amount(seconds / 3600)} h` : `${amount(seconds / 86400)} days`;
});

export function span(seconds) {
  const unit = seconds < 90 ? 1 : 60;
  return duration(Math.max(Math.round(seconds / unit), 0) * unit);
}

export const ago = (time, now) => (!time ? UNKNOWN : now - time < 2 ? "just now" : `${span(now - time)} ago`);
export const until = (time, now) => (time > now ? `in ${span(time - now)}` : ago(time, now));
export const clock = (time) => new Date(time * 1000).toLocaleTimeString([], { timeStyle: "short" });
export const moment = (time) =>
  time ? new Date(time * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" }) : UNKNOWN;

/** Unknown if any part is. */
export const sum = (items, pick) => items.map((item) => pick(item)).reduce((total, part) => (total == null || part == null ? null : total + part), 0);

/** The jobs that wait. Where only the broker's part is known, there are at least that many. */
export const backlog = ({ waiting, ready }, format = count) => (waiting == null && ready ? `${format(ready)}+` : format(waiting));
