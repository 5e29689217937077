"""`repeats=auto`: when it stops, what it refuses, and that every output gives the same answer."""

import json
from statistics import fmean, median

import pytest

from sweep.analysis.statistics import paired
from sweep.cli.main import main
from sweep.cli.plan_text import summary
from sweep.cli.run import closing_lines
from sweep.cli.status import counts_and_times
from sweep.cluster.tracker import RunTracker
from sweep.core.errors import UsageError
from sweep.plan.pairs import most_comparisons
from sweep.plan.plan import make_plan
from sweep.report.formatting import percent
from sweep.report.write import write_reports
from sweep.store.directory import ResultsDirectory
from sweep.store.ledger import Ledger
from sweep.store.live import RunSnapshot
from sweep.store.results import Results
from sweep.strategy import strategy_for
from tests.report.pairs import AB, auto_plan, play, simulate
from tests.report.runs import gsm8k, repeats, save
from tests.serve.booting import quickstart, schedule

SLOWER = [90, 90.2, 89.9, 90, 90, 90, 90, 90]
SAME = [100, 100.4, 99.7, 100, 100, 100, 100, 100]
NOISY = [80, 120, 85, 115, 90, 110, 80, 125]
CLEAR_AT_FOUR = [90, 92, 88, 90, 90, 90, 90, 90]


def speeds(**arms):
    def measure(point):
        return {"output_throughput": arms.get(point.arms[0], [100] * 8)[point.server.repeat]}

    return measure


def turns(job):
    return " ".join(f"{work.first.arms[0]}{work.server.repeat}" for work in job)


@pytest.mark.parametrize(("values", "boots"), [(SLOWER, 6), (SAME, 6), (CLEAR_AT_FOUR, 8), (NOISY, 16)])
def test_it_stops_at_a_verdict_at_a_small_change_or_at_the_maximum(values, boots):
    _, jobs = play(auto_plan(), speeds(pr=values))
    assert sum(map(len, jobs)) == boots


def test_a_lower_threshold_takes_more_boots_and_the_maximum_can_be_set():
    _, jobs = play(auto_plan("verdict.threshold=0.01"), speeds(pr=SAME))
    assert sum(map(len, jobs)) > 6
    _, jobs = play(auto_plan("verdict.max_repeats=4"), speeds(pr=NOISY))
    assert sum(map(len, jobs)) == 8


def test_each_pair_shares_a_job_and_the_order_alternates():
    _, jobs = play(auto_plan("verdict.max_repeats=5"), speeds(pr=NOISY))
    assert list(map(turns, jobs)) == [
        "baseline0 pr0 pr1 baseline1 baseline2 pr2",
        "pr3 baseline3",
        "baseline4 pr4",
    ]


def test_an_arm_that_is_settled_is_not_booted_again_and_the_others_keep_in_step():
    arms = [f"+arms.{arm}.args.x-change={arm}" for arm in ("baseline", "pr", "b", "c")]
    plan = make_plan([*AB[:2], *arms, "repeats=auto", "concurrency=1", "verdict.max_repeats=4"])
    rows, jobs = play(plan, speeds(pr=NOISY, b=[90] * 8, c=NOISY))
    assert turns(jobs[1]) == "c3 pr3 baseline3" and len(jobs) == 2
    before_c2 = {key: row for key, row in rows.items() if (row["repeat"], row["arm"]) < (2, "c")}
    before_c2 |= {key: row for key, row in rows.items() if (row["repeat"], row["arm"]) == (2, "pr")}
    assert max(work.server.repeat for work in strategy_for(plan).works(before_c2)) == 2


def test_a_server_that_both_arms_share_is_booted_once():
    plan = auto_plan("+grid.wide.args.x-wide=1", "+grid.wide.isl=48", "+arms.pr.when.row=wide")
    _, jobs = play(plan, speeds())
    assert sorted(map(len, jobs)) == [1, 6] and "7 to 17 boots" in summary(plan)


def test_a_candidate_that_cannot_boot_costs_one_pair():
    def measure(point):
        return {"status": "boot_failed", "valid": False} if point.arms == ("pr",) else speeds()(point)

    assert list(map(turns, play(auto_plan(), measure)[1])) == ["baseline0 pr0"]


def test_a_pair_that_is_not_valid_is_made_up_for():
    def measure(point):
        return speeds(pr=CLEAR_AT_FOUR)(point) | {"valid": point.server.repeat > 1}

    assert sum(map(len, play(auto_plan(), measure)[1])) == 10


def test_a_run_that_is_killed_after_any_row_ends_in_the_same_place():
    plan, measure = auto_plan("concurrency=[1,2]"), speeds(pr=CLEAR_AT_FOUR)
    whole, _ = play(plan, measure)
    for count in range(len(whole)):
        assert play(plan, measure, dict(list(whole.items())[:count]))[0] == whole


def test_evals_run_once_and_count_as_comparisons():
    plan = auto_plan("concurrency=[1,2]", "eval=eos")
    assert len(plan.evals) == 2 and most_comparisons(plan.works, plan.arms, ["a", "b"]) == 5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["arms.pr=null"], "needs two arms"),
        (["+only.arm=pr"], "needs two arms"),
        (["search=true", "limits.median_tpot_ms=200", "concurrency=1..8"], "search=true"),
        (["tune.boots=5"], "tune.boots"),
        (["checks_only=true", "eval=eos"], "checks_only"),
        (["verdict.max_repeats=2"], "verdict.max_repeats"),
    ],
)
def test_what_has_no_pairs_is_refused(overrides, message):
    with pytest.raises(UsageError, match=message):
        make_plan([*AB, *overrides])


