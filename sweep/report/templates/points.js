// The points, and what the other scripts share. Text reaches the page only through textContent.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const points = data.rows.map((row, place) => {
  const [problems, server, load, log] = row.panel.map((text) => data.texts[text]);
  const labels = {};
  data.labels.forEach((name, n) => (labels[name] = data.texts[row.labels[n]]));
  return { place, labels, arms: row.arms.map((text) => data.texts[text]), values: row.values, thin: row.thin, troubles: data.texts[row.troubles[0]], problems, server, load, log, shown: true };
});
const labelValues = Object.fromEntries(data.labels.map((name) => [name, [...new Set(points.map((point) => point.labels[name]))]]));
const varies = (name) => labelValues[name].length > 1;
const namingLabels = data.labels.filter((name) => ["Server", "Load"].includes(name) || (varies(name) && !/^(Axis |Repeat|Status|Within)/.test(name)));

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function nameOf(point) {
  return (point.name ??= namingLabels.map((name) => point.labels[name]).filter(Boolean).join(" · "));
}

// The view (filters, search, sort and open point) lives in the address, so that a link or Back restores it.
const view = () => new URLSearchParams(location.hash.slice(1));

function changeView(changes, { newEntry = true } = {}) {
  const next = view();
  for (const [name, value] of Object.entries(changes)) value === null ? next.delete(name) : next.set(name, value);
  history[newEntry ? "pushState" : "replaceState"](null, "", `#${next}`);
  showView();
}
