"""Warns of keys and settings that do nothing, and of servers that probably are not as they were meant."""

import re
from collections.abc import Iterator, Sequence
from itertools import product

from sweep.config.compose import Written
from sweep.config.load_settings import Swept
from sweep.config.run import ENDPOINT, Config
from sweep.config.schema import Sizes
from sweep.core.files import absolute
from sweep.engines import get_engine
from sweep.memory.lookup import looks_up_names
from sweep.model import Server, Work
from sweep.model.conditions import When
from sweep.plan.engine_files import config_flags
from sweep.plan.recipe import Recipe, layers_of

_ENDPOINT_KEYS = ("gpus", "api_key", "api_key_env", "served_model")
_BOOT_KEYS = (
    "exclusive",
    "cluster",
    "engine",
    "router",
    *(f"timeouts.{t}_s" for t in ("boot", "flush", "drain", "stop")),
)
_LAYOUT_KEYS = (*Sizes.model_fields, "prefill", "decode", "routed")
_ONLY_IN = {
    "image": "a container runtime",
    "mounts": "a container runtime",
    **dict.fromkeys(("requirements", "bare_requirements", "skip_packages"), "runtime=venv"),
}
# Conditions on what a run chooses. A file may well hold blocks for the choices of other runs.
_CHOICES = {"model", "precision", "hardware", "generation", "vendor", "engine", "workload"}
_MERGED = {"body", "headers"}  # a later level adds to these
_TYPED_LIST = re.compile(r"\[[^\[\]{}\"]+,[^\[\]{}\"]+\]")


def plan_notes(config: Config, works: Sequence[Work], written: Written) -> Iterator[str]:
    yield from _several_choices(config, written)
    ignored = [(key, why) for key, why in _ignored_if_typed(config, written) if written.is_typed(key)]
    ignored += [(key, why) for key, why in _ignored(config) if key in written]
    yield from (f"{key} does nothing, because {why}." for key, why in ignored)
    if "eval" in written:
        yield from _unused_evals(config, works)
    workers = [worker for work in works for worker in work.server.workers if worker.engine]
    for worker in workers:
        yield from _lists(worker)
        yield from _config_file(worker)
    yield from _memory(config, workers)
    yield from _unused_names(config, works, workers)


def _memory(config: Config, workers: Sequence[Server]) -> Iterator[str]:
    unsized = {model.checkpoint for model in config.model.values() if model.weights_gb is None}
    if not looks_up_names():  # then the user expects nothing to be known of a hub name
        unsized = {name for name in unsized if absolute(name).is_dir()}
    for worker in workers:
        fit = worker.fit
        if fit.doubt and worker.layout:
            where = f"{worker.model} on {worker.gpus} x {worker.hardware} with {worker.engine}"
            yield f"{where} will probably not boot, as {fit.doubt}."
        if worker.model in unsized and worker.gpus and fit.unknown and not (fit.shape or worker.simulated):
            yield f"Planning cannot tell if {worker.model} fits the GPUs, because {fit.unknown}."


def _unused_evals(config: Config, works: Sequence[Work]) -> Iterator[str]:
    planned = {each.name for work in works for point in work.points for each in point.evals}
    planned |= {each.eval.name for work in works for each in work.evals}
    for name in config.eval:
        if config.eval[name].name not in planned:
            yield f"eval.{name} does nothing, because none of the points meets its conditions."


def _several_choices(config: Config, written: Written) -> Iterator[str]:
    for group in ("runtime", "cluster"):
        chosen = (written.in_file | written.typed).get(group)
        if len(chosen) > 1 if isinstance(chosen, list) else "," in str(chosen):
            kind = getattr(config, group).kind
            yield f"{group} takes one option, so only {group}={kind} is used. Give each a run of its own."


