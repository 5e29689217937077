"""Builds a cell's workers, router and deployment at one concurrency, and finds those that cannot work."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sweep.config.formula import Formula, work_out
from sweep.config.run import Config
from sweep.config.schema import MAX_GPUS, Hardware, Model
from sweep.core.errors import UsageError
from sweep.engines.base import Flags, Rendezvous, as_mapping, as_word
from sweep.memory.base import Device, Peaks
from sweep.memory.fit import Fit, fit_of
from sweep.memory.lookup import Checkpoints
from sweep.model.parts import spots_of, spread_out
from sweep.model.server import Runtime, Server, Spread
from sweep.plan.cells import Cell, contradicts, precision_in_name, served_precision
from sweep.plan.engine_files import config_flags, engine_files
from sweep.plan.recipe import Recipe, name_or_folder, runtime_for

_PRECISION_RULE = "precision_as_named"
_RELEASE_RULE = "tested_router"
_MEMORY_RULE = "model_fits"
_SPREADS: dict[bool | str, Spread | None] = {False: None, True: "by_worker", "by_role": "by_role"}
_NEEDS_RUNTIME = {"image": "runtime=container", "requirements": "runtime=venv"}


def shape_of(cell: Cell) -> list[object]:
    """What sets a cell's series apart, beyond tp, ep and dp_attention. It is empty if nothing does."""
    if not cell.row.prefill and cell.sizes.replicas * cell.layout.gpus == cell.layout.tp:
        return []
    return [(own.role, own.sizes.replicas, vars(own.layout)) for own in cell.for_each_role() if own.is_worker]


class Recipes:
    """A cell's recipe for each role. The workers' come first."""

    def __init__(self, cell: Cell, config: Config, checkpoints: Checkpoints) -> None:
        self._cell, self._checkpoints = cell, checkpoints
        self.roles = [Recipe(own, config) for own in cell.for_each_role()]

    def problems(self, model: Model | None = None) -> Iterator[str]:
        """Why the workers cannot run, or could not if their recipes were for another `model`."""
        for recipe in self.roles:
            if recipe.cell.is_worker:
                cell = replace(recipe.cell, model=model) if model else recipe.cell
                yield from _recipe_problems(cell, recipe)

    def servers(self, concurrency: int | None, fixed_acceptance: bool) -> list[tuple[Recipe, Server]]:
        """One server for each of `roles`, after the recipe that it came from."""
        built: list[tuple[Recipe, Server]] = []
        for recipe in self.roles:
            if not recipe.cell.is_worker:
                worker = next(server for _, server in reversed(built) if server.is_worker)
                built.append((recipe, _service(recipe, concurrency, worker)))
                continue
            server, length = (
                _worker(recipe, concurrency, self._checkpoints),
                recipe.settings.get("acceptance_length"),
            )
            if fixed_acceptance and server.speculative and length:
                recipe = recipe.with_fixed_acceptance
                server = replace(
                    _worker(recipe, concurrency, self._checkpoints), fixed_acceptance_length=length
                )
            built.append((recipe, server))
        return built

    def deployment(self, servers: list[Server]) -> Server:
        """Puts the roles' servers together. A server that has no router is its own deployment."""
        if len(servers) == 1:
            return servers[0]
        counts = (recipe.cell.sizes.replicas if recipe.cell.is_worker else 1 for recipe in self.roles)
        members = tuple(server for server, count in zip(servers, counts, strict=True) for _ in range(count))
        workers = [member for member in members if member.is_worker]
        if len({worker.served_name for worker in workers}) > 1:
            raise UsageError(f"{self._cell}: prefill and decode must have the same served-model-name.")
        whole = replace(
            workers[-1],
            own_members=members,
            gpus=sum(worker.gpus or 0 for worker in workers),
            context=min(filter(None, (worker.context for worker in workers)), default=None),
            prefix_cache=any(worker.prefix_cache for worker in workers),
        )
        packed, spread = spread_out(whole, None), spread_out(whole, _SPREADS[self._cell.row.spread_workers])
        return packed if spots_of(spread) == spots_of(packed) else spread


