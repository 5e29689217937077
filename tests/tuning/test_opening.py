"""What the terminal and the reports say about each way that a tuning run can end."""

import pytest

from sweep.analysis.names import Names
from sweep.cli.run import closing_lines
from sweep.report.sections.ranking import tuning_lines
from tests.report.runs import LAYOUTS, gsm8k, line_with, point, report, save

LIMITS = {"median_tpot_ms": 25}


def boot(settings, per_gpu, repeat=0, concurrency=8, **columns):
    """`settings` is written as in `a=1 b=2`."""
    axes = {f"args.{name}": value for name, value in (pair.split("=") for pair in settings.split())}
    ids = dict.fromkeys(("recipe_id", "series_id"), settings or "start")
    ids |= {"cell_id": f"{settings}-{concurrency}", "row_id": f"{settings}-{concurrency}-{repeat}"}
    return point(concurrency, repeat=repeat, axes=axes, output_throughput=4 * per_gpu, **ids | columns)


def outcome_of(start, leader, before=(), after=(), winner="leader", finished=True):
    finalists = {
        "start": {"recipe_id": start, "settings": {}, "row_id": None, "scores": list(before)},
        "leader": {"recipe_id": leader, "settings": {}, "row_id": None, "scores": list(after)},
    }
    counts = dict.fromkeys(("budget", "boots", "candidates", "tried", "failed", "ended_early"), 9)
    return counts | finalists | {"winner": finalists.get(winner), "finished": finished}


def said(folder, points, outcome, **run):
    results = save(folder, points, tuning=outcome, **run)
    return "\n".join(tuning_lines(results, Names(results.points)))


def opening(folder, before, after, winner="leader", finished=True):
    points = [boot("a=1", score, repeat) for repeat, score in enumerate(before)]
    points += [boot("a=2", score, repeat) for repeat, score in enumerate([200, *after])]
    return said(folder, points, outcome_of("a=1", "a=2", before, after, winner, finished))


def test_a_confirmed_winner_is_given_the_speed_of_its_fresh_boots_not_of_its_trial(tmp_path):
    text = opening(tmp_path, [100, 100.1], [120, 120.1])
    assert text.startswith("Winner: TP4 · a=2 at c=8, with 120.0 output tok/s per GPU.")
    assert "(TP4 · a=1): +20.0% (95% interval +19.6% to +20.3%, from 2 fresh boots against 2).\n" in text
    assert "a=2 gave 20.0% more than a=1." in text


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (([100, 110], [105, 115]), "The interval includes zero"),
        (([100], [120]), "too few for an interval"),
        (([100], []), "200.0 output tok/s per GPU.\nIt was not measured again"),
        (([100], [], "leader", False), "Best so far: TP4 · a=2"),
        (([], [120, 121]), "no gain to report"),
        (([100, 101], [90, 91], "start"), "The search chose TP4 · a=2, but measured again it was no faster"),
        (([], [], None), "There is no winner"),
    ],
)
def test_a_doubt_is_said(tmp_path, case, expected):
    assert expected in opening(tmp_path, *case)


def test_an_effect_is_stated_only_between_trials_that_differ_in_that_setting_alone(tmp_path):
    """The figures of an H100. Its one trial without enforce-eager also had the fewest sequences."""
    points = [
        boot("", 5037),
        boot("enforce-eager=true max-num-seqs=256", 4473),
        boot("enforce-eager=true max-num-seqs=96", 4264),
        boot("enforce-eager=false max-num-seqs=32", 2540),
    ]
    stored = outcome_of("start", "start", [5037], [5037]) | {"effects": {"args.enforce-eager": 0.155}}
    text = said(tmp_path / "a", points, stored)
    assert "What mattered" not in text and "15.5%" not in text
    assert "may be chance: max-num-seqs." in text and "on this setting alone: enforce-eager." in text

    text = said(tmp_path / "b", [*points, boot("enforce-eager=false max-num-seqs=256", 5000)], stored)
    assert "enforce-eager=false gave 11.8% more than enforce-eager=true." in text
    assert "max-num-seqs=256 gave 96.9% more than max-num-seqs=32." in text