def test_an_endpoint_is_refused():
    with pytest.raises(UsageError, match="repeats=auto boots servers"):
        make_plan(["+exp=endpoint", "url=http://127.0.0.1:9", "repeats=auto"])


def test_identical_arms_rarely_get_a_verdict_and_a_large_change_takes_six_boots():
    assert fmean(each.is_false for each in simulate(200)) < 0.05
    changed = list(simulate(50, change=0.1))
    assert all(each.found for each in changed) and median(each.boots for each in changed) == 6


def resumed(plan, measure):
    """Takes up the folder's rows and measures the rest, as the scheduler does. Returns what `status` saw."""
    with ResultsDirectory(plan.results_dir) as directory:
        ledger, seen = Ledger(plan, directory), []
        for work in ledger.works():
            ledger.resume(work, ())
        ledger.inform(saved=frozenset())
        (tracker := RunTracker(ledger)).resumed()
        while left := next(filter(None, map(ledger.left, ledger.works())), None):
            seen.append(tracker.snapshot())
            for point in left.points:
                ledger.record(
                    "points", point.columns() | {"status": "ok", "completed": None} | measure(point)
                )
        ledger.publish(now=True)
    return seen


def test_the_terminal_the_report_and_compare_give_the_same_interval(tmp_path, capsys):
    seen = resumed(auto_plan(f"results_dir={tmp_path}"), speeds(pr=CLEAR_AT_FOUR))
    assert [(run.servers.done, run.points.total) for run in seen[4:]] == [(4, 6), (5, 6), (6, 8), (7, 8)]
    assert all(run.may_grow for run in seen)

    results = Results.open(tmp_path)
    interval = paired([100] * 4, CLEAR_AT_FOUR[:4]).interval(6)
    assert main(["compare", str(tmp_path), "--json", "--fail-on-regression"]) == 1
    answer = json.loads(capsys.readouterr().out)
    assert answer["speed"][0]["interval"] == pytest.approx(interval)
    assert (answer["looks"], answer["findings"][0]["kind"]) == (6, "slower")
    assert main(["compare", str(tmp_path)]) == 0
    terminal = list(closing_lines(results))
    for text in (capsys.readouterr().out, write_reports(results)[0].read_text(), "\n".join(terminal)):
        assert " to ".join(map(percent, interval)) in text
    assert terminal[-1] == f"Verdict: {answer['answer']}" == "Verdict: pr regressed."


def test_repeats_that_are_saved_already_are_all_judged(tmp_path):
    late_noise = speeds(pr=[90, 90.2, 89.9, 130, 90, 90, 90, 90])
    resumed(auto_plan(f"results_dir={tmp_path}", "repeats=4"), late_noise)
    assert len(resumed(auto_plan(f"results_dir={tmp_path}"), late_noise)) == 8
    assert "The maximum of 8 repeats was reached" in "".join(closing_lines(Results.open(tmp_path)))


def test_the_time_left_says_that_it_may_grow():
    run = RunSnapshot(experiment="ab", simulated=False, state="running", seconds_left=90, may_grow=True)
    assert counts_and_times(run).endswith("about 1 min 30 s left, unless a verdict needs more repeats")


def test_the_scheduler_boots_another_pair_and_a_second_run_boots_nothing(tmp_path):
    strict = ("verdict.max_repeats=4", "verdict.margin=0", "verdict.threshold=0")
    metrics = "verdict.metrics=[output_throughput,median_ttft_ms,median_tpot_ms]"
    plan = quickstart(tmp_path, *AB[2:], "concurrency=1", "osl=4", *strict, metrics)
    for _ in range(2):
        results = schedule(plan)
        assert [row["arm"][0] for row in results.boots] == list("bppbbppb")
        assert (results.run.unfinished_points, results.run.max_repeats) == (0, 4)


def test_one_folder_passes_the_gate_unless_an_arm_is_worse(tmp_path, capsys):
    base, same = repeats([100, 100, 100]), repeats([100, 100.1, 99.9], arm="same")
    save(tmp_path / "good", base + same)
    assert main(["compare", str(tmp_path / "good"), "--fail-on-regression"]) == 0
    assert "- No regression was shown." in capsys.readouterr().out

    evals = [gsm8k((True,) * 20), gsm8k((False,) * 20, arm="wrong"), gsm8k((True,) * 20, arm="same")]
    save(tmp_path / "bad", base + same + repeats([100, 100, 100], arm="wrong"), evals)
    assert main(["compare", str(tmp_path / "bad"), "--fail-on-regression", "--json"]) == 1
    answer = json.loads(capsys.readouterr().out)
    assert (answer["answer"], answer["looks"]) == ("wrong regressed.", 1)
    assert [(each["arm"], each["lost"]) for each in answer["accuracy"]] == [("same", 0), ("wrong", 20)]

    save(tmp_path / "stopped", base + same, unfinished_points=2)
    assert main(["compare", str(tmp_path / "stopped"), "--fail-on-regression"]) == 1
    assert "The run is unfinished" in capsys.readouterr().out


def test_two_folders_give_json_and_one_without_arms_is_refused(tmp_path, capsys):
    a, b = (str(save(tmp_path / str(value), repeats([value])).directory) for value in (100, 80))
    assert main(["compare", a, "--json", b]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert (answer["answer"], answer["regressed"]) == ("B regressed.", True)
    assert (answer["speed"][0]["change"], answer["speed"][0]["interval"]) == (pytest.approx(-0.2), None)
    assert main(["compare", a]) == 2
    assert "has no arms with different servers" in capsys.readouterr().err
