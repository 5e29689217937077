"""Writes an experiment file from entries of an InferenceX master config."""

import io
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from sweep.errors import UsageError, suggest
from sweep.plan.compose import Library
from sweep.plan.config import every_option
from sweep.plan.inferencex_entries import Entry, Space, read_entry
from sweep.plan.source import read_yaml
from sweep.words import counted

_AXES = ("model", "hardware", "engine")
_ACCURACY = {"when": {"isl": 8192, "osl": 1024}, "min_concurrency": 16, "at": "highest_and_median"}


def import_entries(master: Path, keys: Sequence[str], out: Path, force: bool = False) -> list[str]:
    """Returns what to tell the user."""
    library, content = Library(), read_yaml(master)
    if out.suffix != ".yaml":
        raise UsageError(f"--out {out} should end in .yaml, or it could not be chosen with +exp.")
    if out.stem in library.options("exp"):
        raise UsageError(f"--out {out} would be hidden by the bundled {out.stem}. Choose another name.")
    if out.exists() and not force:
        raise UsageError(f"{out} exists. Add --force to replace it.")
    entries, refusals = [], []
    for key in dict.fromkeys(keys):
        if key not in content:
            raise UsageError(f"{master} has no entry '{key}'. {suggest(key, content)}")
        try:
            entries.append(read_entry(key, content[key], library.options("hardware")))
        except ValueError as reason:
            refusals.append(f"{key} cannot be imported: {reason}.")
    if not entries:
        raise UsageError("\n".join(refusals))
    experiment = _Experiment(library, entries)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(experiment.as_yaml(), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror}.") from None
    if out.absolute().parent.name == "exp":
        usage = f"python -m sweep plan --config-dir {out.absolute().parent.parent} +exp={out.stem}"
    else:
        usage = f"Move it to DIR/exp/, then: python -m sweep plan --config-dir DIR +exp={out.stem}"
    warnings = [f"warning: {line}" for line in (*refusals, *experiment.notes)]
    return [*warnings, f"Wrote {counted(len(experiment.rows), 'row')} to {out}.", usage]


