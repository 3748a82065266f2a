// Lines are drawn in a 100 by 100 box that CSS stretches, and labels are HTML, so nothing needs measuring.

import { h } from "./dom.js";
import * as format from "./format.js";
import { redraw } from "./route.js";

const BOX = { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true };
const TIME_STEPS = [60, 120, 240, 600, 1200, 2400, 3600, 7200];
const SHORTEST_PERIOD = 5; // A minute that has only just begun would show as a plunge.
let pointed = null; // The minute under the pointer or the arrow keys, shared by all charts.

const perSecond = (field) => (period) => period[field] / period.seconds;
const CHARTS = [
  { title: "Depth", format: format.amount, least: 2, series: [["Ready", "direct", (period) => period.depth]] },
  {
    title: "Wait",
    format: format.duration,
    series: [
      ["p50", "direct", (period) => period.wait.p50],
      ["p95", "group", (period) => period.wait.p95],
    ],
  },
  { title: "Throughput", format: format.rate, series: [["Done", "broadcast", perSecond("done")]] },
  {
    title: "Run time",
    format: format.duration,
    series: [
      ["p50", "direct", (period) => period.run.p50],
      ["p95", "group", (period) => period.run.p95],
      ["p99", "warn", (period) => period.run.p99],
    ],
  },
  {
    title: "Errors",
    format: format.amount,
    least: 2,
    bars: true,
    series: [
      ["Failed", "warn", (period) => period.retried + period.dead],
      ["Dead", "bad", (period) => period.dead],
    ],
  },
  {
    title: "Retries",
    format: format.amount,
    least: 2,
    bars: true,
    series: [["Retried", "group", (period) => period.retried]],
  },
];

export function lastHour(history) {
  if (!history) return h(".card", { key: "charts" }, h("p.muted.loading", "The last hour is not known at the moment."));
  const periods = history.periods.filter(({ seconds }) => seconds >= SHORTEST_PERIOD);
  const charts = CHARTS.map((spec) => chart(spec, periods));
  return h("section.charts", { key: "charts", "aria-label": "The last hour" }, charts);
}

export function sparkline(values = [], tone) {
  const top = Math.max(...values, 0) * 1.1 || 1;
  return h("svg.sparkline", { ...BOX, class: `tone-${tone}` }, line(values, top, true));
}

function chart(spec, periods) {
  const series = spec.series.map(([name, tone, pick]) => ({ name, tone, values: periods.map(pick) }));
  const top = ceiling(Math.max(spec.least ?? 0, ...series.flatMap(({ values }) => values)), spec.format);
  const shown = pointed ?? periods.length - 1;
  const legend = ({ name, tone, values }) =>
    h("span.key", { class: `tone-${tone}` }, name, h("b", spec.format(values[shown])));
  const draw = ({ tone, values }) =>
    h("g", { class: `tone-${tone}` }, spec.bars ? bars(values, top) : line(values, top, series.length === 1));
  const title = spec.bars ? `${spec.title} per minute` : spec.title;
  return h(
    "figure.card.chart",
    { "data-chart": spec.title },
    h("figcaption", h("h2", title), h(".legend", series.map(legend))),
    h(".scale", [top, top / 2, 0].map((value) => h("span", value ? spec.format(value) : "0"))),
    h(
      ".plot",
      { tabindex: 0, role: "img", "aria-label": describe(title, spec, series), ...pointing(periods.length) },
      h("svg", BOX, series.map(draw)),
      pointed != null && periods[pointed] && cursor(periods),
    ),
    h(".times", h("span", "1 h ago"), h("span", "30 min"), h("span", "now")),
  );
}

function describe(title, spec, series) {
  const peaks = series.map(({ name, values }) => `${name} peaked at ${spec.format(values.some((value) => value != null) ? Math.max(...values) : null)}`);
  return `${title} in the last hour. ${peaks.join(", ")}. The arrow keys step through the minutes.`;
}

function cursor(periods) {
  const props = { "--at": `${across(pointed, periods)}%` };
  return h(".cursor", props, h("span", format.clock(periods[pointed].start)));
}

function pointing(length) {
  const point = (index) => {
    pointed = index == null ? null : Math.min(Math.max(index, 0), length - 1);
    redraw();
  };
  return {
    onpointermove(event) {
      const { left, width } = event.currentTarget.getBoundingClientRect();
      point(Math.round(((event.clientX - left) / width) * (length - 1)));
    },
    onkeydown(event) {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (step) point((pointed ?? length - 1) + step);
    },
    onpointerleave: () => point(null),
    onblur: () => point(null),
  };
}

/** A round number for the top of the scale, whose half is round too. */
function ceiling(value, shownAs) {
  if (!value) return 1;
  const minutes = shownAs === format.duration && value > 40 && TIME_STEPS.find((step) => step >= value);
  const power = 10 ** Math.floor(Math.log10(value));
  return minutes || power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value);
}

const across = (index, values) => (index / Math.max(values.length - 1, 1)) * 100;
const down = (value, top) => (100 - (value / top) * 100).toFixed(1);

/** An unknown value leaves a gap. */
function line(values, top, filled) {
  const runs = [[]];
  values.forEach((value, index) => {
    if (value == null) runs.push([]);
    else runs.at(-1).push([across(index, values).toFixed(1), down(value, top)]);
  });
  const known = runs.filter((run) => run.length);
  const stroke = known.map((run) => `M${run.join("L")}h0`).join("");
  const area = known.map((run) => `M${run[0][0]},100L${run.join("L")}V100z`).join("");
  return [filled && h("path.area", { d: area }), h("path.line", { d: stroke })];
}

function bars(values, top) {
  const bar = (value, index) => (value ? `M${across(index, values) - 0.55},100V${down(value, top)}h1.1V100z` : "");
  return h("path.bars", { d: values.map(bar).join("") });
}
