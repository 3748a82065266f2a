// The address after "#" holds the page and its choices, so that every view can be linked to.

import { query } from "./api.js";

export const link = (page, parameters = {}) => `#/${page}${query(parameters)}`;

export function route() {
  const [page, search] = location.hash.replace(/^#\/?/, "").split("?");
  const bare = new URLSearchParams(location.search).has("letter") ? "dead" : "flow";
  return { page: page || bare, parameters: Object.fromEntries(new URLSearchParams(search)) };
}

/** Change some choices of the current page, without a new entry in the browser's history. */
export function choose(changes) {
  const { page, parameters } = route();
  location.replace(link(page, { ...parameters, ...changes }));
}

export const redraw = () => dispatchEvent(new Event("redraw"));
export const reload = () => dispatchEvent(new Event("reload"));
