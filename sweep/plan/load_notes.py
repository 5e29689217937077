"""Names the load settings that were given and do nothing, and says why."""

from collections.abc import Iterable, Iterator

from sweep.config.load_settings import EXACT_COUNTS
from sweep.config.run import Config
from sweep.config.written import Written
from sweep.plan.cells import Cell

_SHORT_KEYS = ("isl", "osl", "num_requests", "warmup_requests")  # these can be given without `load.`
Reasons = dict[str, str]


def unused_load_settings(cells: Iterable[Cell], config: Config, written: Written) -> Iterator[str]:
    """A setting that suits only some of the rows or workloads is no mistake, unless another overrides it."""
    notes: dict[str, None] = {}
    unsuited: dict[str, str] = {}
    used = set()
    for cell in {(cell.workload, cell.row_name): cell for cell in cells}.values():
        in_workload = {key: f"workload.{cell.workload}.{key}" for key in cell.load.given()}
        given = {key: name for key, name in in_workload.items() if name in written}
        given |= {key: f"load.{key}" for key in (*cell.row.load.given(), *config.load.given())}
        overridden = {key: why for key, why in _overridden(cell, config).items() if key in given}
        notes |= dict.fromkeys(f"{given[key]} does nothing {why}" for key, why in overridden.items())
        given |= {key: key for key in ("isl", "osl") if getattr(config, key)}
        reasons = _unsuited(cell, config)
        unsuited |= {name: reasons[key] for key, name in given.items() if key in reasons}
        used |= {name for key, name in given.items() if key not in reasons}
    yield from notes
    yield from (f"{name} does nothing, because {why}." for name, why in unsuited.items() if name not in used)


def _overridden(cell: Cell, config: Config) -> Reasons:
    reasons = {
        key: f"where {key} is also given. To change every row, set {key} in its place."
        for key in _SHORT_KEYS
        if getattr(cell.swept, key) is not None
    }
    for per_user, exact in EXACT_COUNTS.items():
        if getattr(cell.load, exact) is not None:
            reasons[per_user] = f"where {exact} gives the exact number."
    if not config.simulated:
        return reasons
    sizes = (*EXACT_COUNTS, *EXACT_COUNTS.values())
    return reasons | dict.fromkeys(sizes, "in a rehearsal, which sends only a few requests.")


def _unsuited(cell: Cell, config: Config) -> Reasons:
    load, swept = cell.load, cell.swept
    is_trace, is_sessions = load.prompts == "trace", load.prompts == "sessions"
    on_trace_clock = is_trace and load.pace == "trace"
    no_users = on_trace_clock or not swept.concurrency
    cases = [
        ("isl input_bounds", load.prompts != "random", "the file gives the prompts"),
        ("osl output_bounds", is_trace, "the trace gives the lengths of the replies"),
        ("shared_prefixes", not load.shared_prefix_fraction, "load.shared_prefix_fraction is 0"),
        ("shared_prefix_fraction shared_prefixes", load.prompts != "random", "the file gives the prompts"),
        ("requests_per_user", no_users, "an open loop with no concurrency has no users"),
        ("requests_per_user", load.duration_s, "load.duration_s ends each point"),
        (
            "requests_per_user warmups_per_user",
            load.measure == "steady",
            "load.measure=steady sets the counts",
        ),
        ("arrival", not swept.request_rate, "there is no request_rate"),
        ("speed", load.pace != "trace" or not (is_trace or is_sessions), "no trace is sent at its own pace"),
        ("pace trace_block_tokens", not (is_trace or is_sessions), "the workload is not a trace"),
        ("trace_block_tokens", is_sessions, "each session states its own block size"),
        ("requests_per_user", is_sessions, "the sessions give the number of calls"),
        ("client_processes", is_sessions, "one process plays all the sessions"),
        (
            "start_within max_idle_s max_session_idle_s session_headers",
            not is_sessions,
            "no sessions are played",
        ),
        ("image_size", not load.images, "load.images is 0"),
        (
            "client_processes running_usage max_prompt_error sample_s",
            config.loadgen != "builtin",
            f"loadgen={config.loadgen} has no such setting",
        ),
    ]
    return {key: why for keys, holds, why in cases if holds for key in keys.split()}
