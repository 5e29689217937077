"""What the terminal and the reports say first about a tuning run."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from sweep.analysis.best import Ranking, rankings
from sweep.analysis.effects import Contrast, Value, effects
from sweep.analysis.limits import Meets, check_limits
from sweep.analysis.names import Names
from sweep.analysis.rows import passed_eval
from sweep.analysis.statistics import ERROR_RATE, SINGLE_RUN_THRESHOLD, unpaired
from sweep.columns.tuning import Finalist, TuningOutcome
from sweep.core.words import counted, some
from sweep.report.commands import start_script
from sweep.report.document import Alert
from sweep.report.formatting import percent, rounded
from sweep.report.sections.ranking import left_out_line, peak_name, throughput_unit
from sweep.store.results import Results

_MAX_CONTRASTS = 3  # of one setting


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
        name = peak_name(self._name(self._row["recipe_id"]), self._winner.peak)
        within = ", within the limits" if self._results.run.limits else ""
        score = f"{rounded(self._winner.score)} {throughput_unit(self._ranking.metric)}"
        left_out = left_out_line(self._ranking)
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
            return "No other candidate that could win did better."
        if not leader["scores"]:
            advice = "Raise tune.boots" if outcome["finished"] else "Run the same command"
            return Alert(f"It was not measured again, so luck may flatter it. {advice} to confirm it.")
        if not start["scores"]:
            return "There is no gain to report, because no boot of the starting recipe gave a sure score."
        gain, may_be_noise = _change(start, leader)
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
        if passed:
            return f"It passed {passed}."
        return "No eval with a floor checked its accuracy." if own else "No eval checked its accuracy."


def _change(start: Finalist, leader: Finalist) -> tuple[str, bool]:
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