def _worker(recipe: Recipe, concurrency: int | None, checkpoints: Checkpoints) -> Server:
    cell, config, engine = recipe.cell, recipe.config, recipe.engine
    variables = _variables(recipe, concurrency)
    gpus, gpus_per_node = variables["gpus"], cell.hardware.gpus_per_node

    def flags_at(draft_tokens: int) -> dict[str, Any]:
        flags = work_out(recipe.flags, variables | {"draft_tokens": draft_tokens})
        return {name: _with_folders(name, value, recipe.weight_folders) for name, value in flags.items()}

    flags = flags_at(0)
    files = tuple(engine_files(engine, flags, recipe.runtime))
    in_config = config_flags(engine, files)
    try:
        speculation = engine.speculation(in_config | flags)
    except (TypeError, ValueError):
        raise UsageError(f"{cell}: its number of speculative tokens should be a whole number.") from None
    variables["draft_tokens"] = speculation.draft_tokens if speculation else 0
    if speculation and "draft_tokens" in recipe.variables:
        flags = flags_at(speculation.draft_tokens)
    in_effect = in_config | flags
    env = {name: as_word(value) for name, value in work_out(recipe.env, variables).items()}

    tokenizer = config.tokenizer or _first(in_effect.get(engine.tokenizer_flag))
    command = cell.router.worker_command(engine) if cell.router else engine.command
    draft = speculation.draft_model if speculation else None
    return Server(
        model=cell.model.checkpoint,
        tokenizer=name_or_folder(tokenizer) if tokenizer else recipe.checkpoint,
        served_name=_first(in_effect.get("served-model-name")) or recipe.checkpoint,
        engine=engine.name,
        precision=served_precision(cell.model.precision, in_effect),
        hardware=cell.hardware.name,
        cpu_architecture=cell.hardware.cpu_architecture,
        layout=cell.layout,
        gpus=gpus,
        nodes=-(-gpus // gpus_per_node) if gpus else 1,
        gpus_per_node=gpus_per_node,
        role=cell.role,
        router=cell.router_name if cell.router else None,
        program=recipe.settings.get("command", command),
        checkpoint=recipe.checkpoint,
        flags=flags,
        spellings=recipe.spellings,
        env=env,
        runtime=recipe.runtime,
        files=files,
        simulated=config.simulated,
        axes=cell.combination.shown_for(is_split=cell.row.prefill is not None),
        draft_checkpoint=draft,
        revision=flags.get("revision"),
        context=engine.context(in_effect) or cell.model.context,
        prefix_cache=engine.has_prefix_cache(in_effect),
        speculative=speculation is not None,
        api_key=_first(in_effect.get("api-key")) or env.get(f"{engine.name.upper()}_API_KEY"),
        fit=_fit(recipe, in_effect, env, draft, checkpoints),
    )


def _fit(
    recipe: Recipe, flags: Flags, env: dict[str, str], draft: str | None, checkpoints: Checkpoints
) -> Fit:
    cell, runtime, token = recipe.cell, recipe.runtime, env.get("HF_TOKEN")
    if recipe.engine.context_parallel_flag in flags and _worker_gpus(recipe) > cell.layout.gpus:
        return Fit(unknown="the planner does not know how context parallelism divides a model")
    fit = fit_of(
        checkpoints.find(recipe.checkpoint, _first(flags.get("revision")), token, cell.model.weights_gb),
        recipe.engine.name,
        cell.layout,
        device_of(cell.hardware),
        flags,
        env=env,
        draft=checkpoints.find(str(draft), token=token) if draft and draft != recipe.checkpoint else None,
        release=(*runtime.pins, runtime.image or ""),
    )
    if fit.shape and fit.refusal and "command" in recipe.settings:  # which may be another program
        return replace(fit, refusal=None, doubt=fit.refusal)
    return fit


def device_of(hardware: Hardware) -> Device:
    peaks = Peaks(**vars(hardware.peaks)) if hardware.peaks else None
    return Device(hardware.memory_gb, hardware.generation, is_gpu=hardware.gpus_per_node > 0, peaks=peaks)


def memory_problems(cell: Cell, server: Server, config: Config) -> Iterator[str]:
    """A newer engine may divide a model in a way that we do not know, so this is turned off as a rule is."""
    for worker in [] if _MEMORY_RULE in config.rules else server.workers:
        if refusal := worker.fit.refusal:
            where = f"{cell}" if worker.role == "aggregated" else f"{cell}, {worker.role}"
            yield f"{where}: {refusal}. To try it anyway, add +rules.{_MEMORY_RULE}=null."


def _service(recipe: Recipe, concurrency: int | None, worker: Server) -> Server:
    """The router, or its discovery service. Neither takes a GPU."""
    cell, config = recipe.cell, recipe.config
    assert cell.router
    is_router, settings = cell.role == "router", recipe.settings
    variables = _variables(recipe, concurrency) | {"draft_tokens": 0}
    # Without a runtime of its own, a router runs beside the engine, and a discovery service is the node's.
    runtime = worker.runtime if is_router else Runtime()
    if settings.get("image") and worker.runtime.in_container:
        runtime = recipe.runtime
    elif settings.get("requirements") and config.runtime.kind != "host":
        runtime = runtime_for(settings, config, "venv")
    return replace(
        worker,
        role=cell.role,
        tokenizer="",
        checkpoint=None,
        draft_checkpoint=None,
        layout=None,
        gpus=0,
        nodes=1,
        program=settings.get("command", cell.router.command if is_router else cell.router.discovery_command),
        flags=work_out(recipe.flags, variables),
        spellings=recipe.spellings,
        env={name: as_word(value) for name, value in work_out(recipe.env, variables).items()},
        runtime=runtime,
        files=(),
        fit=Fit(),
    )


def _worker_gpus(recipe: Recipe) -> int:
    """The GPUs of one worker. Context parallelism is a flag of the recipe, and may multiply them."""
    cell, flag = recipe.cell, recipe.engine.context_parallel_flag
    factor = str(work_out(recipe.flags.get(flag, 1), vars(cell.layout)))
    if not (factor.isdecimal() and 0 < int(factor) <= MAX_GPUS):
        raise UsageError(f"{cell}: --{flag} should be a whole number from 1 to {MAX_GPUS}, not {factor}.")
    return cell.layout.gpus * int(factor) if cell.hardware.gpus_per_node else 0


def _variables(recipe: Recipe, concurrency: int | None) -> dict[str, int]:
    variables = {name: recipe.cell.facts[name] for name in ("isl", "osl", "tp", "ep", "pp", "dp")}
    variables["gpus"] = _worker_gpus(recipe)
    if concurrency is not None:
        variables["concurrency"] = concurrency
    elif "concurrency" in recipe.variables:
        raise UsageError(f"{recipe.cell}: its recipe uses $(concurrency), but this load has no concurrency.")
    return variables


def _with_folders(flag: str, value: Any, folders: dict[str, str]) -> Any:
    """Replaces each hub name that `weights` maps to a folder, also inside a JSON flag."""
    if not folders or flag == "served-model-name":
        return value
    if (mapping := as_mapping(value)) is not None:
        return {key: _with_folders(key, item, folders) for key, item in mapping.items()}
    return folders.get(value, value) if isinstance(value, str) else value


def _first(value: Any) -> str | None:
    return as_word(value[0] if isinstance(value, list) else value) if value else None


def _recipe_problems(cell: Cell, recipe: Recipe) -> Iterator[str]:
    config = recipe.config
    yield from _broken_rules(cell, recipe, config)
    yield from _layout_problems(cell, recipe)
    yield from _precision_problems(cell, config)
    yield from _release_problems(cell, recipe, config)
    kind = config.runtime.kind
    in_use = {"host": None, "venv": "requirements"}.get(kind, "image")
    layers = {"server": config.server, f"arms.{cell.arm_name}": cell.arm, "axes": cell.combination.layer}
    for name, runtime in _NEEDS_RUNTIME.items():
        for key, layer in layers.items():
            if name != in_use and name in layer.model_fields_set and not (in_use and getattr(layer, in_use)):
                yield f"{key}.{name} has no effect with runtime={kind}. Remove it, or use {runtime}."


def _precision_problems(cell: Cell, config: Config) -> Iterator[str]:
    """A name can mislead, so this is turned off as a rule is."""
    if _PRECISION_RULE in config.rules:
        return
    checkpoint, precision = cell.model.checkpoint, cell.model.precision
    for name in filter(None, (checkpoint, config.weights.get(checkpoint))):
        if contradicts(name, precision):
            yield (
                f"{name} would be labelled precision={precision}, but its name says "
                f"{precision_in_name(name)}. Correct the precision or, if the name is wrong, add "
                f"+rules.{_PRECISION_RULE}=null."
            )


def _release_problems(cell: Cell, recipe: Recipe, config: Config) -> Iterator[str]:
    if cell.router is None or _RELEASE_RULE in config.rules:
        return
    runtime = runtime_for(recipe.settings, config)
    if problem := cell.router.release_problem([*runtime.pins, runtime.image or ""]):
        yield f"{cell}: {problem} To try it anyway, add +rules.{_RELEASE_RULE}=null."


def _layout_problems(cell: Cell, recipe: Recipe) -> Iterator[str]:
    layout, gpus, gpus_per_node = cell.layout, _worker_gpus(recipe), cell.hardware.gpus_per_node
    where = f"{cell}" if cell.role == "aggregated" else f"{cell}, {cell.role}"
    if recipe.impossible:
        yield f"{where}: {recipe.impossible}."
    if gpus <= gpus_per_node:
        return
    if gpus % gpus_per_node:
        size = f"tp={gpus}" if gpus == layout.tp else f"a worker's count of GPUs ({gpus})"
        yield f"{where}: {size} spans nodes, so it must be a multiple of a node's {gpus_per_node} GPUs."
    try:
        recipe.engine.rank_flags(layout, Rendezvous(0, -(-gpus // gpus_per_node), "", 0))
    except ValueError as error:
        yield f"{where}: {error}."


def _broken_rules(cell: Cell, recipe: Recipe, config: Config) -> Iterator[str]:
    for name, rule in config.rules.items():
        if rule is None or not rule.when.holds(cell.facts) or (rule.unless and rule.unless.holds(cell.facts)):
            continue
        wanted = dict(recipe.engine.canonical(flag, value) for flag, value in rule.args.items())
        if all(_is(recipe.flags.get(flag), value) for flag, value in wanted.items()):
            sources = "".join(f" --{flag} comes from {recipe.origins[f'--{flag}'][-1]}." for flag in wanted)
            yield f"{cell}: {rule.reason}{sources} To try it anyway, add rules.{name}=null."


def _is(value: object, wanted: object) -> bool:
    return not isinstance(value, Formula) and as_word(value).lower() == as_word(wanted).lower()
