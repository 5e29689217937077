"""Which server is best: in a sentence, as a ranking within the user's limits, and as tuning found it."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from sweep.analysis.best import (
    Contrast,
    Entry,
    Ranking,
    Value,
    dots_of,
    effects,
    frontier,
    frontier_axes,
    rankings,
)
from sweep.analysis.limits import Capacity, Meets, check_limits, cost_per_million_tokens
from sweep.analysis.names import Names, load_name
from sweep.analysis.rows import average, failed_an_eval, is_open_loop, passed_eval, run_of
from sweep.analysis.statistics import ERROR_RATE, SINGLE_RUN_THRESHOLD, unpaired
from sweep.columns import PointRow
from sweep.columns.meaning import metric_of
from sweep.columns.tuning import Finalist, TuningOutcome
from sweep.core.errors import Status
from sweep.core.words import counted, some
from sweep.report.commands import start_script
from sweep.report.document import Alert, Numeric, Record, ReportSection, Table, note_of
from sweep.report.formatting import (
    FAILED_EVAL,
    JUDGED_NOTE,
    SEE_WARNINGS,
    exclusion,
    figures,
    percent,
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
_MAX_CONTRASTS = 3  # of one setting


def best_lines(results: Results, names: Names) -> list[str]:
    """With limits, the most throughput within them. Without, the two ends of the frontier."""
    found, lines = rankings(results.points, results.run.limits), []
    for ranking in found[:_MAX_WORKLOADS]:
        if results.run.limits:
            line = f"Best within the limits for {ranking.workload}: {_winner(ranking, names)}."
        else:
            line = f"Best for {ranking.workload}: {_winner(ranking, names)}{_per_user(ranking, names)}."
        lines.append(f"{line} {_left_out_line(ranking)}".rstrip())
    if lines and len(results.run.arms) > 1:
        lines[0] += " This ranks the means. Only a verdict says whether one arm really beats another."
    if others := len(found) - len(lines):
        lines.append(f"These lines leave out {counted(others, 'more workload')}, which the charts show.")
    return lines


def _throughput_unit(metric: str) -> str:
    tokens = metric.partition("_")[0]
    return f"{tokens} tok/s per GPU" if metric.endswith("_per_gpu") else f"{tokens} tok/s"


def _peak_name(server: str, rows: Sequence[PointRow]) -> str:
    asides = "; ".join(filter(None, [run_of(rows[0]), *troubles(rows)]))
    return f"{server} at {load_name(rows[0])}" + (f" ({asides})" if asides else "")


def _left_out_line(ranking: Ranking) -> str:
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
    name = _peak_name(names.server_and_arm(winner.peak), winner.peak)
    return f"{name}, with {rounded(winner.score)} {_throughput_unit(ranking.metric)}"


def _per_user(ranking: Ranking, names: Names) -> str:
    points = ranking.points
    interactivity, metric = frontier_axes(points)
    if not (ranking.winner and (speed := average(ranking.winner.peak, interactivity))):
        return ""
    text, fastest = f" at {rounded(speed)} tok/s/user", frontier(dots_of(points, interactivity, metric))[0]
    if fastest.x > speed:
        name = _peak_name(names.server_and_arm(fastest.rows), fastest.rows)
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
    columns = figures([ranking.metric, "request_throughput", *run.limits], peaks, run.limits)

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
                title: Numeric(rounded(cost_per_million_tokens(price, average(peak, metric))))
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
    has_lighter_loads = is_open_loop(lightest) or (lightest["concurrency"] or 0) > 1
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


def tuning_lines(results: Results, names: Names) -> list[str]:
    if not (outcome := results.run.tuning):
        return []
    found = rankings(results.points, results.run.limits, outcome)
    if not (found and found[0].winner):
        return [Alert(_why_no_winner(results)), _spending(outcome)]
    return list(filter(None, _Summary(results, outcome, found[0], names).lines()))


def winners_command(results: Results) -> str:
    run = results.run
    found = rankings(results.points, run.limits, run.tuning) if run.tuning else []
    return start_script(found[0].winner.peak[0]) if found and found[0].winner else ""


class _Summary:
    def __init__(self, results: Results, outcome: TuningOutcome, ranking: Ranking, names: Names) -> None:
        assert ranking.winner
        self._results, self._outcome, self._ranking, self._names = results, outcome, ranking, names
        self._winner, self._row = ranking.winner, ranking.winner.peak[0]

    def lines(self) -> Iterator[str]:
        yield self._headline()
        yield self._gain()
        yield self._unconfirmed()
        yield self._accuracy()
        yield from _effect_lines(effects(self._ranking.entries))
        yield _spending(self._outcome)

    def _headline(self) -> str:
        title = "Winner" if self._outcome["finished"] else "Best so far"
        name = _peak_name(self._name(self._row["recipe_id"]), self._winner.peak)
        within = ", within the limits" if self._results.run.limits else ""
        score = f"{rounded(self._winner.score)} {_throughput_unit(self._ranking.metric)}"
        left_out = _left_out_line(self._ranking)
        return f"{title}: {name}, with {score}{within}. {left_out}".rstrip()

    def _name(self, recipe_id: str) -> str:
        rows = [row for row in self._ranking.points if row["recipe_id"] == recipe_id]
        if recipe_id != self._outcome["start"]["recipe_id"]:
            return self._names.server(rows)
        return f"the starting recipe ({self._names.server(rows)})" if rows else "the starting recipe"

    def _gain(self) -> str:
        outcome = self._outcome
        start, leader = outcome["start"], outcome["leader"]
        if leader is None or leader["recipe_id"] == start["recipe_id"]:
            clearly = "clearly " if self._unconfirmed() else ""
            return f"No other candidate that could win did {clearly}better."
        if not leader["scores"]:
            advice = "Raise tune.boots" if outcome["finished"] else "Run the same command"
            return Alert(f"It was not measured again, so luck may flatter it. {advice} to confirm it.")
        if not start["scores"]:
            return "There is no gain to report, because no boot of the starting recipe gave a sure score."
        gain, may_be_noise = describe_gain(start, leader)
        if outcome["winner"] == leader:
            line = f"Gain over {self._name(start['recipe_id'])}: {gain}."
        else:
            chosen = self._name(leader["recipe_id"])
            line = f"The search chose {chosen}, but measured again it was no faster: {gain}."
        if may_be_noise:
            return Alert(f"{line} The interval includes zero, so the difference may be noise.")
        return line

    def _unconfirmed(self) -> str:
        ahead = [entry for entry in self._ranking.entries if (entry.score or 0) > (self._winner.score or 0)]
        names = [f"{self._names.server(entry.peak)} ({rounded(entry.score)})" for entry in ahead]
        return f"These scored higher, but were not confirmed: {some(names)}." if ahead else ""

    def _accuracy(self) -> str:
        own = [row for row in self._results.evals if row["vouches_for"] == self._row["recipe_id"]]
        passed = ", ".join(dict.fromkeys(row["eval"] for row in own if passed_eval(row)))
        drifted = self._outcome.get("drifted", {})
        sentences = [f"It passed {passed}."] if passed else []
        if self._row["recipe_id"] in drifted:
            sentences.append("It did not drift from the starting recipe.")
        if not sentences:
            sentences = [
                "No eval with a floor checked its accuracy." if own else "No eval checked its accuracy."
            ]
        if count := sum(drifted.values()):
            sentences.append(
                f"{counted(count, 'candidate')} drifted beyond verdict.max_drift, and could not win."
            )
        return " ".join(sentences)


def describe_gain(start: Finalist, leader: Finalist) -> tuple[str, bool]:
    """The leader's gain in words, and whether its interval includes zero."""
    before, after = start["scores"], leader["scores"]
    gain = percent(geometric_mean(after) / geometric_mean(before) - 1)
    boots = f"{counted(len(after), 'fresh boot')} against {len(before)}"
    if min(len(before), len(after)) == 1:
        return f"{gain} ({boots}, too few for an interval)", False
    low, high = unpaired(before, after).interval(1)
    interval = f"{1 - ERROR_RATE:.0%} interval {percent(low)} to {percent(high)}"
    return f"{gain} ({interval}, from {boots})", low <= 0 <= high


