// Draws the edges between the picture's nodes, and sends dots along them at their measured rates.

import { h, patch } from "./dom.js";

const SECONDS_PER_EDGE = 1.3;
const MAX_DOTS_PER_SECOND = { edge: 8, picture: 70 };
export const stillness = matchMedia("(prefers-reduced-motion: reduce)");

let layer = null;
let curves = new Map();
let dots = [];
let lastFrame = null;

/** How many messages one dot stands for: 1, 2, 5, 10, 20 and so on. */
export function messagesPerDot(edges) {
  const rates = edges.map((edge) => edge.rate || 0);
  const total = rates.reduce((a, b) => a + b, 0);
  const least = Math.max(1, Math.max(...rates) / MAX_DOTS_PER_SECOND.edge, total / MAX_DOTS_PER_SECOND.picture);
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((step) => step * power >= least);
}

/** Call it after the nodes are in the page, since it measures them. */
export function drawEdges(picture, edges) {
  const boxes = boxesIn(picture);
  const scale = messagesPerDot(edges);
  const before = curves;
  curves = new Map();
  for (const { from, to, tone, rate } of edges) {
    const key = `${from} ${to}`;
    // Copies of one event leave together. Other edges are out of step, as their messages are.
    const credit = before.get(key)?.credit ?? (tone === "broadcast" || from === "entrance/group" ? 0 : Math.random());
    curves.set(key, { key, tone, rate: rate || 0, scale, credit, points: bend(boxes.get(from), boxes.get(to)) });
  }
  patch(picture.querySelector(".wires"), [...curves.values()].map(wire));
  layer = picture.querySelector(".dots");
  if (lastFrame == null && !stillness.matches) {
    lastFrame = performance.now();
    requestAnimationFrame(frame);
  }
}

function boxesIn(picture) {
  const origin = picture.getBoundingClientRect();
  const measure = (node) => {
    const { left, right, top, height } = node.getBoundingClientRect();
    return [node.dataset.node, { left: left - origin.left, right: right - origin.left, y: top + height / 2 - origin.top }];
  };
  return new Map([...picture.querySelectorAll("[data-node]")].map(measure));
}

function bend(from, to) {
  const middle = (from.right + to.left) / 2;
  return [[from.right, from.y], [middle, from.y], [middle, to.y], [to.left, to.y]];
}

function wire({ key, tone, rate, points: [start, ...rest] }) {
  const width = rate > 0.005 ? Math.min(1.25 + Math.log10(1 + rate) * (stillness.matches ? 2 : 0.6), 8) : null;
  return h("path", { key, class: `tone-${tone} ${width ? "busy" : ""}`, d: `M${start}C${rest}`, "stroke-width": width });
}

function frame(now) {
  const moving = layer.isConnected && !stillness.matches;
  const seconds = Math.min(Math.max(now - lastFrame, 0) / 1000, 0.25);
  for (const curve of curves.values()) {
    curve.credit += (curve.rate / curve.scale) * seconds;
    for (; curve.credit >= 1; curve.credit -= 1) dots.push({ key: curve.key, id: Math.random(), along: 0 });
  }
  for (const dot of dots) dot.along += seconds / SECONDS_PER_EDGE;
  dots = dots.filter((dot) => moving && dot.along < 1 && curves.has(dot.key));
  patch(layer, dots.map(circle));
  lastFrame = moving ? now : null;
  if (moving) requestAnimationFrame(frame);
}

function circle({ key, id, along: t }) {
  const { points, tone } = curves.get(key);
  const weights = [(1 - t) ** 3, 3 * (1 - t) ** 2 * t, 3 * (1 - t) * t ** 2, t ** 3];
  const at = (axis) => points.reduce((total, point, index) => total + point[axis] * weights[index], 0).toFixed(1);
  return h("circle", { key: id, class: `tone-${tone}`, cx: at(0), cy: at(1), r: 3.5 });
}
