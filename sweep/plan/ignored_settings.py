"""Finds the settings of recipe blocks, rows and arms that reach no server, and says why."""

from collections.abc import Iterator
from itertools import product

from sweep.config.load_settings import Swept
from sweep.config.run import Config
from sweep.config.written import Written
from sweep.model.conditions import When
from sweep.plan.cells import Cell
from sweep.plan.recipe import Recipe, layers_of

_ONLY_IN = {
    "image": "a container runtime",
    "mounts": "a container runtime",
    **dict.fromkeys(("requirements", "bare_requirements", "skip_packages"), "runtime=venv"),
}
# Conditions on what a run chooses. A file may well hold blocks for the choices of other runs.
_CHOICES = {"model", "precision", "hardware", "generation", "vendor", "engine", "workload"}
_MERGED = {"body", "headers"}  # a later level adds to these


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

    def see(self, cell: Cell, recipe: Recipe, speculative: bool) -> None:
        self._effective |= recipe.layers
        for slot, key in recipe.setters.items():
            if reason := self._why_unused(slot, speculative, cell.is_worker):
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
                self._reasons.setdefault(
                    key, ("no earlier layer sets it, so there is nothing to remove", True)
                )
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
            if key not in self._effective and self._deserves_a_note(key, is_usual):
                yield f"{key} does nothing, because {reason}."

    def _deserves_a_note(self, key: str, is_usual: bool) -> bool:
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
        if config.url and (config.loadgen == "builtin" or slot not in (*_ONLY_IN, "source", "packages")):
            return "url= starts no server"
        in_use = {"host": None, "venv": "runtime=venv"}.get(config.runtime.kind, "a container runtime")
        if in_use and not is_worker and _ONLY_IN.get(slot) == "runtime=venv":
            return None  # a router may have an environment of its own beside workers in containers
        if _ONLY_IN.get(slot, in_use) != in_use:
            return f"it needs {_ONLY_IN[slot]}, and this is runtime={config.runtime.kind}"
        if slot == "acceptance_length" and not speculative:
            return "its servers have no speculative decoding"
        return None
