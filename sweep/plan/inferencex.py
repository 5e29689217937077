"""Writes an experiment file from entries of an InferenceX master config."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from sweep.errors import UsageError, suggest
from sweep.plan.compose import Library
from sweep.plan.config import every_option
from sweep.plan.inferencex_entries import SCENARIO, MasterEntry, Space, read_entry
from sweep.plan.schema import Model
from sweep.plan.source import read_yaml
from sweep.words import counted

_AXES = ("model", "hardware", "engine")
_ACCURACY = {"when": {"isl": 8192, "osl": 1024}, "min_concurrency": 16, "at": "highest_and_median"}


def import_entries(master: Path, keys: Sequence[str], out: Path, force: bool = False) -> list[str]:
    """Writes the experiment to `out`, and returns the lines to show to the user."""
    library, content = Library(), read_yaml(master)
    if out.suffix != ".yaml":
        raise UsageError(f"--out {out} must end in .yaml, so that +exp can find it.")
    if out.stem in library.options("exp"):
        raise UsageError(f"--out {out} has the name of a bundled experiment. Choose another name.")
    if out.exists() and not force:
        raise UsageError(f"{out} exists. Add --force to replace it.")
    entries, refusals = {}, []
    for key in dict.fromkeys(keys):
        if key not in content:
            raise UsageError(f"{master} has no entry '{key}'. {suggest(key, content)}")
        try:
            entries[key] = read_entry(content[key], library.options("hardware"))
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
    """The experiment file that is being built, with one grid row for each line of a search space."""

    def __init__(self, library: Library, entries: dict[str, MasterEntry]) -> None:
        self._library, self._entries = library, entries
        self._known = {model.checkpoint: model for model in every_option(library, "model").model.values()}
        self._own_models: dict[str, dict[str, str]] = {}
        self.notes: list[str] = []
        self.rows: dict[str, dict[str, Any]] = {}
        self._places: dict[str, dict[str, str]] = {}  # by row: its model, GPU type and engine
        self._rows_of_recipe: dict[str, list[str]] = defaultdict(list)  # by bundled experiment
        self._rows_of_image: dict[str, list[str]] = defaultdict(list)
        for key, entry in entries.items():
            self.notes += [f"{key}: {note}" for note in dict.fromkeys(self._add(entry))]

    def _add(self, entry: MasterEntry) -> Iterator[str]:
        """Adds the entry's rows, and yields a note on whatever they lack."""
        known = self._known.get(entry.model)
        model = known.name if known else self._own_model(entry)
        for isl, osl, space in entry.spaces():
            name = self._row_name(entry.gpu_type, isl, osl, space)
            self._places[name] = {"model": model, "hardware": entry.gpu_type, "engine": entry.framework}
            layout = {"tp": space.tp} | ({"ep": space.ep} if space.ep > 1 else {})
            layout |= {"dp_attention": True} if space.dp_attn else {}
            concurrency = space.conc_list or f"{space.conc_start}..{space.conc_end}"
            self.rows[name] = {**layout, "isl": isl, "osl": osl, "concurrency": concurrency}
            if entry.image:  # enroot writes a # after the registry
                self._rows_of_image[entry.image.replace("#", "/")].append(name)
            if known and (recipe := known.inferencex_recipes.get(space.spec_decoding)):
                self._rows_of_recipe[recipe].append(name)
                yield from _other_image(entry, known, recipe)
                continue
            speculation = "" if space.spec_decoding == "none" else ", and with no speculative decoding"
            yield f"there is no recipe for {entry.model}, so it runs with layout flags only{speculation}."
        yield from (f"its {other} scenario is left out." for other in entry.scenarios if other != SCENARIO)

    def _own_model(self, entry: MasterEntry) -> str:
        """Defines a model that has no bundled file, and returns its name."""
        model = {"checkpoint": entry.model, "precision": entry.precision}
        name = re.sub(r"\W", "_", f"{entry.model_prefix or entry.model.rpartition('/')[2]}_{entry.precision}")
        while self._own_models.get(name, model) != model or name in self._library.options("model"):
            name += "_"
        self._own_models[name] = model
        return name

    def _row_name(self, gpu_type: str, isl: int, osl: int, space: Space) -> str:
        """Such as `b200_8k1k_tp8_ep8_mtp`, with a number after it if that is taken."""
        lengths = "".join(f"{n // 1024}k" if n % 1024 == 0 else f"{n}_" for n in (isl, osl)).rstrip("_")
        layout = f"tp{space.tp}" + f"_ep{space.ep}" * (space.ep > 1) + "_dpa" * space.dp_attn
        base = f"{gpu_type}_{lengths}_{layout}" + "_mtp" * (space.spec_decoding != "none")
        names = (f"{base}_{number}" if number > 1 else base for number in range(1, len(self.rows) + 2))
        return next(name for name in names if name not in self.rows)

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
        text = [f"# Imported from InferenceX: {' '.join(', '.join(self._entries).split())}\n"]
        text += [_dump(section) for section in sections if section]
        text.append("grid:  # a range doubles, so 1..64 is 1, 2, 4, 8, 16, 32 and 64")
        for name, row in self.rows.items():
            when = {axis: own for axis, own in self._places[name].items() if len(self._options(axis)) > 1}
            line = _dump(({"when": when} if when else {}) | row, on_one_line=True)
            text.append(f"  {name}: {line.strip()}")
        return "\n".join(text).replace("${", "\\${") + "\n"


def _other_image(entry: MasterEntry, model: Model, recipe: str) -> Iterator[str]:
    """An entry holds no flags, so a newer image may have come with flags that we do not know."""
    ours = [
        block.image for block in model.recipe.values() if block.image and entry.framework in block.when.engine
    ]
    if entry.image and entry.image.replace("#", "/") not in ours:
        yield (
            f"its image is {entry.image}, but its flags come from our recipe {recipe}, which was written for "
            f"{' or '.join(ours) or 'another image'}. Compare them with InferenceX's launch script."
        )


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