def _ignored_if_typed(config: Config, written: Written) -> Iterator[tuple[str, str]]:
    """A file may set these for other runs, such as the real run of what is now rehearsed."""
    if config.cluster.kind != "ray":
        yield from ((f"cluster.{name}", "it needs cluster=ray") for name in ("address", "nodes"))
    if not config.tune.boots:
        yield from ((key, "it needs tune.boots") for key in ("tune.seed", "tune.parallel"))
    if not config.profile.seconds:
        yield from ((key, "it needs profile.seconds") for key in ("profile.after_s", "profile.tool"))
    if not config.simulated:
        yield "cluster.virtual_nodes", "it needs cluster=rehearsal or simulate=true"
    elif written.typed.get("loadgen") != "builtin":
        yield "loadgen", "a simulated run always uses the built-in load generator"
    if config.runtime.kind in ("host", "venv"):
        yield from ((key, "it needs a container runtime") for key in ("runtime.options", "refresh_images"))


def _ignored(config: Config) -> Iterator[tuple[str, str]]:
    if ENDPOINT not in config.model:
        yield from ((key, "it describes a server that is given as url=") for key in _ENDPOINT_KEYS)
    if config.url:
        rows = config.rows.items()
        layouts = [f"grid.{name}.{key}" for name, row in rows for key in _LAYOUT_KEYS if key in row.given()]
        runtime = ["runtime"] if config.loadgen == "builtin" else []
        yield from ((key, "url= starts no server") for key in (*_BOOT_KEYS, *layouts, *runtime))
    for name, row in config.rows.items():
        if row.spread_workers and not (row.prefill or row.replicas > 1 or config.axes.replicas):
            yield f"grid.{name}.spread_workers", "the row has one worker"
    for name, settings in config.eval.items():
        yield from ((f"eval.{name}.{key}", reason) for key, reason in settings.unused_keys.items())


