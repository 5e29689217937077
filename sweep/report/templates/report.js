// Text reaches the page only through textContent, and reaches Plotly already escaped.
"use strict";

const ROWS_A_PAGE = 200;
const CHARTS_DRAWN_AT_ONCE = 12; // the others wait until they are scrolled to
const MAX_POINTS_DRAWN_AT_ONCE = 1000; // with more, every chart waits
const PLOTLY_CONFIG = {
  responsive: true,
  displaylogo: false,
  modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
};

const byId = (id) => document.getElementById(id);
const { points, metrics, axes, servers, charts, simulated } = JSON.parse(byId("data").textContent);
const frames = [...document.querySelectorAll(".chart")];
const undrawn = new Map(); // frame -> the figure that it is to show
const view = { chosen: new Map(), shown: [], sort: null, rows: ROWS_A_PAGE };

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function labelValues(name) {
  return [...new Set(points.map((point) => point.labels[name]))];
}

// Filters

function addFilter(name) {
  const select = Object.assign(element("select", ""), { name, ariaLabel: name });
  const values = labelValues(name);
  select.append(new Option(`${name}: all`), ...values.map((value) => new Option(value)));
  select.onchange = () => {
    if (select.selectedIndex) view.chosen.set(name, values[select.selectedIndex - 1]);
    else view.chosen.delete(name);
    applyFilters();
  };
  if (values.length > 1) byId("search").before(select);
}

function applyFilters() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const chosen = [...view.chosen];
  view.shown = points.map((point) => {
    const text = words.length ? [...Object.values(point.labels), servers[point.server]].join(" ").toLowerCase() : "";
    return chosen.every(([name, value]) => point.labels[name] === value) && words.every((word) => text.includes(word));
  });
  view.rows = ROWS_A_PAGE;
  drawTable();
  drawCharts();
}

// Charts

function shownPart(trace) {
  const keep = (values) => values.filter((_, place) => view.shown[trace.customdata[place]]);
  const part = { ...trace };
  for (const key of ["x", "y", "hovertext", "customdata"]) part[key] = keep(trace[key]);
  if (trace.error_x) {
    part.error_x = { ...trace.error_x, array: keep(trace.error_x.array), arrayminus: keep(trace.error_x.arrayminus) };
  }
  return part;
}

const nearViewport = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => draw(entry.target)),
  { rootMargin: "400px" },
);

function drawCharts() {
  undrawn.clear();
  nearViewport.disconnect();
  charts.forEach(({ traces, layout }, place) => {
    const data = traces.map((trace) => (trace.customdata ? shownPart(trace) : trace));
    const filtered = data.filter((trace) => trace.customdata);
    frames[place].hidden = filtered.length > 0 && filtered.every((trace) => !trace.x.length);
    if (!frames[place].hidden) undrawn.set(frames[place], { data, layout: structuredClone(layout) });
  });
  if (points.length <= MAX_POINTS_DRAWN_AT_ONCE) [...undrawn.keys()].slice(0, CHARTS_DRAWN_AT_ONCE).forEach(draw);
  for (const frame of undrawn.keys()) nearViewport.observe(frame);
}

async function draw(frame) {
  const figure = undrawn.get(frame);
  if (!undrawn.delete(frame)) return;
  await Plotly.newPlot(frame, { ...figure, config: PLOTLY_CONFIG });
  frame.on("plotly_click", ({ points: [clicked] }) => showDetail(points[clicked.customdata]));
}

// The table

const collator = new Intl.Collator("en", { numeric: true });
const numbers = new Intl.NumberFormat("en", { maximumSignificantDigits: 4, maximumFractionDigits: 0, roundingPriority: "morePrecision" });
const columns = [
  ...Object.keys(points[0]?.labels ?? {})
    .filter((name) => ["Server", "Load", "Status"].includes(name) || labelValues(name).length > 1)
    .map((name) => ({ name, style: "", of: (point) => point.labels[name], text: String, compare: collator.compare })),
  ...metrics.map((name, place) => ({
    name,
    style: "numeric",
    of: (point) => point.values[place],
    text: (number, point) => (number === null ? "–" : numbers.format(number) + (point.thin.includes(place) ? "*" : "")),
    compare: (a, b) => a - b,
  })),
];

function addHeading(column, place) {
  const heading = element("th", "", column.style);
  heading.append(element("button", column.name + (simulated && place === 0 ? " (simulated)" : "")));
  heading.onclick = () => {
    const direction = heading.ariaSort === "descending" ? 1 : -1;
    for (const other of heading.parentNode.children) other.ariaSort = null;
    heading.ariaSort = direction > 0 ? "ascending" : "descending";
    view.sort = (first, second) => {
      const [a, b] = [column.of(first), column.of(second)];
      return (a === null) - (b === null) || direction * column.compare(a, b);
    };
    drawTable();
  };
  byId("points").tHead.rows[0].append(heading);
}

function tableRow(point) {
  const row = element("tr", "", point.labels.Status === "ok" && !point.problems ? "" : "troubled");
  row.append(...columns.map((column) => element("td", column.text(column.of(point), point), column.style)));
  row.onclick = () => showDetail(point);
  return row;
}

function drawTable() {
  const shown = points.filter((_, place) => view.shown[place]);
  if (view.sort) shown.sort(view.sort);
  byId("points").tBodies[0].replaceChildren(...shown.slice(0, view.rows).map(tableRow));
  byId("more").hidden = shown.length <= view.rows;
  byId("count").textContent = `${numbers.format(shown.length)} of ${numbers.format(points.length)} points`;
}

// One point's commands

function showDetail(point) {
  if (!point) return;
  const { Repeat, ...labels } = point.labels;
  for (const axis of axes) delete labels[axis]; // the server's name has their values
  const title = [...Object.values(labels), `repeat ${Repeat}`, simulated && "simulated"].filter(Boolean).join(" · ");
  const parts = { Problems: point.problems, Server: servers[point.server], Load: point.load, Log: point.log };
  const blocks = Object.entries(parts).flatMap(([name, text]) => (text ? [element("p", name, "note"), element("pre", text)] : []));
  byId("detail").lastElementChild.replaceChildren(element("h3", title), ...blocks);
  byId("detail").hidden = false;
}

if (points.length) {
  ["Workload", "GPU type", "Server", ...axes, "Arm", "Status"].forEach(addFilter);
  columns.forEach(addHeading);
  byId("search").oninput = applyFilters;
  byId("close").onclick = () => (byId("detail").hidden = true);
  byId("more").onclick = () => {
    view.rows += ROWS_A_PAGE;
    drawTable();
  };
  applyFilters();
}
