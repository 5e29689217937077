"""What differs between two rows, and whether they were given the same work.

A row here is a stored point or eval, or the columns of a planned one.
"""

import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from sweep.analysis.rows import Row, distinct, speed_of
from sweep.core.command_line import flags_in
from sweep.core.redact import hide_argv, hide_values

Settings = dict[str, str]  # a flag that takes no value has an empty one

# The load settings that leave a server's work as it is. Any other changes it, even a new one.
_MAY_DIFFER = {
    "seed",  # another sample of the same prompts
    "prompt_salt",
    "sends_cache_salt",
    "headers",
    "client_processes",
    "sample_s",
    "tolerance",
    "limits",
    "goodput",
    "max_failed_fraction",
    "max_prompt_error",
}
_DEFINED_BY = {"request_goodput": "goodput"}  # a metric, and the setting that says what it counts
# These change from one point of a curve to the next.
ALONG_A_CURVE = {
    "load.concurrency",
    "load.request_rate",
    "load.trace_speed",
    "load.num_requests",
    "load.warmup_requests",
}

_PLANNED = (
    "model",
    "engine",
    "image",
    "source",
    "simulated",
    "spread_workers",
    "packed",
    "protocol",
    "floor",
)
_OBSERVED = (
    "runtime",
    "engine_commit",
    "engine_dirty",
    "engine_version",
    "engine_build",
    "gpu_name",
    "driver_version",
    "sweep_version",
)
_GPU_LIMITS = ("gpu_power_limit_w", "gpu_sm_clock_limit_mhz", "gpu_memory_clock_limit_mhz")


class Difference(NamedTuple):
    """A side has no value if the setting is not set, and several if its repeats differ."""

    name: str
    before: tuple[str, ...]
    after: tuple[str, ...]


def differences(before: Sequence[Row], after: Sequence[Row], also: Sequence[str] = ()) -> list[Difference]:
    """Secrets are hidden. `also` names further columns to look at."""
    planned = _differing([_planned(row, also) for row in before], [_planned(row, also) for row in after])
    observed = _differing(list(map(_observed, before)), list(map(_observed, after)))
    # A plan, a failed boot or an older release did not observe everything, and that is no difference.
    return planned + [one for one in observed if one.before and one.after]


def work_differences(before: Iterable[Row], after: Iterable[Row], metric: str | None = None) -> list[str]:
    """The load settings that gave the sides different work, or gave `metric` another meaning."""
    loads_before, loads_after = ({_load_at(row) for row in rows} for rows in (before, after))
    names = set[str]()
    for old_level, old_load in loads_before:
        for new_level, new_load in loads_after:
            old, new = _work(old_load, metric), _work(new_load, metric)
            differing = {name for name, _ in old ^ new}
            names |= differing if old_level == new_level else differing - ALONG_A_CURVE
    return sorted(names)


def work_of(row: Row, metric: str | None = None) -> frozenset[tuple[str, str]]:
    """Equal for two rows at one place in the grid if they have no `work_differences`."""
    return _work(row.get("load"), metric)


def _load_at(row: Row) -> tuple[object, str | None]:
    speed = speed_of(row) if row.get("search") else None  # only a search makes a curve of speeds
    return (row.get("concurrency"), row.get("request_rate"), speed), row.get("load")


@cache
def _work(load: str | None, metric: str | None) -> frozenset[tuple[str, str]]:
    ignored = {f"load.{name}" for name in _MAY_DIFFER if name != _DEFINED_BY.get(metric or "")}
    return frozenset(item for item in _load_settings(load).items() if item[0] not in ignored)


def _differing(before: Sequence[Settings], after: Sequence[Settings]) -> list[Difference]:
    def values(name: str, side: Sequence[Settings]) -> tuple[str, ...]:
        return tuple(sorted({settings[name] for settings in side if name in settings}))

    names = distinct(name for settings in (*before, *after) for name in settings)
    found = [Difference(name, values(name, before), values(name, after)) for name in names]
    return [one for one in found if one.before != one.after]


def _planned(row: Row, also: Sequence[str]) -> Settings:
    settings = process_settings(row) | _columns(row, (*_PLANNED, *also))
    if row.get("requirements"):
        settings["requirements"] = shlex.join(hide_argv(row["requirements"]))
    settings |= {f"the file of --{flag}": digest for flag, digest in (row.get("files") or {}).items()}
    return settings | _load_settings(row.get("load"))


def _observed(row: Row) -> Settings:
    settings = _columns(row, _OBSERVED)
    settings |= {f"revision of {name}": commit for name, commit in (row.get("revisions") or {}).items()}
    return settings | {
        name: ", ".join(map(str, distinct(row[name]))) for name in _GPU_LIMITS if row.get(name)
    }


def _columns(row: Row, names: Iterable[str]) -> Settings:
    return {name: str(hide_values(row[name])) for name in names if row.get(name)}


def process_settings(row: Row) -> Settings:
    """Flags and variables. Those of a prefill worker, a decode worker or a router follow their role."""
    with_roles = [worker for worker in row.get("workers") or () if worker["role"] != "aggregated"]
    settings = {} if with_roles else _process("", row.get("argv"), row.get("env"))
    for worker in with_roles:
        settings |= _process(f"{worker['role']} ", worker["argv"], worker["env"])
        if worker["image"] and worker["image"] != row.get("image"):
            settings[f"{worker['role']} image"] = worker["image"]
    return settings | _process("router ", row.get("router_argv"), row.get("router_env"))


def _process(role: str, argv: Sequence[str] | None, env: Mapping[str, str] | None) -> Settings:
    flags = {f"{role}{flag}": shlex.join(words) for flag, words in flags_in(hide_argv(argv or [])).items()}
    return flags | {f"{role}env {name}": shlex.quote(text) for name, text in hide_values(env or {}).items()}


def _load_settings(load: str | None) -> Settings:
    stored = hide_values(json.loads(load or "{}"))
    return {
        f"load.{name}": json.dumps(item, ensure_ascii=False, sort_keys=True) for name, item in stored.items()
    }
