import { h } from "./dom.js";

// Strokes on a 20 by 20 grid.
const ring = (x, y, r) => `M${x - r} ${y}a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;
const PATHS = {
  flow: `${ring(4, 10, 2)}${ring(16, 5, 2)}${ring(16, 15, 2)}M6 10c5 0 3-5 8-5M6 10c5 0 3 5 8 5`,
  queue: "M2.5 6h15v8h-15zM7.5 6v8M12.5 6v8",
  actor: "M7.5 4C5 4 6.5 10 3.5 10c3 0 1.5 6 4 6M12.5 4c2.5 0 1 6 4 6c-3 0-1.5 6-4 6",
  worker: "M5 5h10v10H5zM8.5 8.5h3v3h-3zM8 2v3M12 2v3M8 15v3M12 15v3M2 8h3M2 12h3M15 8h3M15 12h3",
  dead: "M17.5 10V5h-15v10h8M2.5 5l7.5 6l7.5-6M13.5 13l4 4M17.5 13l-4 4",
  key: `${ring(6.5, 13.5, 3.5)}M9 11l8-8M14 6l2.5 2.5`,
  database: "M4 5c0-3 12-3 12 0s-12 3-12 0v10c0 3 12 3 12 0V5M4 10c0 3 12 3 12 0",
  play: "M6 4l10 6l-10 6z",
  pause: "M7 5v10M13 5v10",
  stop: "M5 5h10v10H5z",
  direct: `${ring(4, 10, 2)}M6 10h11M13.5 6.5L17 10l-3.5 3.5`,
  group: `${ring(3.5, 10, 1.8)}M5.3 10C9 10 8 5.5 12 5.5M5.3 10C9 10 8 14.5 12 14.5M12 3h6v5h-6zM12 12h6v5h-6z`,
  broadcast: `${ring(10, 10, 1.5)}M6.5 6.5a5 5 0 0 0 0 7M13.5 6.5a5 5 0 0 1 0 7M4 4a8.5 8.5 0 0 0 0 12M16 4a8.5 8.5 0 0 1 0 12`,
  warning: "M10 3l8 14H2zM10 8.5v3.5M10 14.5v.01",
  info: `${ring(10, 10, 7.5)}M10 9.5v4M10 6.5v.01`,
  check: "M4 10.5l4 4l8-9",
  search: `${ring(9, 9, 5.5)}M13 13l4.5 4.5`,
  replay: "M3.5 10a6.5 6.5 0 1 0 2.2-4.9L3.5 7M3.5 3v4h4",
  discard: "M3.5 5.5h13M8 5.5V3h4v2.5M5 5.5L6 17h8l1-11.5",
  edit: "M3.5 16.5l.8-3.8l9.2-9.2l3 3l-9.2 9.2z",
  close: "M5 5l10 10M15 5L5 15",
  next: "M8 5l5 5l-5 5",
  timeline: "M3 5h6M7 10h7M12 15h5",
  clock: `${ring(10, 10, 7)}M10 6v4l2.5 2`,
};

export const icon = (name) =>
  h("svg.icon", { viewBox: "0 0 20 20", "aria-hidden": true }, h("path", { d: PATHS[name] }));
