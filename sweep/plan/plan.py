"""A command line becomes a Plan."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from sweep.errors import UsageError, suggest
from sweep.gpus import visible_gpus
from sweep.metrics import METRIC_NAMES
from sweep.paths import absolute
from sweep.plan.cells import arms_of
from sweep.plan.compose import Library
from sweep.plan.config import ENDPOINT, Config, every_option, validate
from sweep.plan.grid import Grid, Origins
from sweep.plan.schema import Hardware, Model
from sweep.plan.values import Check, Point, Timeouts, Work
from sweep.redact import hide_argv, hide_values


@dataclass(frozen=True)
class Plan:
    config: Config
    works: tuple[Work, ...]
    origins: dict[str, Origins]  # recipe_id -> flag, variable or setting -> the layers that set it
    config_yaml: str  # secrets are hidden here and in `command`
    command: list[str]

    @cached_property
    def points(self) -> list[Point]:
        return [point for work in self.works for point in work.points]

    @cached_property
    def checks(self) -> list[Check]:
        return [check for work in self.works for check in work.checks]

    @property
    def experiment(self) -> str:
        return self.config.experiment or "sweep"

    @property
    def arms(self) -> list[str]:
        return list(arms_of(self.config))

    @property
    def results_dir(self) -> Path:
        name = self.config.results_dir or f"results/{self.experiment}"
        return absolute(name) if name.startswith("~") else Path(name)

    @property
    def timeouts(self) -> Timeouts:
        return Timeouts(**self.config.timeouts.given())

    @property
    def notes(self) -> list[str]:
        """What the user should know, though it stops nothing."""
        notes = [
            f"{model.checkpoint} has no weights_gb, so its size is not checked against the GPUs' memory."
            for model in self.config.model.values()
            if model.weights_gb is None and model.name != ENDPOINT
        ]
        files = {point.load.file for point in self.points if point.load.file}
        notes += [
            f"{f.path}: {f.skipped} conversations have no user turn and are left out."
            for f in files
            if f.skipped
        ]
        notes += [
            f"{f.path} has no hash_ids, so its prompts share no prefix."
            for f in files
            if f.kind == "trace" and not any(line.hash_ids for line in f.prompts)
        ]
        return [*self.config.notes, *notes, *self._names_that_match_nothing()]

    def _names_that_match_nothing(self) -> Iterator[str]:
        servers = [work.server for work in self.works]
        cards = {server.hardware for server in servers if server.hardware}
        for card in self.config.gpu_hour_price.keys() - cards:
            yield f"gpu_hour_price.{card} does nothing: no server has hardware={card}."
        for name, folder in self.config.weights.items():
            if not any(str(absolute(folder)) in word for server in servers for word in server.argv):
                yield f"weights.{name} does nothing: no server loads a model of that name."


def make_plan(overrides: Sequence[str], config_dir: Path | None = None) -> Plan:
    library = Library(config_dir)
    data = library.compose(overrides)
    config = validate(data, library)
    if not (config.experiment or config.model or config.url):
        raise UsageError(f"Name an experiment with +exp=NAME. {suggest('', library.options('exp'))}")
    _check_metric_names(config)
    config = _with_this_machines_card(config)
    if config.url:
        config = _with_endpoint_labels(config)
    grid = Grid(config, _catalog(config, library))
    works = grid.works()
    if config.server.acceptance_length and not any(work.server.speculative for work in works):
        raise UsageError("server.acceptance_length needs speculative decoding, and no server has it.")
    options = ["--config-dir", str(config_dir)] if config_dir else []
    command = ["python", "-m", "sweep", *options, *hide_argv(overrides)]
    return Plan(config, works, grid.origins, as_yaml(data), command)


def as_yaml(data: dict[str, Any]) -> str:
    plain = json.loads(json.dumps(hide_values(data)))
    return yaml.dump(plain, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True)


def _check_metric_names(config: Config) -> None:
    for key, names in (("limits", config.limits), ("verdict.metrics", config.verdict.metrics)):
        for name in names:
            if name not in METRIC_NAMES:
                raise UsageError(f"{key}: there is no metric '{name}'. {suggest(name, METRIC_NAMES)}")
            if key == "limits" and not name.endswith("_ms"):
                raise UsageError(
                    f"limits.{name}: a limit is the most that a latency (a column in ms) may be."
                )


def _with_endpoint_labels(config: Config) -> Config:
    """Someone else's server has no model, card or engine to choose; the grid still needs one of each."""
    if config.model:
        raise UsageError(f"+exp={config.experiment} starts its own servers. With url=, use +exp=endpoint.")
    if len(config.hardware) > 1:
        raise UsageError("With url=, hardware only labels the rows: name one card.")
    labels = {
        "model": {ENDPOINT: Model(name=ENDPOINT, checkpoint="stand-in", precision="")},
        "hardware": config.hardware or {ENDPOINT: Hardware(name=ENDPOINT, gpus_per_node=0)},
        "engine": dict(list(config.engine.items())[:1]),
    }
    rehearsed = {"url": None, "hardware": {"cpu": Hardware(name="cpu", vendor="cpu", gpus_per_node=0)}}
    return config.model_copy(update=labels | rehearsed if config.simulated else labels)


def _with_this_machines_card(config: Config) -> Config:
    """`hardware=auto` is this machine's GPU, or else its CPU."""
    cards = dict(config.hardware)
    if cpu := cards.pop("auto", None):
        card = cpu.model_copy(update={"name": "cpu"})
        if gpus := [] if config.simulated else visible_gpus():
            name = "_".join(re.findall(r"[a-z0-9]+", gpus[0].name.lower().removeprefix("nvidia")))
            card = Hardware(name=name, gpus_per_node=len(gpus), memory_gb=gpus[0].memory_gb or None)
        cards[card.name] = card
    return config.model_copy(update={"hardware": cards})


def _catalog(config: Config, library: Library) -> Config:
    if config.loadgen == "builtin" and not any(arm.engine or arm.checkpoint for arm in config.arms.values()):
        return config
    everything = every_option(library, "model", "engine")
    chosen = {group: getattr(everything, group) | getattr(config, group) for group in ("model", "engine")}
    return config.model_copy(update=chosen)
