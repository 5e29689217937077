"""The best server for each workload, in a sentence and as a ranking within the user's limits."""

from collections.abc import Sequence

from sweep.analysis.best import Entry, Ranking, rankings
from sweep.analysis.capacity import Capacity, cost_of_a_million
from sweep.analysis.frontier import dots_of, frontier, frontier_axes
from sweep.analysis.limits import Meets, check_limits
from sweep.analysis.names import Names, load_name
from sweep.analysis.rows import average, failed_an_eval, run_of
from sweep.columns import PointRow
from sweep.columns.meaning import metric_of
from sweep.core.status import Status
from sweep.core.words import counted
from sweep.report.document import Alert, Numeric, Record, ReportSection, Table, note_of
from sweep.report.formatting import (
    FAILED_EVAL,
    JUDGED_NOTE,
    SEE_WARNINGS,
    exclusion,
    figures,
    rounded,
    tally_of,
    troubles,
    warned,
)
from sweep.store.results import Results, RunInfo

_MAX_WORKLOADS = 6
_COSTS = {
    "Cost, 1M output tokens": "output_throughput_per_gpu",
    "Cost, 1M tokens in and out": "total_token_throughput_per_gpu",
}


def best_lines(results: Results, names: Names) -> list[str]:
    """With limits, the most throughput within them. Without, the two ends of the frontier."""
    found, lines = rankings(results.points, results.run.limits), []
    for ranking in found[:_MAX_WORKLOADS]:
        if results.run.limits:
            line = f"Best within the limits for {ranking.workload}: {_winner(ranking, names)}."
        else:
            line = f"Best for {ranking.workload}: {_winner(ranking, names)}{_per_user(ranking, names)}."
        lines.append(f"{line} {left_out_line(ranking)}".rstrip())
    if lines and len(results.run.arms) > 1:
        lines[0] += " This ranks the means. Only a verdict says whether one arm really beats another."
    if others := len(found) - len(lines):
        lines.append(f"These lines leave out {counted(others, 'more workload')}, which the charts show.")
    return lines


def throughput_unit(metric: str) -> str:
    tokens = metric.partition("_")[0]
    return f"{tokens} tok/s per GPU" if metric.endswith("_per_gpu") else f"{tokens} tok/s"


def peak_name(server: str, rows: Sequence[PointRow]) -> str:
    asides = "; ".join(filter(None, [run_of(rows[0]), *troubles(rows)]))
    return f"{server} at {load_name(rows[0])}" + (f" ({asides})" if asides else "")


def left_out_line(ranking: Ranking) -> str:
    """A sentence on the points that could not compete, and so might have changed the answer."""
    limits, to_beat = ranking.entries[0].capacity.limits, ranking.winner and ranking.winner.score

    def reason(row: PointRow) -> str | None:
        could_win = (metric_of(row, ranking.metric) or 0) > (to_beat or 0)
        is_open = could_win and check_limits(row, limits).answer is Meets.UNDECIDED
        return exclusion(row) or ("undecided" if is_open else None)

    left_out = tally_of(map(reason, ranking.points))
    return left_out and f"Points left out: {left_out}."


def _winner(ranking: Ranking, names: Names) -> str:
    if not (winner := ranking.winner):
        return "not known" if any(entry.capacity.undecided for entry in ranking.entries) else "none"
    name = peak_name(names.server_and_arm(winner.peak), winner.peak)
    return f"{name}, with {rounded(winner.score)} {throughput_unit(ranking.metric)}"


def _per_user(ranking: Ranking, names: Names) -> str:
    points = ranking.points
    interactivity, metric = frontier_axes(points)
    if not (ranking.winner and (speed := average(ranking.winner.peak, interactivity))):
        return ""
    text, fastest = f" at {rounded(speed)} tok/s/user", frontier(dots_of(points, interactivity, metric))[0]
    if fastest.x > speed:
        name = peak_name(names.server_and_arm(fastest.rows), fastest.rows)
        text += f". Fastest for each user: {name}, with {rounded(fastest.x)} tok/s"
    return text


def ranking_section(results: Results, names: Names) -> ReportSection:
    run = results.run
    found = rankings(results.points, run.limits, run.tuning) if run.limits else []
    entries = [entry for ranking in found for entry in ranking.entries]
    limits = "; ".join(f"{column} at most {limit:,g}" for column, limit in run.limits.items())
    notes = [f"Limits: {limits}."]
    if not any(entry.capacity.highest or entry.capacity.undecided for entry in entries):
        notes.append("No load that was tried meets the limits on any server.")
    peaks = [row for entry in entries for row in entry.peak]
    if any(figure.is_judged for figure in figures(run.limits, peaks, run.limits)):
        notes.append(JUDGED_NOTE)
    if prices := ", ".join(f"{gpu_type} {price:g}" for gpu_type, price in run.gpu_hour_price.items()):
        notes.append(f"Costs assume fully used GPUs, at these prices for a GPU-hour: {prices}.")
    return ReportSection("Within the limits", notes, [_table(ranking, run, names) for ranking in found])


def _table(ranking: Ranking, run: RunInfo, names: Names) -> Table:
    peaks = [row for entry in ranking.entries for row in entry.peak]
    columns = figures([ranking.metric, *run.limits], peaks, run.limits)

    def record(rank: int, entry: Entry) -> Record:
        first, peak = entry.rows[0], entry.peak
        price = run.gpu_hour_price.get(first["hardware"] or "")
        return {
            "Rank": Numeric(rank) if peak and ranking.winner else None,
            "Server": names.server(entry.rows),
            "Run": run_of(first),
            "Arm": names.arm(first),
            "Highest load": _highest_load(entry.capacity),
            "Fastest at": load_name(first) if peak and peak != entry.capacity.highest else None,
            **{figure.title: Numeric(figure.text(peak)) for figure in columns},
            **{
                title: Numeric(rounded(cost_of_a_million(price, average(peak, metric))))
                for title, metric in _COSTS.items()
            },
            "Note": _note(entry, ranking.winner),
        }

    records = [record(rank, entry) for rank, entry in enumerate(ranking.entries, 1)]
    return Table.of(ranking.workload, records, about=[entry.capacity.tried for entry in ranking.entries])


def _highest_load(capacity: Capacity) -> str:
    if capacity.highest:
        load = load_name(capacity.highest[0])
        return f"at least {load}" if capacity.undecided else load
    if capacity.undecided:
        return "not known"
    lightest = capacity.levels[0].rows[0]
    has_lighter_loads = lightest["request_rate"] or (lightest["concurrency"] or 0) > 1
    was_loaded = lightest["status"] == Status.OK or lightest["started_at"]
    if has_lighter_loads and was_loaded and not failed_an_eval(lightest):
        return f"below {load_name(lightest)}, if any"
    return "none"


def _note(entry: Entry, winner: Entry | None) -> str:
    notes = [_bound_note(entry.capacity)]
    if winner and (entry.score or 0) > (winner.score or 0):
        notes.append("not confirmed by further boots")
    if warned(*entry.capacity.deciding):
        notes.append(SEE_WARNINGS)
    return note_of(notes)


def _bound_note(capacity: Capacity) -> str:
    if failed_an_eval(*capacity.tried):
        return FAILED_EVAL
    if not (level := capacity.next_level):
        return "no heavier load was tried"
    load = load_name(level.rows[0])
    if capacity.undecided:
        return Alert(f"undecided at {load}, where {level.check.reason}")
    missed = f"missed at {load}, where {level.check.reason}"
    return missed if capacity.highest else f"{missed}; no lighter load was tried"
