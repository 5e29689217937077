"""Which saved rows a run takes up again, which it replaces and why, and which go into the current tables."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from sweep.analysis.limits import lacks_burst_figures
from sweep.analysis.rows import passed_eval
from sweep.analysis.settings import ALONG_A_CURVE, differences
from sweep.analysis.validity import is_spoiled
from sweep.config.run import Config
from sweep.core.errors import Fault, Status
from sweep.core.words import counted, some
from sweep.model import PlannedEval, Point
from sweep.store.files import Row
from sweep.store.results import Place, newest_in_each_place


def skip_reason(
    row: Row, item: Point | PlannedEval, builds: Collection[str], only_from: str | None
) -> str | None:
    """Why a row says nothing about this server. An older row may still do.

    This and `rerun_reason` end the sentence "Measuring it again, because".
    """
    status = Status(row["status"])
    if only_from and row.get("boot_id") != only_from:
        return "the endpoint may have changed since"
    if status.fault and status.fault is not Fault.RECIPE:
        return f"{status} was a fault of the {status.fault.name.lower()}"
    if builds and row.get("engine_build") not in builds:
        return (
            f"the engine's build changed from {row.get('engine_build')} to {' or '.join(sorted(set(builds)))}"
        )
    if item.server.url and status is Status.PROBE_FAILED:  # a wrong key, say; no boot is at stake
        return "the endpoint refused the test request"
    return None


def rerun_reason(row: Row, config: Config) -> str | None:
    """Why this run wants a new row, though the saved one is the server's."""
    if config.retry_failed and row["status"] != Status.OK:
        return "retry_failed is set"
    if "point_id" not in row:
        return None
    if is_spoiled(row):
        return "the saved row is not valid"
    if lacks_burst_figures(row, config.limits):
        return "the saved row has no latencies without the opening burst"
    for name in (*config.limits, *config.verdict.metrics):
        if row.get(name) is None and row.get(name.replace("p95", "p90")) is not None:
            return f"the saved row has no {name}"
    return None


def current_rows(
    planned: Sequence[Point | PlannedEval], done: Mapping[str, Row], stored: Iterable[Row], simulated: bool
) -> list[Row]:
    """The rows of earlier runs that this plan does not replace, followed by the plan's own rows."""
    own = [done[item.id] for item in planned if item.id in done]
    ids = {item.id for item in planned}
    others = [
        row
        for row in stored
        if row["simulated"] == simulated and (row.get("point_id") or row["check_id"]) not in ids
    ]
    others = _without_earlier_starts(others, done.values())
    if not others:
        return own
    places = (place for item in planned for place in places_of(item))
    return [*newest_in_each_place(others, places, (done.get(i.id) or i.columns() for i in planned)), *own]


def _without_earlier_starts(rows: list[Row], own: Iterable[Row]) -> list[Row]:
    """An endpoint that is known to have restarted is another server, and nothing that it did before holds."""
    starts = {row["recipe_id"]: start for row in own if (start := _known_start(row))}
    return [row for row in rows if starts.get(row["recipe_id"]) in (None, row.get("endpoint_id"))]


def _known_start(row: Row) -> str | None:
    return None if row.get("endpoint_id") == row.get("boot_id") else row.get("endpoint_id")


def vouched_for(row: Row) -> set[str]:
    """The `recipe_id` of each server that an eval passes or fails."""
    return {row["vouches_for"], *(row.get("also_vouches_for") or ())}


def with_checks_passed(points: Iterable[Row], evals: Iterable[Row], worse: Iterable[str] = ()) -> list[Row]:
    """`worse` names the recipes that fail an eval by comparison with another."""
    by_server = defaultdict(list)
    for row in evals:
        for recipe in vouched_for(row):
            by_server[recipe, row.get("endpoint_id")].append(row)
    passed = {server: _checks_passed(rows) for server, rows in by_server.items()}
    passed |= {(recipe, None): False for recipe in worse}
    return [row | {"checks_passed": passed.get((row["recipe_id"], row.get("endpoint_id")))} for row in points]


def _checks_passed(evals: Sequence[Row]) -> bool | None:
    """An eval that could not be run, or that has no pass mark, neither passes nor fails its server."""
    statuses = {row["status"] for row in evals}
    if Status.CHECK_FAILED in statuses:
        return False
    return True if statuses == {Status.OK} and any(map(passed_eval, evals)) else None


def places_of(item: Point | PlannedEval) -> Iterator[Place]:
    """The places that an item fills. A search fills its whole series, so no older step can remain."""
    name = item.series_id if isinstance(item, Point) and item.search else item.cell_id
    return ((name, item.server.repeat, arm) for arm in item.arms)


class Replacements:
    """`current` holds the points and evals that were current when the run began."""

    def __init__(self, current: Iterable[Row]) -> None:
        self._holders = {
            (name, row["repeat"], arm): row
            for row in current
            for name in (row["cell_id"], row.get("series_id"))
            for arm in row["arms"]
        }
        self._reasons: dict[str, tuple[str, str]] = {}

    def expect(self, item: Point | PlannedEval, reason: str | None = None) -> None:
        """Notes that an item will be measured. Unless a reason is given, it is whatever has changed."""
        if reason is None:
            held = (self._holders[place] for place in places_of(item) if place in self._holders)
            if (earlier := next(held, None)) is None:
                return
            reason = _what_changed(earlier, item.columns())
        if reason:
            self._reasons[item.id] = ("point" if isinstance(item, Point) else "eval", reason)

    def lines(self) -> Iterator[str]:
        for (noun, reason), count in Counter(self._reasons.values()).items():
            yield f"Measuring {counted(count, noun)} again, because {reason}."


def _what_changed(earlier: Row, planned: Row) -> str:
    """Empty for the next point of a search that only goes on. Values may be long, so only names are shown."""
    found = differences([earlier], [planned])
    if planned.get("search") and earlier["cell_id"] != planned["cell_id"]:
        found = [one for one in found if one.name not in ALONG_A_CURVE]
        if not found:
            return ""
    return f"{some([one.name for one in found]) or 'a setting or a file'} changed"
