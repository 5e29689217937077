"""What the terminal and the reports say first about a tuning run."""

from statistics import geometric_mean

from sweep.analysis.names import load_name
from sweep.analysis.statistics import ERROR_RATE, unpaired
from sweep.columns import PointRow
from sweep.metrics import metric_of
from sweep.report.commands import server_command
from sweep.report.formatting import percent, rounded
from sweep.status import Status
from sweep.store.results import Results
from sweep.tuning_outcome import Finalist, TuningOutcome
from sweep.words import counted

_NO_EFFECT = 0.02  # a smaller one cannot be told from the noise between boots


def tuning_lines(results: Results) -> list[str]:
    if not (outcome := results.run.tuning):
        return []
    if not (winner := outcome["winner"]):
        return [_why_no_winner(results), _spending(outcome)]
    lines = [_headline(outcome, winner, results), _gain(outcome), _accuracy(winner, results)]
    return list(filter(None, [*lines, _effects(outcome), _spending(outcome)]))


def winners_command(results: Results) -> list[str]:
    winner = results.run.tuning and results.run.tuning["winner"]
    return server_command(_best_point(winner, results)) if winner else []


def _best_point(finalist: Finalist, results: Results) -> PointRow:
    return next(row for row in results.points if row["row_id"] == finalist["row_id"])


def _name(finalist: Finalist, outcome: TuningOutcome) -> str:
    settings = " ".join(f"{_short(name)}={value}" for name, value in finalist["settings"].items())
    if finalist["recipe_id"] != outcome["start"]["recipe_id"]:
        return settings
    return f"the starting recipe ({settings})" if settings else "the starting recipe"


def _short(setting: str) -> str:
    return setting.split(".", 1)[-1]


def _headline(outcome: TuningOutcome, winner: Finalist, results: Results) -> str:
    row = _best_point(winner, results)
    in_its_trial = (metric_of(row, "output_throughput") or 0) / (row["gpus"] or 1)
    score = geometric_mean(winner["scores"]) if winner["scores"] else in_its_trial
    return (
        f"{'Winner' if outcome['finished'] else 'Best so far'}: {_name(winner, outcome)}, with "
        f"{rounded(score)} output tok/s{' per GPU' if row['gpus'] else ''} at {load_name(row)}"
        f"{', within the limits' if results.run.limits else ''}."
    )


def _gain(outcome: TuningOutcome) -> str:
    start, leader = outcome["start"], outcome["leader"]
    if leader is None or leader["recipe_id"] == start["recipe_id"]:
        return "Nothing that was tried did better."
    if not leader["scores"]:
        advice = "Raise tune.boots" if outcome["finished"] else "Run the same command"
        return f"⚠ It was not measured again, so luck may flatter it. {advice} to confirm it."
    if not start["scores"]:
        return "There is no gain to report, because the starting recipe never gave a point that counts."
    before, after = start["scores"], leader["scores"]
    gain = percent(geometric_mean(after) / geometric_mean(before) - 1)
    boots = f"{counted(len(after), 'fresh boot')} against {len(before)}"
    if min(len(before), len(after)) > 1:
        low, high = unpaired(before, after).interval(1)
        gain += f" ({1 - ERROR_RATE:.0%} interval {percent(low)} to {percent(high)}, from {boots})."
        gain += " ⚠ The interval includes zero, so the difference may be noise." * (low <= 0 <= high)
    else:
        gain += f" ({boots}, too few for an interval)."
    if outcome["winner"] == leader:
        return f"Gain over {_name(start, outcome)}: {gain}"
    return f"The search chose {_name(leader, outcome)}, but measured again it was no faster: {gain}"


def _accuracy(winner: Finalist, results: Results) -> str:
    own = [row for row in results.evals if row["vouches_for"] == winner["recipe_id"]]
    passed = ", ".join(dict.fromkeys(row["eval"] for row in own if row["status"] == Status.OK))
    return f"It passed {passed}." if passed else "No eval checked its accuracy."


def _effects(outcome: TuningOutcome) -> str:
    known = {name: effect for name, effect in outcome["effects"].items() if effect is not None}
    ranked = sorted(known.items(), key=lambda item: -item[1])
    large = ", ".join(f"{_short(name)} {percent(effect)}" for name, effect in ranked if effect >= _NO_EFFECT)
    small = ", ".join(_short(name) for name, effect in ranked if effect < _NO_EFFECT)
    mattered = (
        large and f"What mattered, as the estimated gain from the worst value tried to the best: {large}."
    )
    unknown = ", ".join(_short(name) for name in outcome["effects"] if name not in known)
    untold = unknown and f"Too few trials to tell the effect of: {unknown}."
    return " ".join(filter(None, [mattered, small and f"No clear effect: {small}.", untold]))


def _spending(outcome: TuningOutcome) -> str:
    return (
        f"{outcome['boots']:,} of {outcome['budget']:,} boots tried {outcome['tried']:,} of "
        f"{outcome['candidates']:,} candidates, of which {outcome['failed']:,} failed and "
        f"{outcome['ended_early']:,} ended early."
    )


def _why_no_winner(results: Results) -> str:
    needs = ["served its load", *["met the limits"] * bool(results.run.limits)]
    needs += ["passed its evals"] * bool(results.evals)
    return f"⚠ There is no winner, because no candidate so far has {' and '.join(needs)}."
