// One point's panel: its figures, what happened during it, and its commands.
"use strict";

const PLOT_HEIGHT = 170;
const PANEL_COLOURS = ["#2563eb", "#ea7317", "#12a06f", "#9333ea", "#0e9fbf", "#d6336c"];
const NOT_MEASURED = "–";
const panel = byId("detail");

function addCopyButton(block) {
  const [frame, button] = [element("div", "", "copyable"), element("button", "Copy")];
  button.onclick = async () => {
    // A page that is served over plain HTTP has no clipboard object.
    getSelection().selectAllChildren(block);
    await (navigator.clipboard ? navigator.clipboard.writeText(block.textContent) : document.execCommand("copy"));
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  block.replaceWith(frame);
  frame.append(button, block);
}

// The plots share one range of time, so that a cause stands above its effect.
function drawDuring(frame, { title, mode, lines }, end, span) {
  const style = (n) => ({ color: PANEL_COLOURS[n % PANEL_COLOURS.length] });
  const traces = lines.map((line, n) => ({ ...line, name: escaped(line.name), mode, marker: { size: 5, ...style(n) }, line: style(n) }));
  const axis = { gridcolor: "--grid", zerolinecolor: "--cloud", fixedrange: true };
  const band = { type: "rect", yref: "paper", y0: 0, y1: 1, layer: "below", fillcolor: "--accent", opacity: 0.12, line: { width: 0 } };
  const layout = {
    shapes: span ? [{ ...band, x0: span.start, x1: span.end }] : [],
    dragmode: false,
    xaxis: { ...axis, range: [-0.02 * end, 1.02 * end], ticksuffix: " s" },
    yaxis: { ...axis, rangemode: "tozero" },
    width: frame.clientWidth,
    height: PLOT_HEIGHT,
    margin: { l: 44, r: 8, t: 26, b: 24 },
    showlegend: lines.some((line) => line.name),
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    font: { family: "system-ui, sans-serif", size: 11, color: "--ink" },
    paper_bgcolor: "--panel",
    plot_bgcolor: "--panel",
  };
  frame.before(element("p", title + data.mark, "note"));
  Plotly.newPlot(frame, { ...themed({ data: traces, layout }), config: { displayModeBar: false } });
}

function figureList(point) {
  const list = element("dl", "", "figures");
  const figures = [...data.metrics.map((title, n) => [title, point.values[n]]), ["Bound by", point.labels["Bound by"]]];
  for (const [title, text] of figures) {
    if (text && text !== NOT_MEASURED) list.appendChild(element("div", "")).append(element("dt", title + data.mark), element("dd", text));
  }
  return list;
}

function showPanel(point) {
  if (!point) return panel.close();
  const { cause, omitted, window: span, plots = [] } = data.during[point.place] ?? {};
  const asides = [varies("Repeat") && `repeat ${point.labels.Repeat}`, point.labels.Status];
  const block = (name, text) => (text ? [element("p", name, "note"), element("pre", text)] : []);
  const plotFrames = plots.map(() => element("div", "", "during"));
  panel.querySelectorAll(".during").forEach((frame) => Plotly.purge(frame));
  byId("title").textContent = [nameOf(point), ...asides].filter(Boolean).join(" · ") + data.mark;
  panel.lastElementChild.replaceChildren(
    figureList(point),
    ...(cause ? [element("p", cause, "cause")] : []),
    ...block("Problems", point.problems),
    ...(omitted ? [element("p", "This point's timeline is left out, to keep the page small.", "note")] : []),
    ...(span ? [element("p", span.note, "note")] : []),
    ...plotFrames,
    ...block("Server", point.server),
    ...block("Load", point.load),
    ...block("Log", point.log),
  );
  panel.querySelectorAll("pre").forEach(addCopyButton);
  if (!panel.open) panel.showModal();
  const end = Math.max(0.1, span?.end ?? 0, ...plots.flatMap(({ lines }) => lines.map((line) => line.x.at(-1))));
  plots.forEach((one, n) => drawDuring(plotFrames[n], one, end, span));
}

document.querySelectorAll("pre").forEach(addCopyButton);
byId("close").onclick = () => panel.close();
panel.onclick = (event) => event.target === panel && panel.close();
panel.onclose = () => !panel.open && linkedPoint(view().get("point")) && closePoint();
