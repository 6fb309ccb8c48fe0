import { byId, html, keepingFocus, say, svg, table, update } from "./dom.js";

const REFRESH_MS = 1000;
const ANSWER_WITHIN_MS = 5000;
const FIRST_ROWS = 5;
const SERIES = ["live", "warm", "cached", "spilled", "unknown", "returned"];
const RARE_SERIES = ["cached", "spilled", "unknown"];

/** The keys of the rows that are open, and of the lists that are shown in full. */
const opened = new Set(["heap", "shared"]);
let chosenSocket = null;
let snapshot = null;
let receivedAt = null;
/** Whether the server has stopped answering, which leaves every figure as old as `receivedAt`. */
let isLost = false;

const swatch = (key) => html("span", { class: `swatch ${key}` });
const lastHeard = () => `at ${receivedAt.toLocaleTimeString()}`;

function size(bytes) {
  const power = Math.floor(Math.log2(Math.max(bytes, 1)) / 10);
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power]}`;
}

function duration(seconds) {
  const [unit, name] = seconds < 120 ? [1, "s"] : seconds < 7200 ? [60, "min"] : [3600, "h"];
  return `${Math.floor(seconds / unit)} ${name}`;
}

const toggle = (key, ...label) => html("button", { id: `toggle ${key}`, "data-toggle": key, "aria-expanded": opened.has(key) }, ...label);

/** The first few rows and one that reveals the others, which `summarise` describes. */
function folded(key, items, toRow, summarise) {
  if (items.length <= FIRST_ROWS + 1) return items.map(toRow);
  const [first, rest] = [items.slice(0, FIRST_ROWS), items.slice(FIRST_ROWS)];
  if (opened.has(key)) return [...items.map(toRow), { ...summarise([]), cells: [toggle(key, "fewer")] }];
  const summary = summarise(rest);
  return [...first.map(toRow), { ...summary, cells: [toggle(key, `${rest.length} more`), ...summary.cells] }];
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
  table("memory", [["", "lead"], ...scopes.map((scope) => [scope, "figure"]), ["", "text"]], rows);
  update(byId("unseen"), snapshot.unseen.map((text) => html("li", {}, `Not seen: ${text}`)));
}

function drawTimeline() {
  const points = snapshot.timeline;
  const width = Math.round(byId("timeline").getBoundingClientRect().width);
  byId("timeline").setAttribute("viewBox", `0 0 ${width} 200`);
  const [left, right, top, bottom] = [64, width - 4, 10, 178];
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
    svg("text", { x: left, y: bottom + 16 }, `${duration(span)} ${isLost ? "before" : "ago"}`),
    svg("text", { x: right, y: bottom + 16, "text-anchor": "end" }, isLost ? lastHeard() : "now"),
  ]);
  const present = SERIES.filter((key) => !RARE_SERIES.includes(key) || points.some((point) => point[key]));
  const legend = present.map((key) => html("span", {}, swatch(key), `${key} ${size(points.at(-1)[key])}`));
  update(byId("now"), isLost ? [html("span", {}, `Last seen ${lastHeard()}:`), ...legend] : legend);
}

function drawStores() {
  const stores = snapshot.stores.toSorted((a, b) => a.socket.localeCompare(b.socket));
  const chosen = stores.find(({ socket }) => socket === chosenSocket) ?? stores[0];
  chosenSocket = chosen?.socket;
  const bytes = (key) => [key, (stats) => stats[`${key}_bytes`], size];
  const count = (key, heading = key) => [heading, (stats) => stats[key], String];
  const isInUse = ([, figure]) => stores.some(({ stats }) => stats && figure(stats));
  const contention = [count("waiters"), count("refusals"), count("spill_errors", "spill errors")];
  const rare = [bytes("cached"), bytes("spilled"), bytes("reserve"), ...contention].filter(isInUse);
  const figures = [bytes("live"), bytes("warm"), bytes("limit"), count("objects"), ...rare];
  const row = ({ socket, tenant, stats, trouble, age }) => {
    const attributes = { id: `store ${socket}`, "data-socket": socket, "aria-expanded": socket === chosenSocket };
    const where = age > 2 ? `${socket} (${duration(age)} ago)` : socket;
    const rest = stats ? [...figures.map(([, figure, spell]) => spell(figure(stats))), where] : [`${socket}: ${trouble}`];
    return {
      class: `${socket === chosenSocket ? "chosen" : ""} ${stats ? "" : "silent"}`,
      cells: [html("button", attributes, tenant ?? "unknown"), ...rest],
    };
  };
  const columns = [["tenant", "lead"], ...figures.map(([key]) => [key, "figure"]), ["socket", "text"]];
  table("stores", columns, stores.map(row), "No store is running.");
  byId("store").hidden = !chosen?.stats;
  if (chosen?.stats) drawStore(chosen);
}

function drawStore({ members, objects, omission }) {
  const plain = () => ({ cells: [] });
  const memberRow = (member) => ({
    cells: [member.pid, size(member.bytes), member.objects, member.command ?? "not in the last scan"],
  });
  table(
    "members",
    [["pid", "figure"], ["holds", "figure"], ["objects", "figure"], ["command", "text"]],
    folded("all members", members, memberRow, plain),
    "No process is connected.",
  );
  const anyHas = (key, usual) => objects.some((object) => object[key] !== usual);
  const columns = [
    ["size", "figure", ({ bytes }) => size(bytes)],
    anyHas("place", "memory") && ["in", "", ({ place }) => place],
    ["age", "figure", ({ age }) => duration(age)],
    ["creator", "figure", ({ creator }) => creator],
    ["holders", "pids", ({ holders }) => holders],
    ["name", "text", ({ name }) => name],
    anyHas("origin", "-") && ["origin", "text", ({ origin }) => origin],
  ].filter(Boolean);
  const objectRow = (object) => ({ cells: columns.map(([, , cell]) => cell(object)) });
  table("objects", columns, folded("all objects", objects, objectRow, plain), omission ? "" : "It holds no object.");
  say("omission", omission && `Note: ${omission}.`);
}

function drawLoaders() {
  const { loaders, loaders_omission: omission } = snapshot;
  byId("loading").hidden = !loaders.length && !omission;
  const row = ({ name, rank, pid, workers, batches, wait_share: share }) => ({
    cells: [share === null ? "idle" : `${Math.round(100 * share)}%`, batches, workers, rank, pid, name],
  });
  const figures = ["waiting", "batches", "workers", "rank", "trainer"].map((heading) => [heading, "figure"]);
  table("loaders", [...figures, ["loader", "text"]], loaders.map(row), "");
  say("loaders-omission", omission);
}

function drawAdvice() {
  const rows = snapshot.advice.map((cells) => ({ cells }));
  if (snapshot.more_advice) rows.push({ cells: [`and ${snapshot.more_advice} smaller`] });
  const columns = [["frees", "figure"], ["command", "code"], ["", "text"]];
  // A command may by now end some other process.
  if (isLost) table("advice", columns, [], "There is no advice from old figures.");
  else table("advice", columns, rows, "Nothing large can be freed by one command.");
}

function draw() {
  document.body.classList.toggle("lost", isLost);
  const since = receivedAt ? ` These figures are as they were ${lastHeard()}.` : "";
  say("status", isLost ? `No answer: the server has stopped or ended.${since}` : "Live");
  if (!snapshot) return;
  keepingFocus(() => {
    say("host", snapshot.host);
    say("age", isLost ? `scanned before ${receivedAt.toLocaleTimeString()}` : `scanned ${duration(snapshot.age)} ago`);
    drawMemory();
    drawTimeline();
    drawStores();
    drawLoaders();
    drawAdvice();
    const tools = snapshot.tools.map(([tool, bytes, why]) => ({ cells: [tool, size(bytes), why] }));
    table("tools", [["tool", "lead"], ["shows", "figure"], ["", "text"]], tools);
  });
}

async function refresh(route) {
  // A stopped server takes the connection and never answers.
  const answer = fetch(route, { signal: AbortSignal.timeout(ANSWER_WITHIN_MS) });
  const fresh = await answer.then((response) => response.json()).catch(() => null);
  isLost = !fresh;
  if (fresh) [snapshot, receivedAt] = [fresh, new Date()];
  draw();
}

byId("rescan").addEventListener("click", () => refresh("rescan.json"));

document.addEventListener("click", ({ target }) => {
  const { toggle: key, socket } = target.closest("button")?.dataset ?? {};
  if (key === undefined && socket === undefined) return;
  if (key !== undefined && !opened.delete(key)) opened.add(key);
  chosenSocket = socket ?? chosenSocket;
  draw();
});

addEventListener("resize", () => snapshot && drawTimeline());

// A tab that was hidden has not been kept up to date.
document.addEventListener("visibilitychange", () => document.hidden || refresh("page.json"));

for (;;) {
  if (!document.hidden) await refresh("page.json");
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
