"""The flags and variables that the layout or the launch decides, and that no recipe may set."""

from sweep.config.schema import Settings
from sweep.core.errors import UsageError
from sweep.engines import get_engine
from sweep.engines.base import Flags, Site, as_word
from sweep.model.server import Server
from sweep.plan.cells import Cell
from sweep.plan.engine_files import config_flags

_ANYWHERE = Site("", "", 0, "")
_ROLE_FLAG = "disaggregation-mode"  # SGLang and Dynamo both call it this
_LEAVE_THE_LAYOUT = ["1", "false", "null"]


def layout_flags(cell: Cell) -> Flags:
    """The flags that a role starts from. Raises ValueError for a layout that the engine does not have."""
    engine, router = get_engine(cell.engine.name), cell.router
    if router and not cell.is_worker:
        return router.no_retries if cell.role == "router" else {}
    role = {} if cell.role == "aggregated" else engine.role_flags(cell.role)
    return {
        **engine.layout_flags(cell.layout),
        **role,
        **(router.worker_flags(engine, cell.role) if router else {}),
    }


def refuse_reserved(cell: Cell, origin: str, layer: Settings) -> None:
    engine, router = get_engine(cell.engine.name), cell.router
    flags, variables = _set_at_launch(cell)
    for spelling, value in layer.args.items():
        name, _ = engine.canonical(spelling, value)
        key = f"{origin}.args.{spelling}"
        if name in flags:
            raise UsageError(f"{key}: --{name} is set for you at launch. Remove it.")
        if router and cell.role == "router" and name in router.no_retries:
            raise UsageError(f"{key}: the router must not retry, because that hides failures. Remove it.")
        if cell.is_worker and (name in engine.layout_flag_names or (router and name == _ROLE_FLAG)):
            raise UsageError(
                f"{key}: the layout sets --{name}, so that results are labelled with what really ran. "
                "Change tp, ep, pp, dp, dp_attention, prefill or decode in the grid instead."
            )
    for name in variables.intersection(layer.env):
        raise UsageError(f"{origin}.env.{name}: {name} is set for you at launch. Remove it.")


def refuse_layout_in_config(worker: Server) -> None:
    """An engine's `--config` file may repeat the layout, but not change it."""
    if not (worker.engine and worker.files):
        return
    engine = get_engine(worker.engine)
    for flag, value in config_flags(engine, worker.files).items():
        is_layout = flag in engine.layout_flag_names or flag in (engine.context_parallel_flag, _ROLE_FLAG)
        planned = [as_word(worker.flags[flag])] if flag in worker.flags else _LEAVE_THE_LAYOUT
        if is_layout and as_word(value) not in planned:
            raise UsageError(
                f"--config {worker.flags['config']} sets {flag} to {as_word(value)}, which is not the "
                "layout that would label its results. Remove it there, and set the layout in the grid."
            )


def _set_at_launch(cell: Cell) -> tuple[frozenset[str], frozenset[str]]:
    engine, router = get_engine(cell.engine.name), cell.router
    if router is None:
        return engine.runner_flags, frozenset()
    if cell.role == "router":
        return router.runner_flags, frozenset(router.launch(_ANYWHERE, [], _ANYWHERE).env)
    if cell.role == "discovery":
        return frozenset(router.launch_discovery(_ANYWHERE).flags), frozenset()
    flags, env = engine.transfer_settings(cell.role, _ANYWHERE, _ANYWHERE)
    routed = router.launch_worker(engine, _ANYWHERE, _ANYWHERE)
    return engine.runner_flags.union(flags), frozenset(env | routed.env)
