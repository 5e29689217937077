"""What tuning needs of a plan: servers that can be compared, a recipe to start from, and a budget."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

from sweep.columns.meaning import thin_percentiles
from sweep.config.run import Config
from sweep.config.schema import Axes
from sweep.core.errors import UsageError
from sweep.core.words import counted
from sweep.engines import get_engine
from sweep.model import Server, Work
from sweep.model.ids import digest
from sweep.plan.grid import Grid

MAX_CANDIDATES = 10_000
MAX_VALUES = 256  # of one axis; the model's memory grows with their square
_ONCE_A_REQUEST = ("ttft", "tpot", "e2el")  # a request gives many samples of ITL


def confirming_boots(budget: int) -> tuple[int, int]:
    """How many boots are kept for measuring the best recipe again, and how many for the starting one."""
    total = min(max(budget // 6, 3), 7, budget - 2)  # a choice takes two trials
    return total - total // 2, total // 2


def check_tuning_size(config: Config) -> None:
    """Refuses what is too large before its servers are planned, which would take minutes."""
    counts = {f"axes.{name}": len(values) for name, values in config.axes.choices.items()}
    combinations = prod(count for name, count in counts.items() if name not in config.only)
    for name, count in (counts | {"grid": len(config.rows)}).items():
        if count > MAX_VALUES:
            raise UsageError(
                f"tune.boots takes at most {MAX_VALUES} values in {name}, not {count:,}. Drop some."
            )
    if combinations > MAX_CANDIDATES:
        raise UsageError(f"tune.boots {_too_many(combinations)}")


def _too_many(servers: int) -> str:
    return f"chooses among at most {MAX_CANDIDATES:,} servers, not {servers:,}. Drop some values."


def tuning_candidates(grid: Grid, works: Sequence[Work]) -> tuple[Work, ...]:
    """The servers to choose from. The first is the starting recipe, which is added if the axes miss it."""
    _require_tunable(grid.config, works)
    start = _start_server(_without_axes(grid) or works)
    start = next((work for work in works if work.server.id == start.server.id), start)
    return (start, *(work for work in works if work is not start))


def same_candidates(works: Sequence[Work]) -> list[list[Work]]:
    """Groups the servers that have the same loads, and differ only in spelling out an engine's default."""
    groups: dict[object, list[Work]] = defaultdict(list)
    for work in works:
        loads = frozenset(digest(point.load.content) for point in work.points)
        groups[_without_defaults(work.server).recipe_id, loads].append(work)
    return list(groups.values())


def _without_defaults(server: Server) -> Server:
    members = tuple(map(_without_defaults, server.own_members))
    if not (server.is_worker and server.engine):
        return server
    flags = get_engine(server.engine).without_defaults(server.flags)
    if not members and len(flags) == len(server.flags):
        return server  # whose id is already worked out
    return replace(server, flags=flags, own_members=members)


def tuning_notes(works: Sequence[Work]) -> Iterator[str]:
    if repeated := len(works) - len(same_candidates(works)):
        yield (
            f"Tuning skips {counted(repeated, 'server')} whose only difference from another is "
            "a flag that is set to its default."
        )


def _require_tunable(config: Config, works: Sequence[Work]) -> None:
    points = [point for work in works for point in work.points]
    problems = {
        "measures speed, so it cannot be used with checks_only=true.": config.checks_only,
        "compares axes, not arms. Turn the arms into axes, or drop each with arms.NAME=null.": config.arms,
        "chooses its own repeats. Add repeats=1.": any(work.server.repeat for work in works),
        "tunes for one GPU type. Choose it with hardware=NAME.": len(config.hardware) > 1,
        "tunes for one workload. Choose it with workload=NAME, +only.isl=N and +only.osl=N.": (
            len({(point.workload, point.isl, point.osl, point.load.settings.file) for point in points}) > 1
        ),
        "runs evals on the server that it measures, and a fixed acceptance length garbles its answers. "
        "Add eval=null, and run the evals on best.yaml afterwards.": any(not work.points for work in works),
        "has only one server to choose from. Add an axis, such as +axes.args.max-num-seqs=[64,256].": (
            len(same_candidates(works)) < 2
        ),
        _too_many(len(works)): len(works) > MAX_CANDIDATES,
    }
    if problem := next((text for text, holds in problems.items() if holds), None):
        raise UsageError(f"tune.boots {problem}")
    most = max(point.load.num_requests for point in points)
    thin = thin_percentiles(dict.fromkeys(_ONCE_A_REQUEST, most))
    undecidable = [metric for metric in config.limits if metric in thin]
    if undecidable and not config.simulated:
        raise UsageError(
            f"tune.boots could find no winner, because no load has more than {most:,} requests, which is too "
            f"few to decide limits.{undecidable[0]}. Raise num_requests, or limit a lower percentile."
        )


def _without_axes(grid: Grid) -> Sequence[Work]:
    only = {name: values for name, values in grid.config.only.items() if not name.startswith("axes.")}
    plain = Grid(grid.config.model_copy(update={"axes": Axes(), "only": only}), grid.catalog, grid.refs)
    try:
        works = plain.works()
    except UsageError:  # the recipe is complete only with its axes
        return ()
    grid.origins = plain.origins | grid.origins
    return works


def _start_server(works: Sequence[Work]) -> Work:
    """A recipe has several servers if one of its flags is computed from the concurrency."""
    family = works[0].points[0].recipe_family_id
    servers = (work for work in works if work.points[0].recipe_family_id == family)
    return max(servers, key=lambda work: max(point.load.concurrency or 0 for point in work.points))
