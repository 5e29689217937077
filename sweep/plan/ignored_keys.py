"""Finds the keys of a whole run that do not apply to its kind of server, runtime or cluster."""

from collections.abc import Iterator, Sequence

from sweep.config.run import ENDPOINT, Config
from sweep.config.schema import Sizes
from sweep.config.written import Written
from sweep.model import Work

_ENDPOINT_KEYS = ("gpus", "api_key", "api_key_env", "served_model")
_BOOT_KEYS = (
    "exclusive",
    "cluster",
    "engine",
    "router",
    *(f"timeouts.{t}_s" for t in ("boot", "flush", "drain", "stop")),
)
_LAYOUT_KEYS = (*Sizes.model_fields, "prefill", "decode")


def ignored_keys(config: Config, works: Sequence[Work], written: Written) -> Iterator[str]:
    yield from _several_choices(config, written)
    for key, reason in _ignored_on_the_command_line(config):
        if written.is_typed(key):
            yield f"{key} does nothing, because {reason}."
    for key, reason in _ignored(config):
        if key in written:
            yield f"{key} does nothing, because {reason}."
    if "eval" in written:
        yield from _evals_that_run_nowhere(config, works)


def _evals_that_run_nowhere(config: Config, works: Sequence[Work]) -> Iterator[str]:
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


def _ignored_on_the_command_line(config: Config) -> Iterator[tuple[str, str]]:
    """A file may set these for other runs, such as the real run of what is now rehearsed."""
    if config.cluster.kind != "ray":
        yield from ((f"cluster.{name}", "it needs cluster=ray") for name in ("address", "nodes"))
    if not config.tune.boots:
        yield from ((key, "it needs tune.boots") for key in ("tune.seed", "tune.parallel"))
    if not config.profile.seconds:
        yield from ((key, "it needs profile.seconds") for key in ("profile.after_s", "profile.tool"))
    if not config.simulated:
        yield "cluster.virtual_nodes", "it needs cluster=rehearsal or simulate=true"
    elif config.loadgen != "builtin":
        yield "loadgen", "a simulated run always uses the built-in load generator"
    if config.runtime.kind in ("host", "venv"):
        yield from ((key, "it needs a container runtime") for key in ("runtime.options", "refresh_images"))


def _ignored(config: Config) -> Iterator[tuple[str, str]]:
    if ENDPOINT not in config.model:
        yield from ((key, "it describes a server that is given as url=") for key in _ENDPOINT_KEYS)
    if config.url:
        layouts = [f"grid.{row}.{name}" for row in config.rows for name in _LAYOUT_KEYS]
        runtime = ["runtime"] if config.loadgen == "builtin" else []
        yield from ((key, "url= starts no server") for key in (*_BOOT_KEYS, *layouts, *runtime))
    for name, settings in config.eval.items():
        yield from ((f"eval.{name}.{key}", reason) for key, reason in settings.unused_keys.items())
