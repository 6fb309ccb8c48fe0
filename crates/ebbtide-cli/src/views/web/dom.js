// Building and updating the page. Other programs' names enter it only as text nodes.

export const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS(byId("timeline").namespaceURI, tag), attributes, children);

/** Changes only what differs, so that a selection survives a refresh, and nothing is read out twice. */
export function update(parent, nodes) {
  nodes.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.cloneNode(false).isEqualNode(node.cloneNode(false))) update(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

export const say = (id, text) => update(byId(id), text ? [new Text(text)] : []);

/** A button is made anew when its row moves. Its successor has the same id, and takes the focus. */
export function keepingFocus(draw) {
  const focused = document.activeElement;
  draw();
  if (focused.id && !focused.isConnected) byId(focused.id)?.focus({ preventScroll: true });
}

/** Each column is [heading, class], and each row is { cells, class }. A short row's last cell spans the rest. */
export function table(id, columns, rows, whenEmpty) {
  const line = (tag, { cells, class: kind = "" }) => {
    const cell = (content, at) => {
      const [heading, style] = columns[at];
      const spans = at === cells.length - 1 && cells.length < columns.length && !kind.includes("part");
      const attributes = spans ? { colspan: columns.length - at, class: "text" } : { class: style, "data-heading": heading };
      return html(tag, attributes, ...[content].flat());
    };
    return html("tr", { class: kind }, ...cells.map(cell));
  };
  const head = line("th", { class: "head", cells: columns.map(([heading]) => heading) });
  const lines = [head, ...rows.map((row) => line("td", row))];
  update(byId(id), rows.length ? lines : [html("tr", {}, html("td", { class: "quiet text" }, whenEmpty))]);
}
