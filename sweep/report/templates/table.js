// The sortable table of points.
"use strict";

const ROWS_A_PAGE = 50;
let rowsWanted = ROWS_A_PAGE;

// Compares the numbers in two texts by value, so that 0.25 comes before 0.5, and c=2 before c=16.
function naturally(a, b) {
  const [left, right] = [a, b].map((text) => text.split(/(\d+(?:\.\d+)?)/));
  for (let n = 0; n < Math.min(left.length, right.length); n++) {
    const order = n % 2 ? left[n] - right[n] : left[n].localeCompare(right[n]);
    if (order) return order;
  }
  return left.length - right.length;
}

function labelColumn(name) {
  const ranks = new Map(labelValues[name].toSorted(naturally).map((value, rank) => [value, rank]));
  return { name, style: "", key: (point) => ranks.get(point.labels[name]), text: (point) => point.labels[name] };
}

// The figures arrive as text, so that they read the same in every table.
function metricColumn(name, n) {
  const key = ({ values }) => (/\d/.test(values[n]) ? parseFloat(values[n].replaceAll(",", "")) : null);
  return { name, style: "numeric", key, text: (point) => point.values[n] };
}

const columns = [
  ...data.labels.filter((name) => ["Server", "Load", "Status", "Within the limits"].includes(name) || varies(name)).map(labelColumn),
  ...data.metrics.map(metricColumn),
];

function addHeading(column, n) {
  column.heading = element("th", "", column.style);
  column.heading.append(element("button", column.name + (n === 0 ? data.mark : "")));
  column.heading.onclick = () => {
    const order = column.heading.ariaSort === "descending" ? "ascending" : "descending";
    changeView({ sort: column.name, order });
  };
  byId("points").tHead.rows[0].append(column.heading);
}

function tableRow(point) {
  const row = element("tr", "", point.labels.Status !== "ok" ? "failed" : point.problems ? "warned" : "");
  row.append(...columns.map((column) => element("td", column.text(point), column.style)));
  const opener = element("button", row.cells[0].textContent);
  opener.ariaLabel = `Open ${nameOf(point)}`;
  row.cells[0].replaceChildren(opener);
  row.onclick = () => changeView({ point: point.link });
  return row;
}

function drawTable() {
  const shown = points.filter((point) => point.shown);
  const sorted = columns.find((column) => column.name === view().get("sort"));
  const ascending = view().get("order") === "ascending";
  for (const column of columns) column.heading.ariaSort = column !== sorted ? null : ascending ? "ascending" : "descending";
  if (sorted) {
    shown.sort((first, second) => {
      const [a, b] = [sorted.key(first), sorted.key(second)];
      return (a === null) - (b === null) || (ascending ? a - b : b - a);
    });
  }
  byId("points").tBodies[0].replaceChildren(...shown.slice(0, rowsWanted).map(tableRow));
  byId("more").hidden = shown.length <= rowsWanted;
  byId("count").textContent = `${shown.length.toLocaleString("en")} of ${points.length.toLocaleString("en")} points`;
  requestAnimationFrame(() => arrange(byId("points")));
}

if (points.length) {
  columns.forEach(addHeading);
  byId("more").onclick = () => {
    rowsWanted *= 4;
    drawTable();
  };
}
