// The points, and what the other scripts share. Text reaches the page only through textContent.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const points = data.rows.map((row, place) => {
  const [problems, server, load, log] = row.panel.map((text) => data.texts[text]);
  const labels = {};
  data.labels.forEach((name, n) => (labels[name] = data.texts[row.labels[n]]));
  const [id, cell] = row.ids.map((text) => data.texts[text]);
  const link = labels.Run ? `${labels.Run}/${id}` : id;
  const arms = row.arms.map((text) => data.texts[text]);
  return { place, link, cell, labels, arms, values: row.values, troubles: data.texts[row.troubles[0]], problems, server, load, log, shown: true };
});
const labelValues = Object.fromEntries(data.labels.map((name) => [name, [...new Set(points.map((point) => point.labels[name]))]]));
const varies = (name) => labelValues[name].length > 1;
const isNaming = (name) => !/^(Axis |Repeat|Status|Within|Bound)/.test(name);
const namingLabels = data.labels.filter((name) => ["Server", "Load"].includes(name) || (varies(name) && isNaming(name)));

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function nameOf(point) {
  return (point.name ??= namingLabels.map((name) => point.labels[name]).filter(Boolean).join(" · "));
}

// A run's name gains folders at its start as further runs join it. The link then means the oldest that fits.
function linkedPoint(link) {
  return points.find((point) => point.link === link) ?? points.findLast((point) => point.link.endsWith(`/${link}`));
}

// The view (filters, search, sort and open point) lives in the address, so that a link or Back restores it.
const view = () => new URLSearchParams(location.hash.slice(1));

let whileGoingBack = null; // the changes that wait, because going back takes a moment

// Each change is one step for Back, but for further ones of the same `gesture`, such as the letters of a word.
function changeView(changes, gesture = null) {
  if (whileGoingBack) return whileGoingBack.push([changes, gesture]);
  const next = view();
  for (const [name, value] of Object.entries(changes)) value === null ? next.delete(name) : next.set(name, value);
  if (`${next}` === `${view()}`) return;
  const from = history.state?.from;
  const goesOn = gesture && gesture === history.state?.gesture && `${next}` !== from;
  if (goesOn) history.replaceState(history.state, "", `#${next}`);
  else history.pushState({ gesture, from: `${view()}` }, "", `#${next}`);
  showView();
}

// Closing a point undoes the step that opened it. A point that came from a link has no such step.
function closePoint() {
  const next = view();
  next.delete("point");
  if (history.state?.from === `${next}`) {
    whileGoingBack = [];
    history.back();
  } else {
    history.replaceState(null, "", `#${next}`);
    showView();
  }
}

function onArrival() {
  const waiting = whileGoingBack ?? [];
  whileGoingBack = null;
  showView();
  for (const change of waiting) changeView(...change);
}