def _effect_lines(by_setting: dict[str, list[Contrast]]) -> Iterator[str]:
    mixed, small, unknown = [], [], []
    for name, contrasts in by_setting.items():
        if clear := [contrast for contrast in contrasts if contrast.is_clear]:
            yield f"What mattered, with all else equal: {_contrasts(name, clear)}."
        elif any(contrast.is_mixed for contrast in contrasts):
            mixed.append(name)
        elif contrasts:
            small.append(name)
        else:
            unknown.append(name)
    lists = {
        "The better value depends on the other settings": mixed,
        f"No consistent effect of more than {SINGLE_RUN_THRESHOLD:.0%}, which may be chance": small,
        "Not known, since no two trials can be compared on this setting alone": unknown,
    }
    yield " ".join(f"{title}: {', '.join(names)}." for title, names in lists.items() if names)


def _contrasts(name: str, contrasts: Sequence[Contrast]) -> str:
    def setting(value: Value) -> str:
        return f"the starting recipe's {name}" if value is None else f"{name}={value}"

    parts = [
        f"{setting(one.better)} gave {one.gain:.1%} more than {setting(one.worse)}"
        for one in contrasts[:_MAX_CONTRASTS]
    ]
    if others := len(contrasts) - len(parts):
        parts.append(f"{counted(others, 'other pair')} of values differed too")
    return "; ".join(parts)


def _spending(outcome: TuningOutcome) -> str:
    return (
        f"{outcome['boots']:,} of {outcome['budget']:,} boots tried {outcome['tried']:,} of "
        f"{outcome['candidates']:,} candidates, of which {outcome['failed']:,} failed and "
        f"{outcome['ended_early']:,} ended early."
    )


def _why_no_winner(results: Results) -> str:
    limits = results.run.limits
    needs = ["given a valid point"]
    if limits:
        needs.append("met the limits at a load that was tried")
    if results.evals:
        needs.append("passed its evals")
    line = f"There is no winner, because no candidate so far has {' and '.join(needs)}."
    checks = [check_limits(row, limits) for row in results.points]
    if undecided := [check.reason for check in checks if check.answer is Meets.UNDECIDED]:
        line += f" Undecided: {counted(len(undecided), 'point')}, at one of which {undecided[0]}."
    return line
