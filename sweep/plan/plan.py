"""Turns a command line into a `Plan`."""

import json
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from sweep.analysis.names import Names
from sweep.analysis.rows import grouped
from sweep.columns.meaning import METRIC_NAMES
from sweep.config.compose import Library, Written
from sweep.config.kinds import files_in
from sweep.config.run import Config, validate
from sweep.config.schema import Hardware
from sweep.core.command_line import key_of
from sweep.core.errors import UsageError, suggest
from sweep.core.files import absolute
from sweep.core.redact import hide_argv, hide_values
from sweep.core.user_code import UserFile
from sweep.memory.base import GIB
from sweep.model.history import History
from sweep.model.ids import digest
from sweep.model.point import AnyEval, PlannedEval, Point, Timeouts, Work
from sweep.node.gpus import visible_gpus
from sweep.plan.cells import arms_of
from sweep.plan.endpoint import with_endpoint_labels
from sweep.plan.grid import Grid, Origins
from sweep.plan.notes import plan_notes
from sweep.plan.pairs import require_pairs
from sweep.plan.recipe import refuse_layout_in_config
from sweep.plan.refs import Refs
from sweep.plan.tuning import check_tuning_size, tuning_candidates, tuning_notes
from sweep.workloads.base import workload_of


@dataclass(frozen=True)
class Plan:
    """Everything that a run will do, as one `Work` for each server.

    `origins` maps a `recipe_id`, and then a flag, variable or setting, to the layers that set it. Secrets are
    hidden in `config_yaml` and `command`.
    """

    config: Config
    works: tuple[Work, ...]
    origins: dict[str, Origins]
    config_yaml: str
    command: list[str]
    refs: Refs = field(compare=False)
    notes: list[str] = field(default_factory=list)  # warnings for the user, none of which stops the run
    user_files: dict[Path, UserFile] = field(default_factory=dict)  # by their place in a config folder
    history: History | None = None  # what a bisection searches; `works` are then those of its two ends

    @cached_property
    def points(self) -> list[Point]:
        return [point for work in self.works for point in work.points]

    @cached_property
    def evals(self) -> list[PlannedEval]:
        return [planned for work in self.works for planned in work.evals]

    @property
    def distinct_evals(self) -> list[AnyEval]:
        """One of each name. Those that share a name differ only in concurrency or floor."""
        return list({planned.eval.name: planned.eval for planned in self.evals}.values())

    @property
    def experiment(self) -> str:
        return self.config.experiment or "sweep"

    @property
    def arms(self) -> list[str]:
        if self.history:
            return [revision.name for revision in self.history.revisions]
        return list(arms_of(self.config))

    @cached_property
    def names(self) -> Names:
        points, evals = [point.columns() for point in self.points], [each.columns() for each in self.evals]
        return Names(points, evals, self.arms)

    @property
    def results_dir(self) -> Path:
        return _results_dir(self.config)

    @property
    def downloads(self) -> dict[str, Callable[[], None]]:
        """For each `load.file` that has yet to be downloaded, the function that does it."""
        files = (workload_of(point.load).data for point in self.points)
        return {file.path: file.download for file in files if file and file.download}

    @property
    def timeouts(self) -> Timeouts:
        return Timeouts(**self.config.timeouts.given())


def make_plan(overrides: Sequence[str], config_dir: Path | None = None) -> Plan:
    """Plans a run, as in `make_plan(["+exp=minimax_m3", "hardware=b200"])`. It needs no Ray or GPU.

    It uses the network only to look up a `ref` of a git URL.

    `config_dir` is the user's own folder of config files. A wrong config raises `UsageError`.
    """
    library = Library(config_dir)
    return plan_of(library.compose(overrides), overrides, library)


def plan_of(data: dict[str, Any], overrides: Sequence[str], library: Library) -> Plan:
    config = validate(data, library)
    if not (config.experiment or config.model or config.url):
        raise UsageError(f"Name an experiment with +exp=NAME. {suggest('', library.options('exp'))}")
    if config.profile.seconds and config.stopping_rule:  # profiles give no verdict to stop at
        config = validate(data | {"repeats": 1}, library)
    _check_metric_names(config)
    config = with_local_gpu_type(config)
    if config.url:
        config = with_endpoint_labels(config)
    if config.simulated:
        config = _rehearsed(config)
    if config.tune.boots:
        check_tuning_size(config)
    written = Written.find(overrides, library, config.experiment)
    refs = Refs(config, _results_dir(config))
    grid = Grid(config, _catalog(config, library), refs, written)
    works = grid.works()
    if config.stopping_rule:
        require_pairs(config, works, list(arms_of(config)))
    if config.server.acceptance_length and not any(work.server.speculative for work in works):
        raise UsageError("server.acceptance_length needs speculative decoding, and no server has it.")
    for work in works:
        for worker in work.server.workers:
            refuse_layout_in_config(worker)
    notes = [*config.notes, *dict.fromkeys([*grid.notes, *refs.notes, *plan_notes(config, works, written)])]
    if config.profile.seconds:
        works = _profiled(works, config)
    if config.tune.boots:
        works = tuning_candidates(grid, works)
        notes += tuning_notes(works)
    options = ["--config-dir", str(library.user_dir)] if library.user_dir else []
    command = ["python", "-m", "sweep", *options, *hide_argv(_with_pins(overrides, refs.pins()))]
    if pins := refs.pins(with_stored=True):
        data = data | {"commits": pins}
    user_files = dict(files_in(data, library.user_dir))
    return Plan(config, works, grid.origins, as_yaml(data), command, refs, notes, user_files)


