// Draws the charts for the points that are shown, in the theme's colours and at the window's width.
"use strict";

const MAX_LINES = 24; // more cannot be told apart, so they become a grey cloud
const MAX_CLOUD_MARKERS = 300;
const NARROW = 560;
const ROWLESS_HEIGHT = 170; // of a chart's title, axis and legend
const PLOTLY_CONFIG = { displaylogo: false, modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]] };

const frames = [...document.querySelectorAll(".chart")];
const undrawn = new Map(); // frame -> its chart
const darkTheme = matchMedia("(prefers-color-scheme: dark)");
const touchScreen = matchMedia("(pointer: coarse)");
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
const wrapped = (text, width) => text.replace(new RegExp(`(.{1,${width}}|\\S+)(?: +|$)`, "g"), "$1<br>").replace(/<br>$/, "");

function themed(part) {
  const theme = getComputedStyle(document.documentElement);
  const colour = (key, value) => (key.endsWith("color") && value.startsWith?.("--") ? theme.getPropertyValue(value) : value);
  return JSON.parse(JSON.stringify(part), colour);
}

const isFiltered = (trace) => trace.about ?? trace.customdata;
const isShown = (places) => !places.length || places.some((place) => points[place].shown);
const marksShown = (trace) => trace.about?.map(isShown) ?? trace.customdata.map((place) => points[place].shown);

function shownPart(trace) {
  const shown = marksShown(trace);
  const keep = (values) => values.filter((_, n) => shown[n]);
  const part = { ...trace };
  if (trace.filteredName && !points.every((point) => point.shown)) part.name = trace.filteredName;
  for (const key of ["x", "y", "base", "width", "hovertext", "customdata"]) if (Array.isArray(trace[key])) part[key] = keep(trace[key]);
  if (trace.error_x) {
    part.error_x = { ...trace.error_x, array: keep(trace.error_x.array), arrayminus: keep(trace.error_x.arrayminus) };
  }
  return part;
}

// A chart with a row for each point, or a lane for each node, closes the gaps that the filters leave.
function withoutEmptyRows(traces, layout) {
  const { categoryarray, tickvals, ticktext, showticklabels } = layout.yaxis;
  const used = new Set(traces.flatMap((trace) => trace.y.map((y) => (ticktext ? Math.round(y) : y))));
  const rows = categoryarray ?? (ticktext && tickvals);
  if (!rows || rows.every((row) => used.has(row))) return [traces, layout];
  const kept = rows.filter((row) => used.has(row));
  const height = showticklabels === false ? layout.height : ROWLESS_HEIGHT + ((layout.height - ROWLESS_HEIGHT) * kept.length) / rows.length;
  if (categoryarray) return [traces, { ...layout, height, yaxis: { ...layout.yaxis, categoryarray: kept } }];
  const moved = (y) => y - Math.round(y) + kept.indexOf(Math.round(y));
  const yaxis = { ...layout.yaxis, tickvals: kept.map(moved), ticktext: kept.map((lane) => ticktext[lane]) };
  return [traces.map((trace) => ({ ...trace, y: trace.y.map(moved) })), { ...layout, height, yaxis }];
}

// One path is far quicker to draw than many traces. A null breaks it between two lines.
function cloud(name, lines) {
  const joined = (key) => lines.flatMap((line) => [...line[key], null]);
  const marks = lines.reduce((sum, line) => sum + line.x.length, 0);
  return {
    name,
    x: joined("x"),
    y: joined("y"),
    customdata: joined("customdata"),
    hovertemplate: lines[0].hovertemplate,
    mode: marks <= MAX_CLOUD_MARKERS || lines.some((line) => line.x.length === 1) ? "lines+markers" : "lines",
    line: { width: 0.7, color: "--cloud" },
    marker: { size: 4, color: "--cloud" },
  };
}

// A line's `meta` says that it matters less, and names the cloud that it joins first.
function withoutCrowding(traces) {
  const lines = traces.filter((trace) => trace.customdata && trace.line && !("visible" in trace));
  if (lines.length <= MAX_LINES) return traces;
  const lesser = lines.filter((line) => line.meta);
  const merged = new Set(lines.length - lesser.length > MAX_LINES ? lines : lesser);
  const name = merged.size === lesser.length ? lesser[0].meta : `${lines.length} series`;
  return [cloud(name, [...merged]), ...traces.filter((trace) => !merged.has(trace))];
}

function hoverText(place) {
  return place === null ? "" : [nameOf(points[place]), points[place].troubles].filter(Boolean).map(escaped).join("<br>");
}

const lineCount = (text) => text.split("<br>").length;

// Names of runs or commits are long. The bold ones are where something changed.
function keepFewTicks(axis) {
  const bold = [...axis.ticktext.keys()].filter((n) => axis.ticktext[n].startsWith("<b>"));
  const kept = bold.length ? bold : [0, axis.ticktext.length - 1];
  Object.assign(axis, { tickvals: kept.map((n) => axis.tickvals[n]), ticktext: kept.map((n) => axis.ticktext[n]), ticklabeloverflow: "allow" });
}

