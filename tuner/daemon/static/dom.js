// Building the page. Names come from users, and reach it only as text nodes, through `make`.

const SVG_TAGS = new Set(["svg", "line", "path", "rect", "text"]);

export const $ = (selector) => document.querySelector(selector);

// Nested lists are flattened, and what is false or missing is left out.
const present = (content) => [content].flat(Infinity).filter((child) => child || child === 0);

export function make(tag, { onclick, ...attributes } = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) node.setAttribute(name, value);
  }
  node.onclick = onclick ?? null;
  node.append(...present(children));
  return node;
}

export const hint = (...text) => make("p", { class: "hint" }, text);
export const failure = (text) => make("p", { class: "failed" }, text);
export const option = (value, text) => make("option", { value }, text);

export function tableRow(headers, cells, attributes = {}) {
  return make("tr", attributes, cells.map((cell, at) => make("td", { "data-header": headers[at] }, cell)));
}

export function table(headers, rows) {
  return make("table", {}, make("tr", {}, headers.map((header) => make("th", {}, header))), rows);
}

function updateNode(node, wanted) {
  if (node.nodeName !== wanted.nodeName) return node.replaceWith(wanted);
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== wanted.data) node.data = wanted.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  node.onclick = wanted.onclick;
  updateChildren(node, wanted);
}

function updateChildren(parent, wantedParent) {
  const nodes = [...parent.childNodes];
  const wanted = [...wantedParent.childNodes];
  wanted.forEach((child, at) => (nodes[at] ? updateNode(nodes[at], child) : parent.append(child)));
  for (const extra of nodes.slice(wanted.length)) extra.remove();
}

// Changes only what differs, so that a click, a selection or a scroll position outlives a redraw.
// If a row has moved, the keyboard's focus follows it by its id.
export function draw(selector, content) {
  const focused = document.activeElement?.id;
  updateChildren($(selector), make("div", {}, content));
  if (focused && document.activeElement?.id !== focused) {
    document.getElementById(focused)?.focus({ preventScroll: true });
  }
}
