"""Writes an experiment file from entries of an InferenceX master config, or from an srt-slurm recipe."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from sweep.config.compose import Library
from sweep.config.library import read_yaml, spelt
from sweep.config.schema import Model
from sweep.core.errors import UsageError, suggest
from sweep.core.words import counted
from sweep.engines import get_engine
from sweep.engines.routers import NATIVE
from sweep.inferencex.entries import SCENARIOS, MasterEntry, read_entry
from sweep.inferencex.grid_rows import ImportedRow, rows_of
from sweep.inferencex.lone_recipes import entry_for
from sweep.inferencex.srt_slurm import SrtRecipe, is_recipe, read_recipes
from sweep.runtimes.registry import expiry_warning

_AXES = ("model", "hardware", "engine", "workload")
_EVAL_LENGTHS = {"isl": 8192, "osl": 1024}
_ACCURACY = {"when": _EVAL_LENGTHS, "min_concurrency": 16, "at": "highest_and_median"}
_HOW_TO_COMPLETE = (
    "Give --recipes if it names a recipe, or add --allow-incomplete and write the flags yourself"
)
_EVERY_WORKER = "workers"


class _Setting(NamedTuple):
    role: str
    section: str | None  # `args` or `env`, or None for a key of the block itself
    name: str
    as_json: str


class _Variant(NamedTuple):
    name: str
    recipe: SrtRecipe


def import_entries(
    master: Path,
    keys: Sequence[str],
    out: Path,
    force: bool = False,
    recipes: Sequence[Path] = (),
    allow_incomplete: bool = False,
) -> list[str]:
    """Writes the experiment to `out`, and returns the lines to show to the user.

    srt-slurm's recipes are looked for in the checkout that holds `master`, and then in `recipes`. An entry
    whose speculation or offload cannot be written is refused, unless `allow_incomplete` is set. If `master`
    is itself a recipe, the keys name its variants.
    """
    library, content = Library(), read_yaml(master)
    if out.suffix.lower() != ".yaml":
        raise UsageError(f"--out {out} must end in .yaml, so that +exp can find it.")
    if out.stem in library.options("exp"):
        raise UsageError(f"--out {out} has the name of a bundled experiment. Choose another name.")
    if out.exists() and not force:
        raise UsageError(f"{out} exists. Add --force to replace it.")
    for folder in recipes:
        if not folder.is_dir():
            raise UsageError(f"--recipes {folder} is not a folder.")
    folders = [*master.resolve().parents[:3], *recipes]  # a master may be in configs/deprecated
    entries: dict[str, MasterEntry] = {}
    rows: dict[str, list[ImportedRow]] = {}
    refusals, bundled = [], _Bundled(library)
    chosen = _variants(master, keys) if is_recipe(content) else _entries(master, content, keys)
    for key, written in chosen.items():
        try:
            notes: list[str] = []
            if isinstance(written, _Variant):
                written, notes = entry_for(master, *written)
                if any(bool(other.image) != bool(written["image"]) for other in entries.values()):
                    raise ValueError(
                        "an experiment has one runtime, and only some of the variants have an image"
                    )
            entry = read_entry(written, library.options("hardware"))
            own = [row for line in entry.lines() for row in rows_of(entry, line, folders)]
            own[0].notes += notes
            if len({row.router for row in chain(own, *rows.values())}) > 1:
                raise ValueError("an experiment has one router, so Dynamo's entries need a file of their own")
            for row in own:
                bundled.lend_recipe(entry, row)
            missing = dict.fromkeys(what for row in own for what in row.missing)
            if missing and not allow_incomplete:
                raise ValueError(
                    f"no flags are known for its {' or its '.join(missing)}, so it would measure another "
                    f"server. {_HOW_TO_COMPLETE}"
                )
            entries[key], rows[key] = entry, own
        except ValueError as reason:
            refusals.append(f"{key} cannot be imported: {reason}.")
    if not entries:
        raise UsageError("\n".join(refusals))
    experiment = _Experiment(bundled, entries, rows)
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


def _entries(master: Path, content: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    if not keys:
        raise UsageError(f"Name one or more entries of {master}, such as {next(iter(content), 'KEY')}.")
    names = [spelt(key, content) for key in keys]
    for name in names:
        if name not in content:
            raise UsageError(f"{master} has no entry '{name}'. {suggest(name, content)}")
    return {name: content[name] for name in names}


def _variants(file: Path, selectors: Sequence[str]) -> dict[str, Any]:
    try:
        found = [each for selector in selectors or [""] for each in read_recipes(file, selector).items()]
    except ValueError as reason:
        raise UsageError(f"{file.name} cannot be imported: {reason}.") from None
    return {name or file.name: _Variant(name, recipe) for name, recipe in found}


class _Bundled:
    """The models and recipes that come with this project."""

    def __init__(self, library: Library) -> None:
        self.model_names = library.options("model")
        self.models = {model.checkpoint: model for model in library.every_option("model").model.values()}
        self.experiment = cache(lambda name: library.compose([f"+exp={name}"]))

    def lend_recipe(self, entry: MasterEntry, row: ImportedRow) -> None:
        """Gives ours to a row that has no recipe of its own. It may speculate on one engine only."""
        space, model = row.line.space, self.models.get(entry.model)
        kind = space.spec_decoding if row.line.lengths else f"agentic_{space.spec_decoding}"
        if row.has_flags or not (model and space.tp and kind in model.inferencex_recipes):
            return
        row.bundled_recipe = model.inferencex_recipes[kind]
        flags: dict[str, Any] = {}
        for block in self.experiment(row.bundled_recipe)["recipe"].values():
            if block.get("when", {}).get("engine", entry.engine) == entry.engine:
                flags |= block.get("args", {})
        row.speculates = get_engine(entry.engine).speculation(flags) is not None


class _Experiment:
    """The experiment file that is being built, with one grid row for each line of a search space."""

    def __init__(
        self, bundled: _Bundled, entries: dict[str, MasterEntry], rows: dict[str, list[ImportedRow]]
    ) -> None:
        self._bundled, self._entries = bundled, entries
        [self._router] = {row.router for row in chain(*rows.values())}
        self._own_models: dict[str, dict[str, str]] = {}
        self.notes: list[str] = []
        self.rows: dict[str, dict[str, Any]] = {}
        self._places: dict[str, dict[str, str]] = {}  # by row: its value of each of _AXES
        self._rows_of_recipe: dict[str, list[str]] = defaultdict(list)  # by bundled experiment
        self._rows_of_image: dict[str, list[str]] = defaultdict(list)
        self._rows_of_setting: dict[_Setting, list[str]] = defaultdict(list)
        for key, entry in entries.items():
            self.notes += [f"{key}: {note}" for note in dict.fromkeys(self._add(entry, rows[key]))]

    def _add(self, entry: MasterEntry, rows: Sequence[ImportedRow]) -> Iterator[str]:
        """Adds the entry's rows, and yields a note on whatever they lack."""
        known = self._bundled.models.get(entry.model)
        model = known.name if known else self._own_model(entry)
        for row in rows:
            name = self._unused(f"{entry.gpu_type}_{row.name}")
            place = (model, entry.gpu_type, entry.engine, row.line.workload)
            self._places[name] = dict(zip(_AXES, place, strict=True))
            self.rows[name] = row.as_grid_row()
            for setting in _settings_of(row):
                self._rows_of_setting[setting].append(name)
            yield from row.notes
            if entry.image:
                self._rows_of_image[entry.image].append(name)
            for image in filter(None, [entry.image, *(own.get("image") for own in row.settings.values())]):
                yield from filter(None, [expiry_warning(image)])
            if known and (recipe := row.bundled_recipe):
                self._rows_of_recipe[recipe].append(name)
                yield from _other_image(entry, known, recipe, self._bundled.experiment(recipe))
            elif not row.has_flags:
                yield f"there is no recipe for {entry.model}, so it runs with layout flags only."
            yield from (f"it runs without its {what}, until you add the flags." for what in row.missing)
        yield from (
            f"its {other} scenario is left out." for other in entry.scenarios if other not in SCENARIOS
        )

    def _own_model(self, entry: MasterEntry) -> str:
        """Defines a model that has no bundled file, and returns its name."""
        model = {"checkpoint": entry.model, "precision": entry.precision}
        name = re.sub(r"\W", "_", f"{entry.model_prefix or entry.model.rpartition('/')[2]}_{entry.precision}")
        while self._own_models.get(name, model) != model or name in self._bundled.model_names:
            name += "_"
        self._own_models[name] = model
        return name

    def _unused(self, base: str) -> str:
        """The row name, with a number after it if it is taken."""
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
            bundled = self._bundled.experiment(experiment)
            for name, block in bundled["recipe"].items():
                when = block.get("when", {})
                reached = [r for r in rows if all(self._places[r][a] == when[a] for a in _AXES if a in when)]
                if reached and "row" not in when:  # the bundled grid's rows are not this one's
                    recipe[f"{experiment}_{name}"] = block | {"when": self._scope(reached) | when}
            for row in rows if bundled["load"] else ():
                self.rows[row]["load"] = dict(bundled["load"])
        for number, (image, rows) in enumerate(self._rows_of_image.items(), 1):
            recipe[f"image_{number}"] = {"when": self._scope(rows), "image": image}
        return recipe | self._imported_blocks()

    def _imported_blocks(self) -> dict[str, Any]:
        """Each setting is written once, in a block with the others that reach the same rows and role."""
        blocks: dict[tuple[str, tuple[str, ...]], dict[str, Any]] = {}
        for setting, rows in sorted(self._rows_of_setting.items(), key=lambda item: -len(item[1])):
            when = self._scope(rows) | ({} if setting.role == _EVERY_WORKER else {"role": setting.role})
            block = blocks.setdefault((setting.role, tuple(rows)), {"when": when} if when else {})
            section = block.setdefault(setting.section, {}) if setting.section else block
            section[setting.name] = json.loads(setting.as_json)
        return {f"{role}_{number}": block for number, ((role, _), block) in enumerate(blocks.items(), 1)}

    def as_yaml(self) -> str:
        recipe = self._recipe()
        bundled = [name for name in self._options("model") if name not in self._own_models]
        has_eval = any(row.items() >= _EVAL_LENGTHS.items() for row in self.rows.values())
        sections: list[dict[str, Any]] = [
            {
                "defaults": [
                    {"override /model": bundled},
                    *[{"override /eval": "gsm8k_inferencex"}] * has_eval,
                ]
            },
            {"notes": self.notes} if self.notes else {},
            {"model": self._own_models} if self._own_models else {},
            {axis: self._options(axis) for axis in ("hardware", "engine", "workload")}
            | ({} if self._router == NATIVE else {"router": self._router})
            | {"runtime": "container" if self._rows_of_image or bundled else "venv"},
            {"eval": {"gsm8k_inferencex": _ACCURACY}} if has_eval else {},
            {"recipe": recipe},
        ]
        text = [f"# Imported from {' '.join(', '.join(self._entries).split())}\n"]
        text += [_dump(section) for section in sections if section]
        text.append("grid:  # a range doubles, so 1..64 is 1, 2, 4, 8, 16, 32 and 64")
        for name, row in self.rows.items():
            when = {axis: own for axis, own in self._places[name].items() if len(self._options(axis)) > 1}
            line = _dump(({"when": when} if when else {}) | row, on_one_line=True)
            text.append(f"  {name}: {line.strip()}")
        return "\n".join(text).replace("${", "\\${") + "\n"


def _settings_of(row: ImportedRow) -> list[_Setting]:
    found = []
    for role, settings in row.settings.items():
        for key, content in settings.items():
            section, values = (key, content) if isinstance(content, dict) else (None, {key: content})
            found += [_Setting(role, section, name, json.dumps(value)) for name, value in values.items()]

    def widest(setting: _Setting) -> _Setting:
        is_shared = setting.role in row.sizes and all(setting._replace(role=r) in found for r in row.sizes)
        return setting._replace(role=_EVERY_WORKER) if is_shared else setting

    return list(dict.fromkeys(map(widest, found)))


def _other_image(entry: MasterEntry, model: Model, recipe: str, bundled: dict[str, Any]) -> Iterator[str]:
    """An entry holds no flags, so a newer image may have come with flags that we do not know."""
    ours = [block["image"] for block in bundled["recipe"].values() if "image" in block] or [
        block.image for block in model.recipe.values() if block.image and entry.engine in block.when.engine
    ]
    if entry.image and entry.image not in ours:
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