// On a phone, the legend goes below the plot and long labels go inside it, so that the plot keeps its width.
function narrow({ data: traces, layout }) {
  const { xaxis, yaxis, title } = layout;
  if (xaxis.ticktext) keepFewTicks(xaxis);
  const rows = yaxis.ticktext ?? (yaxis.showticklabels ? [...new Set(traces.flatMap((trace) => trace.y))] : []);
  const listed = traces.length > 1 || layout.showlegend ? traces.filter((trace) => trace.showlegend !== false) : [];
  const legendHeight = listed.reduce((sum, trace) => sum + 6 + 15 * lineCount(trace.name), layout.shapes ? 36 : 14);
  const plotHeight = Math.max(230, 50 * rows.length);
  title.text = wrapped(title.text, 36);
  Object.assign(title, { y: 1, yanchor: "top", pad: { l: 10, t: 24 } });
  const top = 24 + 20 * lineCount(title.text) + (title.subtitle ? 12 + 16 * lineCount(title.subtitle.text) : 0);
  layout.margin = { l: rows.length ? 12 : 58, r: 12, t: top, b: 64 + legendHeight, autoexpand: false };
  layout.height = layout.margin.t + plotHeight + layout.margin.b;
  Object.assign(layout.legend, { x: rows.length ? 0 : -0.18, y: -60 / plotHeight, yanchor: "top", maxheight: legendHeight + 10 });
  if (!rows.length) return;
  yaxis.showticklabels = false;
  const above = { xref: "paper", x: 0, xanchor: "left", yanchor: "bottom", yshift: 3, align: "left", showarrow: false, font: { size: 10 }, bgcolor: layout.paper_bgcolor };
  const labels = rows.map((text, n) => ({ ...above, text: wrapped(text, 52), y: yaxis.tickvals?.[n] ?? text }));
  layout.annotations = [...(layout.annotations ?? []), ...labels];
}

async function plot(frame, traces, layout) {
  const figure = themed({ data: traces, layout });
  for (const trace of figure.data) if (trace.hovertemplate && trace.customdata) trace.text = trace.customdata.map(hoverText);
  const isNarrow = frame.clientWidth < NARROW;
  for (const trace of figure.data) trace.name = wrapped(trace.name, isNarrow ? 40 : Math.round(frame.clientWidth / 26));
  const { subtitle } = figure.layout.title;
  if (subtitle) {
    subtitle.text = wrapped(subtitle.text, Math.round(frame.clientWidth / 7));
    figure.layout.margin.t += 6 + 16 * lineCount(subtitle.text);
    Object.assign(figure.layout.title, { y: 1, yanchor: "top", pad: { l: 16, t: 18 } });
  }
  if (isNarrow) narrow(figure);
  figure.layout.width = frame.clientWidth;
  if (isNarrow || touchScreen.matches) figure.layout.dragmode = false; // a swipe must scroll the page
  frame.style.minHeight = `${figure.layout.height}px`;
  const isNew = !frame.data;
  await Plotly.react(frame, { ...figure, config: PLOTLY_CONFIG });
  if (isNew) frame.on("plotly_click", ({ points: [mark] }) => mark.customdata >= 0 && changeView({ point: points[mark.customdata].link }));
}

function draw(frame) {
  const chart = undrawn.get(frame);
  if (!undrawn.delete(frame)) return;
  const shown = chart.traces.map((trace) => (isFiltered(trace) ? shownPart(trace) : trace)).filter((trace) => trace.x.length);
  const [traces, layout] = withoutEmptyRows(shown, chart.layout);
  plot(frame, withoutCrowding(traces), layout).then(() => (frame.ariaBusy = null));
}

// A chart waits until it is nearly in sight. Each is a task of its own, so that the page answers meanwhile.
const nearViewport = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => setTimeout(draw, 0, entry.target)),
  { rootMargin: "200px" },
);

function drawCharts() {
  undrawn.clear();
  nearViewport.disconnect();
  data.charts.forEach((chart, n) => {
    const filtered = chart.traces.filter(isFiltered);
    frames[n].hidden = filtered.length > 0 && !filtered.some((trace) => marksShown(trace).includes(true));
    if (frames[n].hidden) return;
    frames[n].ariaBusy = "true";
    undrawn.set(frames[n], chart);
    nearViewport.observe(frames[n]);
  });
}

let drawnWidth = innerWidth;
addEventListener("resize", () => innerWidth !== drawnWidth && ((drawnWidth = innerWidth), drawCharts()));
addEventListener("beforeprint", () => [...undrawn.keys()].forEach(draw));
darkTheme.onchange = drawCharts;
