// What the words in the search box mean: parts of a name, flags with their values, or any other text.
"use strict";

const searchedLabels = data.labels.flatMap((name, n) => (name === "Repeat" ? [] : [n]));
const literal = (text) => text.replace(/[^\w]/g, "\\$&");
const partsOf = (name) => name.split(/\s*·\s*/).filter(Boolean);
const sidesOf = (part) => [part, ...part.split(/ [/=] /)]; // `a / b` names two servers, and `a = b` two arms

const nameParts = new Set();
for (const name of data.labels.filter(isNaming)) labelValues[name].flatMap(partsOf).flatMap(sidesOf).forEach((part) => nameParts.add(part));

const takesValue = new Map(); // each flag of a server, without its dashes
for (const command of new Set(points.map((point) => point.server))) {
  for (const [, flag, value] of command.matchAll(/(?<!\S)--([\w.-]+)(=| (?!--|&))?/g)) takesValue.set(flag, takesValue.get(flag) || Boolean(value));
}

// A number must match whole, so that c=1 does not find c=16, nor 2 find 0.25.
const numberEnd = (text) => (/\d$/.test(text) ? "(?!\\.?\\d)" : "");

function textPattern(text) {
  const before = /^\d/.test(text) ? "(?<![\\d.])" : /^\w+=/.test(text) ? "(?<![a-z\\d])" : "";
  return new RegExp(before + literal(text) + numberEnd(text), "i");
}

// The flag itself or, while it is being typed, those that begin with it.
function flagsMeant(word) {
  const name = word.replace(/^--/, "");
  if (takesValue.has(name)) return [name];
  return word.startsWith("--") ? [...takesValue.keys()].filter((flag) => flag.startsWith(name)) : [];
}

const flagPattern = (flags) => `(?<![\\w.-])(?:--)?(?:${flags.map(literal).join("|")})`;

// Finds `--flag value` in a command and `flag=value` in a name. `fp8` finds `fp8_e4m3` only if no server has `fp8`.
function settingPattern(flags, value) {
  const start = `${flagPattern(flags)}[ =]'?${literal(value.replace(/^'|'$/g, ""))}`;
  const whole = new RegExp(`${start}(?![\\w.-])`, "i");
  return /^[\d.]+$/.test(value) || data.texts.some((text) => whole.test(text)) ? whole : new RegExp(start, "i");
}

function patternsOf(search) {
  const words = (search.match(/'[^']*'|[\d.]+ req\/s|\S+/g) ?? []).filter((word) => !["\\", "⚠"].includes(word));
  const patterns = [];
  while (words.length) {
    const word = words.shift();
    const [, name, attached] = word.match(/^([^=]*)=?(.*)$/);
    const flags = flagsMeant(name);
    const isFollowedByValue = words.length && !words[0].startsWith("--") && !nameParts.has(words[0]);
    if (flags.length && attached) patterns.push(settingPattern(flags, attached));
    else if (isFollowedByValue && flags.some((flag) => takesValue.get(flag))) patterns.push(settingPattern(flags, words.shift()));
    else if (flags.length && word.startsWith("--")) patterns.push(new RegExp(`${flagPattern(flags)}(?![\\w.-])`));
    else patterns.push(textPattern(word));
  }
  return patterns;
}

function partPattern(part) {
  return new RegExp(`(?:^| [·/=] )(?:${sidesOf(part).map(literal).join("|")})(?:$| [·/=] )`);
}

// A pasted name has dots between its parts. `TP4 · c=8` then finds neither `TP4+EP4` nor `TP4 · speculative`.
function pointsFound(search) {
  const parts = partsOf(search.replace(/^\s*⚠|\(too few requests\)|· repeat \d+/g, "").trim());
  const named = search.includes("·") ? parts.filter((part) => sidesOf(part).some((side) => nameParts.has(side))) : [];
  const patterns = [...named.map(partPattern), ...parts.filter((part) => !named.includes(part)).flatMap(patternsOf)];
  // Many points share a text, so each text is searched once.
  const hits = patterns.map((pattern) => data.texts.map((text) => pattern.test(text)));
  const found = points.filter(({ place }) => {
    const { labels, panel: [, server] } = data.rows[place];
    return hits.every((hit) => hit[server] || searchedLabels.some((n) => hit[labels[n]]));
  });
  const given = new Set(named.flatMap(sidesOf));
  const inFull = given.size ? found.filter((point) => partsOf(point.labels.Server).every((part) => given.has(part))) : [];
  const cells = new Set(inFull.map((point) => point.cell)); // a name stands for every arm and run of its cell
  return new Set(cells.size ? found.filter((point) => cells.has(point.cell)) : found);
}
