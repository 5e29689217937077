"""The sentences that name the best server for each workload."""

from collections.abc import Sequence

from sweep.analysis.best import Ranking, rankings
from sweep.analysis.frontier import dots_of, frontier, frontier_axes
from sweep.analysis.limits import Meets, check_limits
from sweep.analysis.names import Names, load_name
from sweep.analysis.rows import average, run_of
from sweep.columns import PointRow
from sweep.columns.meaning import metric_of
from sweep.core.words import counted
from sweep.report.formatting import rounded
from sweep.report.marks import exclusion, tally_of, troubles
from sweep.store.results import Results

_MAX_WORKLOADS = 6


def best_lines(results: Results, names: Names) -> list[str]:
    """With limits, the most throughput within them. Without, the two ends of the frontier."""
    found, lines = rankings(results.points, results.run.limits), []
    for ranking in found[:_MAX_WORKLOADS]:
        if results.run.limits:
            line = f"Best within the limits for {ranking.workload}: {_winner(ranking, names)}."
        else:
            line = f"Best for {ranking.workload}: {_winner(ranking, names)}{_per_user(ranking, names)}."
        lines.append(f"{line} {left_out_of(ranking)}".rstrip())
    if lines and len(results.run.arms) > 1:
        lines[0] += " This ranks the means. Only a verdict says whether one arm really beats another."
    if others := len(found) - len(lines):
        lines.append(f"These lines leave out {counted(others, 'more workload')}, which the charts show.")
    return lines


def throughput_unit(metric: str) -> str:
    tokens = metric.partition("_")[0]
    return f"{tokens} tok/s per GPU" if metric.endswith("_per_gpu") else f"{tokens} tok/s"


def at_its_peak(server: str, rows: Sequence[PointRow]) -> str:
    asides = "; ".join(filter(None, [run_of(rows[0]), *troubles(rows)]))
    return f"{server} at {load_name(rows[0])}" + (f" ({asides})" if asides else "")


def left_out_of(ranking: Ranking) -> str:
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
    name = at_its_peak(names.server_and_arm(winner.peak), winner.peak)
    return f"{name}, with {rounded(winner.score)} {throughput_unit(ranking.metric)}"


def _per_user(ranking: Ranking, names: Names) -> str:
    points = ranking.points
    interactivity, metric = frontier_axes(points)
    if not (ranking.winner and (speed := average(ranking.winner.peak, interactivity))):
        return ""
    text, fastest = f" at {rounded(speed)} tok/s/user", frontier(dots_of(points, interactivity, metric))[0]
    if fastest.x > speed:
        name = at_its_peak(names.server_and_arm(fastest.rows), fastest.rows)
        text += f". Fastest for each user: {name}, with {rounded(fastest.x)} tok/s"
    return text
