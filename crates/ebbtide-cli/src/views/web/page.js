// Names and command lines come from other programs. They enter the page only as text nodes.

const REFRESH_MS = 1000;
const FIRST_ROWS = 5;
const SERIES = ["live", "warm", "returned"];

/** The keys of the rows that are open, and of the lists that are shown in full. */
const opened = new Set(["heap", "shared"]);
let chosenSocket = null;
let snapshot = null;

const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS(byId("timeline").namespaceURI, tag), attributes, children);
const swatch = (key) => html("span", { class: `swatch ${key}` });

/** Changes only what differs, so that a selection, the focus and a click survive a refresh. */
function update(parent, nodes) {
  nodes.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.cloneNode(false).isEqualNode(node.cloneNode(false))) update(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

function size(bytes) {
  const power = Math.floor(Math.log2(Math.max(bytes, 1)) / 10);
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power]}`;
}

function duration(seconds) {
  const [unit, name] = seconds < 120 ? [1, "s"] : seconds < 7200 ? [60, "min"] : [3600, "h"];
  return `${Math.floor(seconds / unit)} ${name}`;
}

/** Each column is [heading, class], and each row is { cells, class }. */
function table(id, columns, rows, whenEmpty) {
  const line = (tag, { cells, class: kind = "" }) =>
    html("tr", { class: kind }, ...cells.map((cell, at) => html(tag, { class: columns[at][1] }, ...[cell].flat())));
  const lines = [line("th", { cells: columns.map(([heading]) => heading) }), ...rows.map((row) => line("td", row))];
  update(byId(id), rows.length ? lines : [html("tr", {}, html("td", { class: "quiet text" }, whenEmpty))]);
}

const toggle = (key, ...label) => html("button", { "data-toggle": key, "aria-expanded": opened.has(key) }, ...label);

/** The first few rows and one that reveals the others, which `summarise` describes. */
function folded(key, items, toRow, summarise) {
  if (items.length <= FIRST_ROWS + 1) return items.map(toRow);
  const [first, rest] = [items.slice(0, FIRST_ROWS), items.slice(FIRST_ROWS)];
  if (opened.has(key)) return [...items.map(toRow), { ...summarise([]), cells: [toggle(key, "fewer")] }];
  const summary = summarise(rest);
  return [...first.map(toRow), { ...summary, cells: [toggle(key, "more"), ...summary.cells] }];
}

function drawBar(scope) {
  const total = snapshot.total[scope];
  const free = snapshot.categories.find(({ key }) => key === "free")[scope];
  const parts = snapshot.categories.map((category) => {
    const part = html("div", { class: category.key, title: `${category.label}: ${size(category[scope])}` });
    part.style.width = `${(100 * category[scope]) / total}%`;
    return part;
  });
  const whole = scope === "machine" || snapshot.limited ? ` of ${size(total)}` : ", with no limit";
  return [
    html("p", { class: "caption" }, html("b", {}, scope), html("span", {}, `${size(total - free)} in use${whole}`)),
    html("div", { class: "bar", id: `${scope}-bar` }, ...parts),
  ];
}

function drawMemory() {
  const scopes = ["machine", "cgroup"].filter((scope) => snapshot.total[scope] !== null);
  update(byId("bars"), scopes.flatMap(drawBar));
  const figures = (row) => scopes.map((scope) => (row[scope] ? size(row[scope]) : "–"));
  const toRow = (part) => ({ class: "part", cells: [part.label, ...figures(part), part.note] });
  const summarise = (parts) => {
    const sums = scopes.map((scope) => [scope, parts.reduce((sum, part) => sum + part[scope], 0)]);
    return { class: "part", cells: figures(Object.fromEntries(sums)) };
  };
  const heading = (key, label, parts) =>
    parts.length ? toggle(key, swatch(key), label) : html("span", { class: "closed" }, swatch(key), label);
  const shown = snapshot.categories.filter(({ key, machine }) => machine || key !== "huge_pages");
  const rows = shown.flatMap(({ key, label, note, parts, ...bytes }) => [
    { class: "whole", cells: [heading(key, label, parts), ...figures(bytes), note] },
    ...(opened.has(key) ? folded(`all ${key}`, parts, toRow, summarise) : []),
  ]);
  const swap = snapshot.swap ? `and ${size(snapshot.swap)} in swap` : "";
  rows.push({ class: "whole", cells: ["total", ...figures(snapshot.total), swap] });
  table("memory", [["", ""], ...scopes.map((scope) => [scope, "figure"]), ["", "text"]], rows);
  update(byId("unseen"), snapshot.unseen.map((text) => html("li", {}, `Not seen: ${text}`)));
}

function drawTimeline() {
  const points = snapshot.timeline;
  const [left, right, top, bottom] = [64, 596, 10, 178];
  const span = Math.max(points[0].ago, 30);
  const level = (point, count) => SERIES.slice(0, count).reduce((sum, key) => sum + point[key], 0);
  const highest = Math.max(1 << 20, ...points.map((point) => level(point, SERIES.length)));
  const step = 2 ** Math.ceil(Math.log2(highest / 5));
  const steps = Math.ceil(highest / step);
  const x = (ago) => right - ((right - left) * ago) / span;
  const y = (bytes) => bottom - ((bottom - top) * bytes) / (step * steps);
  const edge = (count) => points.map((point) => `${x(point.ago).toFixed(1)},${y(level(point, count)).toFixed(1)}`);
  const grid = Array.from({ length: steps + 1 }, (_, index) => index * step).flatMap((bytes) => [
    svg("line", { x1: left, x2: right, y1: y(bytes), y2: y(bytes) }),
    svg("text", { x: left - 6, y: y(bytes) + 4, "text-anchor": "end" }, size(bytes)),
  ]);
  update(byId("timeline"), [
    ...grid,
    ...SERIES.map((key, at) => svg("polygon", { class: key, points: [...edge(at + 1), ...edge(at).reverse()].join(" ") })),
    svg("text", { x: left, y: bottom + 16 }, `${duration(span)} ago`),
    svg("text", { x: right, y: bottom + 16, "text-anchor": "end" }, "now"),
  ]);
  update(byId("now"), SERIES.map((key) => html("span", {}, swatch(key), `${key} ${size(points.at(-1)[key])}`)));
}

function drawStores() {
  const stores = snapshot.stores.toSorted((a, b) => a.socket.localeCompare(b.socket));
  const chosen = stores.find(({ socket }) => socket === chosenSocket) ?? stores[0];
  chosenSocket = chosen?.socket;
  const figures = ["live", "warm", "limit"];
  const rows = stores.map(({ socket, stats }) => ({
    class: socket === chosenSocket ? "chosen" : "",
    cells: [
      html("button", { "data-socket": socket, "aria-expanded": socket === chosenSocket }, stats.tenant),
      ...figures.map((key) => size(stats[`${key}_bytes`])),
      stats.objects,
      socket,
    ],
  }));
  const columns = [["tenant", ""], ...[...figures, "objects"].map((key) => [key, "figure"]), ["socket", "text"]];
  table("stores", columns, rows, "No store answers.");
  byId("store").hidden = !chosen;
  if (chosen) drawStore(chosen);
}

function drawStore({ members, objects }) {
  const plain = () => ({ cells: [] });
  const memberRow = (member) => ({ cells: [member.pid, size(member.bytes), member.objects, member.command ?? ""] });
  table(
    "members",
    [["pid", "figure"], ["holds", "figure"], ["objects", "figure"], ["command", "text"]],
    folded("all members", members, memberRow, plain),
    "No process is connected.",
  );
  const objectRow = (object) => ({
    cells: [
      size(object.bytes),
      duration(object.age_seconds),
      object.creator_pid,
      object.holder_pids.join(", ") || "–",
      object.name ?? "–",
      object.origin ?? "–",
    ],
  });
  table(
    "objects",
    [["size", "figure"], ["age", "figure"], ["creator", "figure"], ["holders", "text"], ["name", "text"], ["origin", "text"]],
    folded("all objects", objects, objectRow, plain),
    "It holds no object.",
  );
}

function draw() {
  update(byId("host"), [new Text(snapshot.host)]);
  drawMemory();
  drawTimeline();
  drawStores();
  const advice = snapshot.advice.map(([bytes, command, effect]) => ({ cells: [size(bytes), command, effect] }));
  table("advice", [["frees", "figure"], ["command", "code"], ["", "text"]], advice, "No holder is large.");
  const tools = snapshot.tools.map(([tool, bytes, why]) => ({ cells: [tool, size(bytes), why] }));
  table("tools", [["tool", ""], ["shows", "figure"], ["", "text"]], tools);
}

async function refresh() {
  if (!document.hidden) {
    const fresh = await fetch("page.json").then((response) => response.json()).catch(() => null);
    byId("status").className = fresh ? "" : "lost";
    byId("status").textContent = fresh ? `scanned ${fresh.age} s ago` : "No answer. These figures are old.";
    snapshot = fresh ?? snapshot;
    if (fresh) draw();
  }
}

document.addEventListener("click", ({ target }) => {
  const { toggle: key, socket } = target.closest("button")?.dataset ?? {};
  if (key === undefined && socket === undefined) return;
  if (key !== undefined && !opened.delete(key)) opened.add(key);
  chosenSocket = socket ?? chosenSocket;
  draw();
  document.querySelector(`[data-toggle="${key}"]`)?.focus();
});

for (;;) {
  await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
