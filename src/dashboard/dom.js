// Builds and updates the page. Strings only ever become text nodes, so names and SQL stay text.

export const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null));
  return element;
}

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Gives the element `id` these children. Only what differs is touched, so focus and selection last. */
export function show(id, ...children) {
  patchChildren(byId(id), html("div", {}, children));
}

function patchChildren(shown, wanted) {
  const children = [...wanted.childNodes];
  while (shown.childNodes.length > children.length) shown.lastChild.remove();
  children.forEach((child, index) => {
    const old = shown.childNodes[index];
    if (!old) shown.append(child);
    else if (old.nodeName !== child.nodeName) old.replaceWith(child);
    else if (child.nodeType === Node.ELEMENT_NODE) patch(old, child);
    else if (old.data !== child.data) old.data = child.data;
  });
}

function patch(shown, wanted) {
  for (const name of shown.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  patchChildren(shown, wanted);
}

export const pill = (state) => html("span", { class: "pill", "data-state": state }, state);

/** One entry of a legend. */
export const swatch = (ink, label, value) =>
  html("span", {}, html("i", { "data-ink": ink }), label, value && html("b", {}, value));

/** A table whose columns are `[heading, classes, cell(row), cellClass(row)]`, or `otherwise` if it has no rows. */
export function table(columns, rows, otherwise, rowAttributes = () => ({})) {
  if (rows.length === 0) return html("p", { class: "empty" }, otherwise);
  const headings = columns.map(([heading, classes]) => html("th", { scope: "col", class: classes }, heading));
  const cells = (row) =>
    columns.map(([, classes, cell, more]) => html("td", { class: `${classes} ${more?.(row) || ""}` }, cell(row)));
  const body = rows.map((row) => html("tr", rowAttributes(row), cells(row)));
  return html("table", {}, html("thead", {}, html("tr", {}, headings)), html("tbody", {}, body));
}
