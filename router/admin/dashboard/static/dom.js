// Builds and updates elements. Strings only ever become text nodes, never markup.

const SVG_TAGS = new Set(["svg", "path", "line", "rect", "circle", "title"]);

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** h("td.number", {title}, "text", child); the attributes may be left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (value != null && value !== false) element.setAttribute(name, value);
    }
  }
  element.append(...present(children));
  return element;
}

/** Makes `parent` hold `children`, changing as little as it can, so that focus and selection last. */
export function show(parent, ...children) {
  const wanted = present(children).map((c) => (c instanceof Node ? c : new Text(c)));
  const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const spare = [...parent.childNodes];
  const nodes = wanted.map((fresh) => {
    const found = spare.findIndex((old) => keyOf(old) === keyOf(fresh));
    return found < 0 ? fresh : update(spare.splice(found, 1)[0], fresh);
  });
  spare.forEach((old) => old.remove());
  const focused = document.activeElement;
  nodes.forEach((node, at) => {
    if (parent.childNodes[at] !== node) parent.insertBefore(node, parent.childNodes[at] ?? null);
  });
  if (focused !== document.activeElement) focused?.focus({ preventScroll: true });
}

function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
  } else if (!old.isEqualNode(fresh)) {
    for (const name of old.getAttributeNames()) {
      if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
    show(old, [...fresh.childNodes]);
  }
  return old;
}

/** A button whose click calls the named action in main.js with `value`. */
export const button = (kind, action, value, text, attributes = {}) =>
  h(`button.${kind}`, { "data-action": action, "data-value": value, ...attributes }, text);

/** A button that changes the router: absent for a viewer, and disabled while the board is stale. */
export const control = ({ may_change, stale }, action, value, text) => may_change
  && button("plain.changes", action, value, text, { "aria-label": `${text} ${value}`, "aria-disabled": !!stale && "true" });

/** Names are wrapped and never cut, since any part may be the one that differs. */
export const fullName = (...children) => h("div.name", children);

/** A request's id opens its explanation. A long one loses its middle. */
export function requestLink(id) {
  const text = id.length > 15 ? `${id.slice(0, 7)}…${id.slice(-7)}` : id;
  return button("link.id", "explain", id, text, { title: `Explain ${id}` });
}

export const pill = (tone, text) => h(`span.pill.${tone}`, text);

/** A heading that starts with ">" is that of a column of numbers. */
export function table(headings, rows) {
  const heading = (text) =>
    h(text.startsWith(">") ? "th.number" : "th", { scope: "col" }, text.replace(/^>/, ""));
  const body = h("tbody", rows);
  for (const row of body.children) {
    [...row.children].forEach((cell, at) => cell.setAttribute("data-label", headings[at].replace(/^>/, "")));
  }
  return h("div.scroll", h("table", h("thead", h("tr", headings.map(heading))), body));
}

/** A table that is too wide shows each row as a block of labelled cells, until `afresh`. */
export function fitTables(afresh = false) {
  if (afresh) document.querySelectorAll(".stacked").forEach((each) => each.classList.remove("stacked"));
  for (const frame of document.querySelectorAll(".scroll")) {
    if (frame.scrollWidth > frame.clientWidth) frame.closest("[id]").classList.add("stacked");
  }
}

/** `parts` are [tone, share] pairs, laid end to end. */
export function bar(parts) {
  let x = 0;
  const rectangles = parts.map(([tone, share]) => {
    const width = Math.max(0, share * 100) || 0;
    x += width;
    return h(`rect.${tone}`, { x: `${x - width}%`, width: `${width}%`, height: "100%" });
  });
  return h("svg.bar", { "aria-hidden": "true" }, rectangles);
}

export function pager(action, { page, size, total }) {
  const last = Math.min(total, (page + 1) * size);
  return total > size && h("div.pager",
    h("span.muted", `${count(page * size + 1)}–${count(last)} of ${count(total)}`),
    button("plain", action, page - 1, "Previous", { "aria-disabled": page === 0 }),
    button("plain", action, page + 1, "Next", { "aria-disabled": last === total }));
}

const orDash = (format) => (value) => (value == null ? "–" : format(value));

export const count = orDash((n) => Math.round(n).toLocaleString("en"));
export const figure = orDash((n) =>
  Math.abs(n) >= 100 ? count(n) : n.toLocaleString("en", { maximumSignificantDigits: 3 }));
export const rate = orDash((n) => (n >= 100 ? count(n) : `${+n.toFixed(1)}`));
export const percent = orDash((share) => `${Math.round(share * 100)}%`);
export const seconds = orDash((s) => (s < 1 ? `${Math.round(s * 1000)} ms` : `${rate(s)} s`));
export const clock = (at) => new Date(at * 1000).toLocaleTimeString("en-GB");
export const words = (name) => name.replaceAll("_", " ");
export const host = (url) => url.replace(/^https?:\/\//, "");
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

export function age(s) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([n]) => s >= 2 * n) ?? [1, "s"];
  return `${Math.max(0, Math.floor(s / size))} ${unit}`;
}