class _Experiment:
    def __init__(self, library: Library, entries: list[Entry]) -> None:
        self._library, self._entries = library, entries
        self._known = {model.checkpoint: model for model in every_option(library, "model").model.values()}
        self._own_models: dict[str, dict[str, str]] = {}
        self.notes: list[str] = []
        self.rows: dict[str, dict[str, Any]] = {}
        self._places: dict[str, dict[str, str]] = {}  # by row: its model, card and engine
        self._rows_of_recipe: dict[str, list[str]] = defaultdict(list)  # by bundled experiment
        self._rows_of_image: dict[str, list[str]] = defaultdict(list)
        for entry in entries:
            self._add(entry)

    def _add(self, entry: Entry) -> None:
        known = self._known.get(entry.checkpoint)
        model = known.name if known else self._own_model(entry)
        for isl, osl, space in entry.spaces:
            name = self._row_name(entry, isl, osl, space)
            self._places[name] = {"model": model, "hardware": entry.card, "engine": entry.engine}
            layout = {"tp": space.tp} | ({"ep": space.ep} if space.ep > 1 else {})
            layout |= {"dp_attention": True} if space.dp_attn else {}
            self.rows[name] = {**layout, "isl": isl, "osl": osl, "concurrency": space.concurrency}
            if entry.image:
                self._rows_of_image[entry.image].append(name)
            if recipe := known and known.inferencex_recipes.get(space.spec_decoding):
                self._rows_of_recipe[recipe].append(name)
                continue
            speculation = "" if space.spec_decoding == "none" else ", and with no speculative decoding"
            lack = f"there is no recipe for {entry.checkpoint}"
            self._note(f"{entry.key}: {lack}, so it runs with layout flags only{speculation}.")
        for scenario in entry.other_scenarios:
            self._note(f"{entry.key}: its {scenario} scenario is left out.")

    def _own_model(self, entry: Entry) -> str:
        model = {"checkpoint": entry.checkpoint, "precision": entry.precision}
        name = re.sub(r"\W", "_", entry.short_name)
        while self._own_models.get(name, model) != model or name in self._library.options("model"):
            name += "_"
        self._own_models[name] = model
        return name

    def _row_name(self, entry: Entry, isl: int, osl: int, space: Space) -> str:
        lengths = "".join(f"{n // 1024}k" if n % 1024 == 0 else f"{n}_" for n in (isl, osl)).rstrip("_")
        words = [
            entry.card,
            lengths,
            f"tp{space.tp}",
            f"ep{space.ep}" * (space.ep > 1),
            "dpa" * space.dp_attn,
        ]
        base = "_".join(filter(None, [*words, "mtp" * (space.spec_decoding != "none")]))
        return next(
            name for n in range(1, len(self.rows) + 2) if (name := base + f"_{n}" * (n > 1)) not in self.rows
        )

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _options(self, axis: str, rows: Sequence[str] = ()) -> list[str]:
        return list(dict.fromkeys(self._places[row][axis] for row in rows or self.rows))

    def _scope(self, rows: Sequence[str]) -> dict[str, Any]:
        """The plainest conditions that hold for these rows and for no others."""
        when = {
            axis: own for axis in _AXES if len(own := self._options(axis, rows)) < len(self._options(axis))
        }
        reached = [row for row, place in self._places.items() if all(place[a] in when[a] for a in when)]
        return when if set(reached) == set(rows) else {"row": list(rows)}

    def _recipe(self) -> dict[str, Any]:
        recipe = {}
        for experiment, rows in self._rows_of_recipe.items():
            bundled = self._library.compose([f"+exp={experiment}"])
            for name, block in bundled["recipe"].items():
                when = block.get("when", {})
                reached = [r for r in rows if all(self._places[r][a] == when[a] for a in _AXES if a in when)]
                if reached:
                    recipe[f"{experiment}_{name}"] = block | {"when": self._scope(reached) | when}
            for row in rows if bundled["load"] else ():
                self.rows[row]["load"] = dict(bundled["load"])
        for number, (image, rows) in enumerate(self._rows_of_image.items(), 1):
            recipe[f"image_{number}"] = {"when": self._scope(rows), "image": image}
        return recipe

    def as_yaml(self) -> str:
        recipe = self._recipe()
        bundled = [name for name in self._options("model") if name not in self._own_models]
        sections: list[dict[str, Any]] = [
            {"defaults": [{"override /model": bundled}, {"override /eval": "gsm8k_inferencex"}]},
            {"notes": self.notes} if self.notes else {},
            {"model": self._own_models} if self._own_models else {},
            {axis: self._options(axis) for axis in ("hardware", "engine")}
            | {"workload": "inferencex", "runtime": "container"},
            {"eval": {"gsm8k_inferencex": _ACCURACY}},
            {"recipe": recipe},
        ]
        text = [f"# Imported from InferenceX: {' '.join(', '.join(e.key for e in self._entries).split())}\n"]
        text += [_dump(section) for section in sections if section]
        text.append("grid:  # 1..64 doubles: 1, 2, 4, ... 64")
        for name, row in self.rows.items():
            when = {axis: own for axis, own in self._places[name].items() if len(self._options(axis)) > 1}
            text.append(
                f"  {name}: {_dump(({'when': when} if when else {}) | row, on_one_line=True).strip()}"
            )
        return "\n".join(text).replace("${", "\\${") + "\n"


def _dump(content: dict[str, Any], on_one_line: bool = False) -> str:
    """Conditions and lists of names go on one line, and flags one to a line, as in the bundled files."""
    root = yaml.SafeDumper(io.StringIO(), sort_keys=False).represent_data(content)
    pending = [("when" if on_one_line else "", root)]
    while pending:
        key, node = pending.pop()
        if isinstance(node, yaml.CollectionNode):
            is_list = isinstance(node, yaml.SequenceNode)
            node.flow_style = key == "when" or (is_list and key not in ("defaults", "notes"))
            pending += [] if is_list else [(name.value, value) for name, value in node.value]
    return str(yaml.serialize(root, allow_unicode=True, width=1000))
