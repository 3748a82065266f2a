// Pages describe themselves with h(), and patch() changes only what differs, so that focus, selection and
// scrolling survive each update. Strings only ever become text nodes or attribute values, never markup.

const SVG = "http://www.w3.org/2000/svg";
const drawn = new WeakMap();

/** Describe an element, such as h("a.button.small", {href}, "Text"). `key` keeps its identity in a list. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const first = rest[0];
  const hasProps = first?.constructor === Object && !first.tag;
  const { key, ...props } = hasProps ? rest.shift() : {};
  props.class = [...classes, props.class].filter(Boolean).join(" ") || null;
  return { tag: tag || "div", key, props, children: rest };
}

export function patch(parent, ...children) {
  const wanted = identify(children);
  const existing = new Map();
  for (const node of [...parent.childNodes]) {
    const id = drawn.get(node)?.id;
    if (wanted.has(id)) existing.set(id, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [id, child] of wanted) {
    const node = existing.get(id) ?? create(parent, child);
    update(node, child, id);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** Give the focus to the first of these that is still on the page, or else keep it from falling to the top. */
export function keepFocus(...places) {
  const place = places.find((node) => node?.isConnected) ?? (document.activeElement === document.body && document.querySelector("main"));
  if (!place) return;
  if (place.tabIndex < 0) place.tabIndex = -1;
  place.focus({ preventScroll: true });
}

function identify(children) {
  const wanted = new Map();
  children.flat(Infinity).forEach((child, index) => {
    if (child == null || child === false || child === "") return;
    const id = child.key == null ? `${child.tag}#${index}` : `${child.tag}:${child.key}`;
    wanted.set(wanted.has(id) ? `${id}#${index}` : id, child);
  });
  return wanted;
}

function create(parent, child) {
  if (!child.tag) return document.createTextNode("");
  const isSvg = child.tag === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, child.tag) : document.createElement(child.tag);
}

function update(node, child, id) {
  const before = drawn.get(node)?.props ?? {};
  drawn.set(node, { id, props: child.props });
  if (!child.tag) {
    if (node.data !== String(child)) node.data = String(child);
    return;
  }
  const { unmanaged, ...props } = child.props;
  if (!unmanaged) patch(node, child.children);
  for (const name of Object.keys({ ...before, ...props })) {
    if (name !== "unmanaged" && before[name] !== props[name]) set(node, name, props[name]);
  }
}

function set(node, name, value) {
  if (name.startsWith("on") || name === "value" || name === "checked") node[name] = value ?? "";
  else if (name.startsWith("--")) node.style.setProperty(name, value);
  else if (value == null || (value === false && !name.startsWith("aria-"))) node.removeAttribute(name);
  else node.setAttribute(name, value === true && !name.startsWith("aria-") ? "" : value);
}