class IgnoredSettings:
    """Sees each cell's recipe. A setting is ignored if it takes effect in none of them.

    A file is not faulted for what the command line overrides, or for what serves another runtime. An arm is,
    because the comparison would be between two equal servers.
    """

    def __init__(self, config: Config, written: Written) -> None:
        self._config, self._written = config, written
        self._effective: set[str] = set()  # of keys, and of the layers whose conditions held
        self._reasons: dict[str, tuple[str, bool]] = {}  # by key: why, and whether it is usual in a file
        self._seen: set[object] = set()

    def see(self, recipe: Recipe, speculative: bool) -> None:
        self._effective |= recipe.layers
        for slot, key in recipe.setters.items():
            if reason := self._why_unused(slot, speculative, recipe.cell.is_worker):
                self._reasons[key] = (reason, slot in _ONLY_IN)
            else:
                self._effective.add(key)
        for key, later in recipe.replaced.items():
            if self._config.tune.boots and later.startswith("axes."):
                self._effective.add(key)  # in the recipe that tuning starts from
            is_usual = later.startswith("axes.") or self._written.is_typed(later)
            self._reasons.setdefault(key, (f"{later} overrides it", is_usual))
        for key in recipe.idle_removals:
            if key.startswith(("server.", "arms.")):  # elsewhere, it may have erased an inherited value
                reason = "no earlier layer sets it, so there is nothing to remove"
                self._reasons.setdefault(key, (reason, True))
        cell = recipe.cell
        if (options := (cell.model.name, cell.hardware.name, cell.engine.name)) not in self._seen:
            self._seen.add(options)
            for origin, layer in layers_of(cell, self._config):
                if layer.when.model_fields_set:
                    self._expect(origin, layer.when)

    def notes(self) -> Iterator[str]:
        for section in ("grid", "arms"):
            for name, layer in getattr(self._config, section).items():
                if layer and layer.when.model_fields_set:
                    self._expect(f"{section}.{name}", layer.when)
        self._see_rows()
        self._see_loads()
        for key, (reason, is_usual) in self._reasons.items():
            if key not in self._effective and self._is_reported(key, is_usual):
                yield f"{key} does nothing, because {reason}."

    def _is_reported(self, key: str, is_usual: bool) -> bool:
        if key.startswith("arms."):
            return key in self._written or not is_usual
        return self._written.is_typed(key) if is_usual else key in self._written

    def _expect(self, origin: str, when: When) -> None:
        is_usual = bool(when.model_fields_set & _CHOICES)
        self._reasons.setdefault(origin, ("its `when` holds for no server", is_usual))

    def _see_rows(self) -> None:
        replacing = {name: name for name in Swept.model_fields if getattr(self._config, name) is not None}
        if self._config.request_rate:
            replacing.setdefault("concurrency", "request_rate")
        for row_name, row in self._config.rows.items():
            for name in sorted(row.model_fields_set & replacing.keys()):
                reason = f"the top-level {replacing[name]} replaces it on every row"
                self._reasons[f"grid.{row_name}.{name}"] = (reason, self._written.is_typed(replacing[name]))

    def _see_loads(self) -> None:
        config = self._config
        replacing = {name: f"load.{name}" for name in sorted(config.load.model_fields_set - _MERGED)}
        blocks = {f"grid.{name}.load": row.load for name, row in config.rows.items()}
        blocks |= {f"workload.{name}": workload for name, workload in config.workload.items()}
        if config.prompt_format:
            replacing["prompt_format"], blocks["load"] = "prompt_format", config.load
        for (prefix, block), (name, later) in product(blocks.items(), replacing.items()):
            if name in block.model_fields_set and later != f"{prefix}.{name}":
                self._reasons[f"{prefix}.{name}"] = (f"{later} overrides it", self._written.is_typed(later))

    def _why_unused(self, slot: str, speculative: bool, is_worker: bool) -> str | None:
        config = self._config
        if config.url and (
            config.loadgen == "builtin" or slot not in (*_ONLY_IN, "source", "ref", "packages")
        ):
            return "url= starts no server"
        in_use = {"host": None, "venv": "runtime=venv"}.get(config.runtime.kind, "a container runtime")
        if in_use and not is_worker and _ONLY_IN.get(slot) == "runtime=venv":
            return None  # a router may have an environment of its own beside workers in containers
        if _ONLY_IN.get(slot, in_use) != in_use:
            return f"it needs {_ONLY_IN[slot]}, and this is runtime={config.runtime.kind}"
        if slot == "acceptance_length" and not speculative:
            return "its servers have no speculative decoding"
        return None


def _unused_names(config: Config, works: Sequence[Work], workers: Sequence[Server]) -> Iterator[str]:
    for gpu_type in config.gpu_hour_price.keys() - {work.server.hardware for work in works}:
        yield f"gpu_hour_price.{gpu_type} does nothing, because no server has hardware={gpu_type}."
    for name, folder in config.weights.items():
        if not any(str(absolute(folder)) in word for worker in workers for word in worker.argv):
            yield f"weights.{name} does nothing, because no server loads a model of that name."


def _lists(server: Server) -> Iterator[str]:
    takes_a_list = get_engine(str(server.engine)).list_flags.fullmatch
    values = {f"args.{name}": value for name, value in server.flags.items() if not takes_a_list(name)}
    for key, value in (values | {f"env.{name}": value for name, value in server.env.items()}).items():
        is_list = len(value) > 1 if isinstance(value, list) else _TYPED_LIST.fullmatch(str(value))
        if is_list and key.count(".") == 1:  # a key inside a JSON flag may hold any JSON
            yield (
                f"{key} is a list, and one server gets all of it. "
                f"For one server with each value, write +axes.{key}=[A,B] instead."
            )


def _config_file(server: Server) -> Iterator[str]:
    engine = get_engine(str(server.engine))
    for file in server.files:
        for flag in config_flags(engine, [file]):
            if flag in server.flags or flag in engine.runner_flags:
                yield f"{flag} in {file.path} does nothing, because the command sets --{flag} too."