def _results_dir(config: Config) -> Path:
    name = config.results_dir or f"results/{config.experiment or 'sweep'}"
    return absolute(name) if name.startswith("~") else Path(name)


def _with_pins(overrides: Sequence[str], pins: Sequence[str]) -> Sequence[str]:
    """The overrides that give the same commits again, wherever their refs have moved since."""
    if not pins:
        return overrides
    kept = [word for word in overrides if key_of(word) not in ("commits", "refresh_refs")]
    return [*kept, f"+commits={shlex.join(pins)}"]


def as_yaml(data: dict[str, Any]) -> str:
    plain = json.loads(json.dumps(hide_values(data)))
    return yaml.dump(plain, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True)


def _check_metric_names(config: Config) -> None:
    for key, names in (("limits", config.limits), ("verdict.metrics", config.verdict.metrics)):
        for name in names:
            if name not in METRIC_NAMES:
                raise UsageError(f"{key}: there is no metric '{name}'. {suggest(name, METRIC_NAMES)}")
            if key == "limits" and not name.endswith("_ms"):
                raise UsageError(f"limits.{name}: only latencies, whose names end in _ms, can have a limit.")


def _rehearsed(config: Config) -> Config:
    """The config for the stand-in server, which also takes an endpoint's place. `Loads` shrinks the loads."""
    if config.profile.seconds:
        raise UsageError("profile.seconds cannot be used here, because the stand-in server has no profiler.")
    evals = {name: each.rehearsed() for name, each in config.eval.items()}
    changes: dict[str, Any] = {"url": None, "loadgen": "builtin", "eval": evals}
    if config.url:
        changes["hardware"] = {"cpu": Hardware(name="cpu", vendor="cpu", gpus_per_node=0)}
    return config.model_copy(update=changes)


def with_local_gpu_type(config: Config) -> Config:
    """Replaces `hardware=auto` with this machine's GPU type, or with `cpu` if it has no GPU."""
    gpu_types = dict(config.hardware)
    if cpu := gpu_types.pop("auto", None):
        local = cpu.model_copy(update={"name": "cpu"})
        if gpus := [] if config.simulated else visible_gpus():
            name = "_".join(re.findall(r"[a-z0-9]+", gpus[0].name.lower().removeprefix("nvidia")))
            local = Hardware(
                name=name, gpus_per_node=len(gpus), memory_gb=round(gpus[0].memory_gb * 1e9 / GIB, 1) or None
            )
        gpu_types[local.name] = local
    return config.model_copy(update={"hardware": gpu_types})


def _catalog(config: Config, library: Library) -> Config:
    """The config with every model and engine in it, if an arm or `loadgen` may name another one."""
    if config.loadgen == "builtin" and not any(arm.engine or arm.checkpoint for arm in config.arms.values()):
        return config
    everything = library.every_option("model", "engine")
    chosen = {group: getattr(everything, group) | getattr(config, group) for group in ("model", "engine")}
    return config.model_copy(update=chosen)


def _profiled(works: Sequence[Work], config: Config) -> tuple[Work, ...]:
    """One boot for each arm. They get a series of their own, so as to replace no row measured in earnest."""
    points = [point for work in works if not work.server.repeat for point in work.points]
    obstacles = {
        "Dynamo's workers are not asked for profiles": any(work.server.router == "dynamo" for work in works),
        "a search or a tuning run has many points": config.tune.boots or config.search,
        f"loadgen={config.loadgen} does not say when its load begins": config.loadgen != "builtin",
    }
    if why := next((text for text, holds in obstacles.items() if holds), None):
        raise UsageError(f"profile.seconds cannot be used here, because {why}.")
    arms = tuple(arm for point in points for arm in point.arms)
    count = max(len({point.cell_id for point in points}), *map(arms.count, arms), 0)
    if count != 1:
        raise UsageError(
            f"profile.seconds needs one point in each arm, and this plan has {count:,}. "
            "Narrow it with overrides such as concurrency=64 and +only.grid_row=NAME."
        )
    settings, tool = config.profile, config.profile.tool
    profiled = []
    for point in points:
        members = tuple(replace(m, profiler=tool) if m.is_worker else m for m in point.server.own_members)
        server = replace(point.server, profiler=tool, own_members=members)
        load = replace(point.load, profile=(settings.after_s, settings.seconds or 0))
        series_id = digest(point.series_id, tool, arms)
        profiled.append(replace(point, server=server, load=load, evals=(), series_id=series_id))
    on_servers = grouped(profiled, lambda point: point.server.id).values()
    return tuple(Work(found[0].server, tuple(found)) for found in on_servers)
