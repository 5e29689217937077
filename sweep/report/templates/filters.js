// The filters, which narrow the charts and every table.
"use strict";

const selects = data.labels.filter((name) => name !== "Repeat").flatMap(addFilter);
const dependents = [...document.querySelectorAll("[data-points]")]
  .filter((part) => part.dataset.points)
  .map((part) => ({ part, behind: part.dataset.points.split(" ").map((place) => points[place]) }));
const applied = { filters: null, sort: null, point: "" };
let searches = Date.now(); // tells one search from the next, even after a reload

function addFilter(name) {
  const values = name === "Arm" ? [...new Set(points.flatMap((point) => point.arms))] : labelValues[name];
  if (values.length < 2) return [];
  if (name === "Load") values.sort(naturally);
  const select = Object.assign(element("select", ""), { name, ariaLabel: name, autocomplete: "off" });
  select.append(new Option(`${name}: all`), ...values.map((value) => new Option(value, value)));
  select.onchange = () => changeView({ [name]: select.selectedIndex ? select.value : null });
  byId("search").before(select);
  return [{ name, select, values }];
}

function applyFilters(chosen, search) {
  const found = pointsFound(search);
  for (const point of points) {
    point.shown = found.has(point) && chosen.every(([name, value]) => (name === "Arm" ? point.arms.includes(value) : point.labels[name] === value));
  }
  for (const { part, behind } of dependents) part.hidden = !behind.some((point) => point.shown);
  for (const table of document.querySelectorAll("details:has(table)")) table.hidden = !table.querySelector("tbody tr:not([hidden])");
  for (const section of document.querySelectorAll("section.tables")) section.hidden = !section.querySelector("details:not([hidden])");
  rowsWanted = ROWS_A_PAGE;
  drawCharts();
}

function showView() {
  const wanted = view();
  for (const { name, select, values } of selects) select.selectedIndex = values.indexOf(wanted.get(name)) + 1;
  const chosen = selects.filter(({ select }) => select.selectedIndex).map(({ name, select }) => [name, select.value]);
  const search = wanted.get("search") ?? "";
  if (byId("search").value !== search) byId("search").value = search;
  const next = { filters: JSON.stringify([chosen, search]), sort: wanted.get("sort") + wanted.get("order"), point: wanted.get("point") ?? "" };
  if (next.filters !== applied.filters) applyFilters(chosen, search);
  if (next.filters !== applied.filters || next.sort !== applied.sort) drawTable();
  if (next.point !== applied.point) {
    const point = next.point && linkedPoint(next.point);
    byId("gone").hidden = !next.point || Boolean(point);
    showPanel(point);
  }
  Object.assign(applied, next);
}

if (points.length) {
  byId("search").oninput = ({ target }) => changeView({ search: target.value || null }, `search ${searches}`);
  byId("search").onchange = () => (searches += 1);
  addEventListener("popstate", onArrival);
  addEventListener("pageshow", onArrival);
  showView();
} else {
  drawCharts();
}