def test_a_setting_that_helps_here_and_harms_there_has_no_better_value(tmp_path):
    points = [boot("a=1 b=1", 100), boot("a=2 b=1", 150), boot("a=1 b=2", 300), boot("a=2 b=2", 250)]
    text = said(tmp_path, points, outcome_of("a=1 b=1", "a=1 b=2", [100]))
    assert "depends on the other settings: a." in text and "b=2 gave 123.6% more than b=1." in text


def test_a_trial_that_was_given_up_before_the_others_best_load_shows_no_effect(tmp_path):
    points = [boot("a=1", 100, concurrency=64), boot("a=1", 300), boot("a=2", 110, concurrency=64)]
    assert "on this setting alone: a." in said(tmp_path, points, outcome_of("a=1", "a=1", [300], [300]))


def test_the_ranking_opens_with_the_winner_and_its_confirmed_speed(tmp_path):
    points = [boot("a=1", 100), boot("a=2", 140), boot("a=2", 120, repeat=1), boot("a=3", 135)]
    outcome = outcome_of("a=1", "a=2", [100], [120])
    text = report(tmp_path, points, limits=LIMITS, tuning=outcome)
    assert "Winner: TP4 · a=2 at c=8, with 120.0 output" in text and "| 1 | TP4 · a=2 | c=8 | 120.0 |" in text
    assert "not confirmed" in line_with(text, "| 2 | TP4 · a=3 | c=8 | 135.0 |")
    assert "These scored higher, but were not confirmed: TP4 · a=3 (135.0)." in text


def test_the_other_workloads_of_an_earlier_grid_have_no_part_in_the_winners_score(tmp_path):
    earlier = boot("a=2", 900, concurrency=4, isl=128)
    points = [earlier, boot("a=1", 100), boot("a=2", 140)]
    text = said(tmp_path, points, outcome_of("a=1", "a=2", [100]))
    assert text.startswith("Winner: TP4 · a=2 at c=8, with 140.0 output")


def test_nothing_is_claimed_of_the_loads_that_a_trial_skipped(tmp_path):
    points = [boot("a=1", 100), boot("a=2", 30, concurrency=64, median_tpot_ms=40)]
    text = report(tmp_path, points, limits=LIMITS, tuning=outcome_of("a=1", "a=1", [100], [100]))
    assert "no lighter load was tried" in line_with(text, "| TP4 · a=2 | below c=64, if any |")
    assert "no load meets" not in text.lower()


def test_a_stored_winner_whose_rows_are_not_valid_wins_no_longer(tmp_path):
    points = [boot("a=1", 100, client_saturated=True), boot("a=2", 200, client_saturated=True)]
    results = save(tmp_path, points, tuning=outcome_of("a=1", "a=2", [100]))
    text = "\n".join(closing_lines(results))
    assert "There is no winner" in text and "Winner:" not in text and "Its command" not in text


def test_a_disaggregated_winner_keeps_the_role_of_each_axis(tmp_path):
    def worker(role, tp):
        sizes = {"tp": tp, "ep": 1, "pp": 1, "dp": 1, "dp_attention": False}
        return {"role": role, "argv": [], "env": {}, **sizes}

    axes = {"prefill.replicas": "3", "decode.replicas": "1"}
    split = boot("a=2", 200) | {"axes": axes, "workers": [*[worker("prefill", 2)] * 3, worker("decode", 8)]}
    outcome = outcome_of("start", "a=2", [100])
    outcome["leader"]["settings"] = axes
    text = said(tmp_path, [boot("", 100, layout=LAYOUTS[0]), split], outcome)
    assert text.startswith("Winner: 3P1D TP2/TP8 · prefill.replicas=3 · decode.replicas=1 at c=8")


@pytest.mark.parametrize(("has_one", "line"), [(True, "It passed gsm8k."), (False, "No eval with a floor")])
def test_a_winner_has_passed_only_an_eval_that_it_could_have_failed(tmp_path, has_one, line):
    evals = [gsm8k(vouches_for="a=1", has_pass_mark=has_one)]
    text = said(tmp_path, [boot("a=1", 100)], outcome_of("a=1", "a=1"), evals=evals)
    assert line in text and ("passed" in text) == has_one
