// One dead letter in a side panel. Its arguments stay text all the way: JavaScript would round large integers.
// Its address is in the query, because a sign-in form drops all that follows "#".

import { get, query, settings } from "./api.js";
import { ask } from "./dialogs.js";
import { h, keepFocus, patch } from "./dom.js";
import { moment } from "./format.js";
import { icon } from "./icons.js";
import { route } from "./route.js";
import { badge, button, fact, jobLink, notice, part } from "./widgets.js";

const panel = document.getElementById("letter");
let shown = null; // {search, address, letter}, while the panel is open.

export function letterLink({ id, queue }, props, text) {
  const href = query({ letter: id, queue }) + location.hash;
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    history.pushState({ opened: true }, "", href);
    follow();
  };
  return h("a", { ...props, href, onclick }, text);
}

/** Make the panel agree with the address. */
async function follow() {
  const { letter: id, queue } = Object.fromEntries(new URLSearchParams(location.search));
  const wanted = id && route().page === "dead" ? location.search : null;
  if (wanted && wanted === shown?.search) return;
  if (isEdited()) {
    history.pushState({ opened: true }, "", shown.address);
    return leave();
  }
  if (id && !wanted) history.replaceState(null, "", location.pathname + location.hash);
  hide();
  if (!wanted) return;
  const opening = (shown = { search: wanted, address: location.href });
  const content = await read(opening, { id, queue });
  if (shown !== opening) return;
  patch(panel, content);
  panel.showModal();
}

const read = (into, { id, queue }) =>
  get("dead/letter", { id, queue }).then(
    (letter) => view((into.letter = letter), false),
    (error) => [top("Dead letter"), h(".body", notice("bad", error.message))],
  );

function hide() {
  if (!shown) return;
  shown = null;
  document.getElementById("question").close();
  panel.close();
  patch(panel);
  keepFocus();
}

function close() {
  if (!shown) return;
  hide();
  if (history.state?.opened) history.back();
  else history.replaceState(null, "", location.pathname + (location.hash || "#/dead"));
}

const typed = () => Object.fromEntries([...panel.querySelectorAll("textarea")].map(({ name, value }) => [name, value]));
const isEdited = () => Object.entries(typed()).some(([name, text]) => text !== shown.letter[name]);
const mayDrop = async () =>
  !isEdited() || ask({ title: "Drop your edit?", text: "The letter stays as it was.", verb: "Drop the edit", back: "Keep editing", danger: true });
const leave = async () => (await mayDrop()) && close();

const top = (...title) =>
  h("header", h("h2", { id: "letter-title" }, title), h("button.plain", { "aria-label": "Close", onclick: leave }, icon("close")));

const call = ({ args, kwargs }) => [part("Arguments", args), part("Keyword arguments", kwargs)];

function view(letter, editing) {
  return [
    top(letter.actor ?? "Not a job", " ", badge(letter.reason, "bad")),
    h(
      ".body.stack",
      letter.error && notice("bad", letter.error),
      h(
        "dl",
        fact("Job", jobLink(letter.id)),
        fact("Queue", letter.queue),
        fact("Died", moment(letter.died_at)),
        fact("Attempts", letter.died_at ? letter.attempts : null),
        fact("Topic", letter.topic),
        fact("Idempotency key", letter.idempotency_key),
        fact("Payload", letter.payload),
      ),
      editing ? editors(letter) : call(letter),
      part(letter.abridged ? "Summary of a large body" : "Body", letter.body),
      part("Traceback", letter.traceback),
      letter.earlier.toReversed().map(earlier),
    ),
    !settings.read_only && h("footer.buttons", editing ? editingButtons(letter) : buttons(letter)),
  ];
}

const earlier = (letter) =>
  h(
    "section.stack.earlier",
    { key: letter.version },
    h("h2", "Before it was changed ", badge(letter.reason, "bad")),
    h("p.muted", `${letter.actor} on ${letter.queue}, ${moment(letter.died_at)}. ${letter.error}`),
    call(letter),
    part("Traceback", letter.traceback),
  );

function editors({ args, kwargs }) {
  const editor = (name, label, value) => {
    const rows = Math.min(value.split("\n").length + 1, 16);
    return h("label", { key: name }, h("h3", label), h("textarea", { name, rows, value, spellcheck: "false" }));
  };
  return [editor("args", "Arguments, a JSON array", args), editor("kwargs", "Keyword arguments, a JSON object", kwargs)];
}

async function confirm(question, letter, changes = {}) {
  const { id, queue, version } = letter;
  const details = [call({ ...letter, ...changes }), part("Body", letter.body)];
  if (await ask({ ...question, details, body: { id, queue, version, ...changes } })) return close();
  // If it was refused because the letter has changed, show what it is now. An edit is left alone.
  const open = shown;
  if (!open || panel.querySelector("textarea")) return;
  const content = await read(open, letter);
  if (shown === open && !panel.querySelector("textarea")) patch(panel, content);
}

function buttons(letter) {
  const replay = { title: "Replay this letter?", text: destination(letter), verb: "Replay", path: "dead/replay" };
  const discard = { title: "Discard this letter?", text: `Job ${letter.id} is deleted. This cannot be undone.`, verb: "Discard", danger: true, path: "dead/discard" };
  const edit = () => {
    shown.letter = letter;
    patch(panel, view(letter, true));
    panel.querySelector("textarea").focus();
  };
  return [
    button("discard", "Discard", () => confirm(discard, letter)),
    letter.editable && button("edit", "Edit", edit),
    button("replay", "Replay", () => confirm(replay, letter), { class: "primary" }),
  ];
}

function editingButtons(letter) {
  const question = { title: "Replay with these arguments?", text: destination(letter), verb: "Replay", path: "dead/replay" };
  return [
    button("close", "Stop editing", async () => (await mayDrop()) && patch(panel, view(letter, false))),
    button("replay", "Replay edited", () => confirm(question, letter, typed()), { class: "primary" }),
  ];
}

const destination = ({ id, queue }) => `Job ${id} goes back to ${queue}, with its attempts reset.`;

const instead = (event) => (event.preventDefault(), leave());
panel.addEventListener("click", (event) => event.target === panel && leave());
panel.addEventListener("keydown", (event) => event.key === "Escape" && instead(event));
panel.addEventListener("cancel", instead);
panel.onclose = () => shown && !panel.open && panel.firstChild && (panel.showModal(), leave()); // A browser may insist.
addEventListener("popstate", follow);
addEventListener("beforeunload", (event) => isEdited() && event.preventDefault());
follow();
