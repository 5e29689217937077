"""Builds the `Server` that a recipe gives at one concurrency."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from sweep.config.formula import work_out
from sweep.config.run import ENDPOINT, URL_NOT_GIVEN, Config
from sweep.config.schema import MAX_GPUS
from sweep.core.errors import UsageError
from sweep.core.paths import absolute
from sweep.engines.base import as_mapping, as_word
from sweep.model.server import Runtime, RuntimeKind, Server
from sweep.plan.cells import Cell
from sweep.plan.engine_files import config_flags, engine_files
from sweep.plan.precision import served_precision
from sweep.plan.recipe import Recipe


def server_for(cell: Cell, recipe: Recipe, concurrency: int | None, config: Config) -> Server:
    engine, layout, gpus_per_node = recipe.engine, cell.layout, cell.hardware.gpus_per_node
    variables = _variables(cell, recipe, concurrency)
    gpus = variables["gpus"]
    folders = {name: _folder(f"weights.{name}", folder) for name, folder in config.weights.items()}

    def flags_at(draft_tokens: int) -> dict[str, Any]:
        flags = work_out(recipe.flags, variables | {"draft_tokens": draft_tokens})
        return {name: _with_folders(name, value, folders) for name, value in flags.items()}

    flags, runtime = flags_at(0), runtime_for(recipe.settings, config)
    files = tuple(engine_files(engine, flags, runtime))
    in_config = config_flags(engine, files)
    try:
        speculation = engine.speculation(in_config | flags)
    except (TypeError, ValueError):
        raise UsageError(f"{cell}: its number of speculative tokens should be a whole number.") from None
    variables["draft_tokens"] = speculation.draft_tokens if speculation else 0
    if speculation:
        flags = flags_at(speculation.draft_tokens)
    in_effect = in_config | flags
    env = {name: as_word(value) for name, value in work_out(recipe.env, variables).items()}

    checkpoint = folders.get(cell.model.checkpoint) or _name_or_folder(cell.model.checkpoint)
    tokenizer = _name_or_folder(
        config.tokenizer or _first(in_effect.get(engine.tokenizer_flag)) or checkpoint
    )
    command = cell.router.worker_command(engine) if cell.router else engine.command
    return Server(
        model=cell.model.checkpoint,
        tokenizer=tokenizer,
        served_name=_first(in_effect.get("served-model-name")) or checkpoint,
        engine=engine.name,
        precision=served_precision(cell.model.precision, in_effect),
        hardware=cell.hardware.name,
        cpu_architecture=cell.hardware.cpu_architecture,
        layout=layout,
        gpus=gpus,
        nodes=-(-gpus // gpus_per_node) if gpus else 1,
        gpus_per_node=gpus_per_node,
        role=cell.role,
        router=cell.router_name if cell.router else None,
        program=recipe.settings.get("command", command),
        checkpoint=checkpoint,
        flags=flags,
        spellings=recipe.spellings,
        env=env,
        runtime=runtime,
        files=files,
        simulated=config.simulated,
        axes=cell.combination.shown_for(is_split=cell.row.prefill is not None),
        draft_checkpoint=speculation.draft_model if speculation else None,
        revision=flags.get("revision"),
        context=engine.context(in_effect) or cell.model.context,
        prefix_cache=engine.has_prefix_cache(in_effect),
        speculative=speculation is not None,
        api_key=_first(in_effect.get("api-key")) or env.get(f"{engine.name.upper()}_API_KEY"),
    )


def service_for(
    cell: Cell, recipe: Recipe, concurrency: int | None, config: Config, worker: Server
) -> Server:
    """The router, or its discovery service. Neither takes a GPU."""
    assert cell.router
    is_router, settings = cell.role == "router", recipe.settings
    variables = _variables(cell, recipe, concurrency) | {"draft_tokens": 0}
    # Without a runtime of its own, a router runs beside the engine, and a discovery service is the node's.
    runtime = worker.runtime if is_router else Runtime()
    if settings.get("image") and worker.runtime.in_container:
        runtime = runtime_for(settings, config)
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
    )


def worker_gpus(cell: Cell, recipe: Recipe) -> int:
    """The GPUs of one worker. Context parallelism is a flag of the recipe, and may multiply them."""
    flag = recipe.engine.context_parallel_flag
    factor = str(work_out(recipe.flags.get(flag, 1), vars(cell.layout)))
    if not (factor.isdecimal() and 0 < int(factor) <= MAX_GPUS):
        raise UsageError(f"{cell}: --{flag} should be a whole number from 1 to {MAX_GPUS}, not {factor}.")
    return cell.layout.gpus * int(factor) if cell.hardware.gpus_per_node else 0


def _variables(cell: Cell, recipe: Recipe, concurrency: int | None) -> dict[str, int]:
    variables = {name: cell.facts[name] for name in ("isl", "osl", "tp", "ep", "pp", "dp")}
    variables["gpus"] = worker_gpus(cell, recipe)
    if concurrency is not None:
        variables["concurrency"] = concurrency
    elif recipe.depends_on("concurrency"):
        raise UsageError(f"{cell}: its recipe uses $(concurrency), but this load has no concurrency.")
    return variables


def endpoint_server(cell: Cell, recipe: Recipe, config: Config) -> Server:
    """A server that is already running. The recipe is used only to install an engine's client."""
    if config.url == URL_NOT_GIVEN:
        raise UsageError("Give the server's address as url=http://HOST:PORT.")
    if config.server.args or config.server.env or len(config.arms) > 0:
        raise UsageError("url= starts no server, so server.args, server.env and arms cannot be used with it.")
    if config.axes.choices:
        raise UsageError("url= starts no server, so axes cannot be used with it.")
    tokenizer = _name_or_folder(config.tokenizer or "")
    return Server(
        model=config.served_model or config.tokenizer or "",
        tokenizer=tokenizer,
        served_name=config.served_model,
        hardware=None if cell.hardware.name == ENDPOINT else cell.hardware.name,
        gpus=config.gpus,
        runtime=runtime_for(recipe.settings, config),
        url=config.url,
        api_key=config.key_to_send,
        api_key_env=config.api_key_env,
        headers=cell.load.sent_headers,
    )


