// Asking before an action, and reporting after it.

import { act } from "./api.js";
import { h, keepFocus, patch } from "./dom.js";
import { count } from "./format.js";
import { icon } from "./icons.js";
import { reload } from "./route.js";
import { meter } from "./widgets.js";

const REPORT_MS = 12000;
const question = document.getElementById("question");
let reports = [];

/** Run an action at once, and report on it. Resolves to whether it was done. */
export async function run(path, body) {
  try {
    const { message } = await act(path, body);
    show(reports.filter((entry) => !entry.failed || entry.path !== path)); // That failure has been made good.
    report(message);
    return true;
  } catch (error) {
    report(error.message, { failed: true, path });
    return false;
  } finally {
    reload();
  }
}

/** Ask, run the action with its progress in view, and report. Resolves to whether it was done. With no `path` it only asks. */
export function ask({ title, text, details, verb, back = "Go back", danger = false, path, body }) {
  let running = false;
  const draw = ({ progress, error } = {}) =>
    patch(
      question,
      h("h2", { id: "question-title" }, title),
      h("p.muted", text),
      details && h(".stack.tight", details),
      running && working(progress),
      error && h("p.notice.bad", { role: "alert" }, icon("warning"), h("span", error)),
      h(
        ".buttons",
        { key: "buttons" },
        h("button.button", { onclick: () => question.close(), autofocus: true }, running ? "Hide" : back),
        h("button.button", { class: danger ? "danger" : "primary", onclick: go, "aria-disabled": running }, verb),
      ),
    );

  const { promise, resolve } = Promise.withResolvers();
  const onclose = () => question.open || (keepFocus(), running || resolve(false));
  const inView = () => question.open && question.onclose === onclose;

  async function go() {
    if (!path) return resolve(true), question.close();
    if (running) return;
    running = true;
    draw();
    try {
      const result = await act(path, body, (progress) => inView() && draw({ progress }));
      if (inView()) question.close();
      report(result.message);
      resolve(true);
    } catch (error) {
      running = false;
      if (inView()) draw({ error: error.message });
      else report(error.message, { failed: true }), resolve(false);
    }
    reload();
  }

  patch(question);
  draw();
  question.onclose = onclose;
  question.showModal();
  return promise;
}

function working(progress) {
  if (!progress?.total) return h("p.muted", { role: "status" }, "Working…");
  const text = `Gone through ${count(progress.done)} of ${count(progress.total)}`;
  return h(".stack.tight", meter(progress.done / progress.total, text), h("span.muted", text));
}

/** A failure stays until it is dismissed. */
function report(text, { failed = false, path } = {}) {
  const entry = { text, failed, path, key: performance.now() };
  show([...reports.slice(-2), entry]);
  if (!failed) setTimeout(() => dismiss(entry), REPORT_MS);
}

const dismiss = (entry) => show(reports.filter((other) => other !== entry));

function show(entries) {
  reports = entries;
  const toast = (entry) =>
    h(
      ".toast",
      { key: entry.key, class: entry.failed && "bad" },
      icon(entry.failed ? "warning" : "check"),
      h("span", entry.text),
      h("button.plain", { "aria-label": "Dismiss", onclick: () => (dismiss(entry), keepFocus()) }, icon("close")),
    );
  patch(document.getElementById("reports"), reports.map(toast));
}