def runtime_for(settings: dict[str, Any], config: Config, kind: RuntimeKind | None = None) -> Runtime:
    """Keeps only the settings that the chosen runtime uses, so that the others do not affect any id."""
    kind, packages = kind or config.runtime.kind, settings.get("packages", ())
    source = _folder("source", settings["source"]) if "source" in settings else None
    if kind == "host":
        return Runtime(source=source, packages=packages)
    needed = "requirements" if kind == "venv" else "image"
    if not settings.get(needed):
        raise UsageError(f"runtime={kind} needs server.{needed}, and no recipe sets it for this server.")
    if kind == "venv":
        names = ("requirements", "bare_requirements", "skip_packages")
        return Runtime(
            kind, source=source, packages=packages, **{name: settings.get(name, ()) for name in names}
        )
    mounts = tuple(_mount(mount) for mount in settings.get("mounts", ()))
    options = config.runtime.options
    return Runtime(kind, settings["image"], source=source, packages=packages, mounts=mounts, options=options)


def _mount(mount: str) -> str:
    outside, colon, inside = mount.partition(":")
    outside = _folder("mounts", outside)
    return f"{outside}:{inside if colon else outside}"


def _folder(key: str, path: str) -> str:
    """Makes the path absolute, as the server starts in another folder. It need not exist on this machine."""
    if not path:
        raise UsageError(f"{key} should be a folder.")
    return str(absolute(path))


def _name_or_folder(name: str) -> str:
    return _folder(name, name) if name.startswith((".", "~")) or (name and Path(name).exists()) else name


def _with_folders(flag: str, value: Any, folders: dict[str, str]) -> Any:
    """Replaces each hub name that `weights` maps to a folder, also inside a JSON flag."""
    if not folders or flag == "served-model-name":
        return value
    if (mapping := as_mapping(value)) is not None:
        return {key: _with_folders(key, item, folders) for key, item in mapping.items()}
    return folders.get(value, value) if isinstance(value, str) else value


def _first(value: Any) -> str | None:
    return as_word(value[0] if isinstance(value, list) else value) if value else None
