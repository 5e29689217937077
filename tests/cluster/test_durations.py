"""One model of durations gives the time left and `plan`'s estimate."""

from datetime import timedelta
from pathlib import Path

import pyarrow.csv
import pytest

from sweep.cluster.durations import Durations, boot_task, describe_cost, point_task, tasks_of
from sweep.cluster.tracker import TimeLeft
from tests.cluster.sweeps import drill
from tests.report.runs import START, save

CURVE = (
    *("grid.short.tp=1", "isl=1024", "osl=256", "concurrency=1..256"),
    *("load.requests_per_user=10", "warmup_requests=0", "repeats=1"),
)
# Measured with vLLM 0.26 on an H100, with a model of Llama-3-8B's shape.
H100_SECONDS = [14.8, 15.5, 16.3, 17.8, 20.3, 24.9, 35.4, 57.1, 101.4]


# The steady points of docs/benchmarks.md, on the same server: output tokens a second, and seconds.
H100_STEADY_SPEEDS = [159.4, 306.5, 586.6, 1099.2, 1911.4, 3127.2, 4416.8, 5392.0, 5958.3]
H100_STEADY_SECONDS = [6.9, 9.2, 6.8, 6.6, 7.8, 9.7, 13.4, 21.5, 39.1]
LENGTHS = ("grid.short.tp=1", "isl=1024", "osl=256", "concurrency=1..256", "workload=inferencex")


def made_up_curve(seconds_per_user):
    return [14 + seconds_per_user * 2**n for n in range(9)]


def left_after(finished, seconds, figures=({},) * 9, plan=None):
    plan, durations = plan or drill(*CURVE), Durations()
    [work] = plan.works
    for point, took, own in zip(work.points[:finished], seconds, figures, strict=False):
        durations.learn_row(point.columns() | {"status": "ok"} | own, took)
    tasks = {work.server.id: list(map(point_task, work.points[finished:]))}
    return TimeLeft(plan, durations).estimate(tasks, {})[0]


@pytest.mark.parametrize("finished", range(1, 9))
def test_the_time_left_is_right_all_along_a_real_curve(finished):
    assert left_after(finished, H100_SECONDS) == pytest.approx(sum(H100_SECONDS[finished:]), rel=0.2)


def figures_of(curve):
    return pyarrow.csv.read_csv(Path(__file__).parents[1] / f"data/{curve}.csv").to_pylist()


def closed_loop(users, speed, outputs=230.4):
    requests = speed / outputs
    return {
        "output_throughput": speed,
        "request_throughput": requests,
        "mean_e2el_ms": 1000 * users / requests,
    }


@pytest.mark.parametrize("first_request_s", [0, 30])
def test_a_real_counted_curve_is_known_after_two_points_however_slow_its_first_request(first_request_s):
    plan, figures = drill(*LENGTHS, "warmup_requests=0"), figures_of("h100_curve")
    seconds = [row["duration"] for row in figures]
    seconds[0] += first_request_s
    for finished in range(2, 9):
        left = left_after(finished, seconds, figures, plan)
        assert left == pytest.approx(sum(seconds[finished:]), rel=0.1)


def test_a_real_curve_on_a_cpu_is_known_after_two_points_although_its_second_user_cost_nothing():
    plan = drill(*CURVE, "isl=64", "osl=32", "concurrency=1..16", "load.requests_per_user=5")
    figures = figures_of("cpu_curve")  # SGLang 1.0.1 with SmolLM2-135M
    seconds = [row["duration"] for row in figures]
    for finished in range(2, 5):
        left = left_after(finished, seconds, figures, plan)
        assert left == pytest.approx(sum(seconds[finished:]), rel=0.3)


def test_a_real_steady_curve_is_known_after_two_points_although_the_second_was_slow_to_settle():
    plan = drill(*LENGTHS, "load.measure=steady")
    figures = [closed_loop(2**n, speed) for n, speed in enumerate(H100_STEADY_SPEEDS)]
    for finished in range(2, 9):
        left = left_after(finished, H100_STEADY_SECONDS, figures, plan)
        assert left == pytest.approx(sum(H100_STEADY_SECONDS[finished:]), rel=0.3)


def test_one_users_first_token_tells_what_prompts_will_cost():
    plan, token_s = drill(*LENGTHS, "warmup_requests=0"), 0.00012  # four times as long as on the H100
    rounds_s = [230.4 * 0.006 + 2**n * 1152 * token_s for n in range(9)]
    first = closed_loop(1, 230.4 / rounds_s[0]) | {"median_ttft_ms": 6 + 921.6 * 1000 * token_s}
    seconds = [10 * each for each in rounds_s]
    assert left_after(1, seconds, [first], plan) == pytest.approx(sum(seconds[1:]), rel=0.15)


def test_replies_that_are_shorter_than_planned_do_not_lengthen_the_estimate():
    plan, durations = drill(*LENGTHS, "warmup_requests=0"), Durations()
    durations.learn_row(plan.points[0].columns() | {"status": "ok"} | closed_loop(1, 100, outputs=20), 2)
    assert durations.seconds(point_task(plan.points[0])) == pytest.approx(2)


def test_few_users_take_long_to_decide_a_limit_on_a_percentile_and_many_do_not():
    plan, durations = drill(*LENGTHS, "load.measure=steady", "limits.p99_ttft_ms=500"), Durations()
    for n, seconds in enumerate([150, 121]):  # the first goes on until it has 100 requests
        row = plan.points[n].columns() | {"status": "ok"} | closed_loop(2**n, H100_STEADY_SPEEDS[n])
        durations.learn_row(row, seconds)
    at_16, at_256 = (durations.seconds(point_task(plan.points[n])) for n in (4, 8))
    assert at_16 == pytest.approx(299 * 230.4 / H100_STEADY_SPEEDS[4], rel=0.3)
    assert at_256 == pytest.approx(H100_STEADY_SECONDS[8], rel=0.3)


@pytest.mark.parametrize(("seconds_per_user", "finished"), [(0.08, 6), (1.5, 3), (10, 2)])
def test_it_learns_how_well_a_server_batches(seconds_per_user, finished):
    seconds = made_up_curve(seconds_per_user)
    assert left_after(finished, seconds) == pytest.approx(sum(seconds[finished:]), rel=0.25)


def test_plan_estimates_a_curve_from_its_first_points_as_the_time_left_does(tmp_path):
    plan = drill(*CURVE)
    [work] = plan.works
    ran = {"status": "ok", "started_at": START}
    points = [
        point.columns() | ran | {"finished_at": START + timedelta(seconds=seconds), "completed": 10 * 2**n}
        for n, (point, seconds) in enumerate(zip(work.points, H100_SECONDS[:2], strict=False))
    ]
    save(tmp_path, points, boots=[work.server.columns() | ran | {"ready_at": START + timedelta(seconds=114)}])
    hours = float(next(describe_cost(plan, [tmp_path])).split()[1])
    assert hours * 3600 == pytest.approx(114 + sum(H100_SECONDS), rel=0.2)


def test_the_time_left_follows_what_has_finished_and_the_servers_that_run_at_once():
    plan, durations = drill("concurrency=1", "repeats=4"), Durations()
    time_left, first = TimeLeft(plan, durations), plan.works[0]
    tasks = {work.server.id: [boot_task(work.server), *tasks_of(work, {})] for work in plan.works}
    durations.learn(boot_task(first.server), 600)
    assert time_left.estimate(tasks, {}) == (None, None)
    durations.learn(point_task(first.points[0]), 100)
    assert time_left.estimate(tasks, {})[0] == pytest.approx(4 * 700)
    time_left.saw_running([work.server for work in plan.works[:2]])
    spent = {work.server.id: 200 for work in plan.works[:2]}
    assert time_left.estimate(tasks, spent) == pytest.approx((500 + 700, 400))


def test_a_short_eval_is_not_taken_to_last_as_long_as_a_boot():
    [work], durations = drill(*CURVE, "eval=eos").works, Durations()
    durations.learn(boot_task(work.server), 600)
    durations.learn(point_task(work.points[0]), H100_SECONDS[0])
    assert 0.5 < durations.seconds(tasks_of(work, {})[-1]) < 5


@pytest.mark.parametrize(
    "paced", [("load.duration_s=90",), ("request_rate=2", "num_requests=180", "concurrency=null")]
)
def test_a_point_that_the_clock_ends_lasts_that_long_and_says_nothing_of_the_others(paced):
    durations, closed, timed = Durations(), drill(*CURVE).points[0], drill(*CURVE, *paced).points[0]
    durations.learn(point_task(closed), 15)
    assert durations.seconds(point_task(timed)) == pytest.approx(90)
    durations.learn_row(timed.columns() | {"status": "ok"}, 90)
    assert durations.seconds(point_task(closed)) == pytest.approx(15)


def test_tuning_goes_by_the_candidates_that_it_has_tried():
    plan, durations = drill(*CURVE), Durations()
    time_left, [work] = TimeLeft(plan, durations), plan.works
    assert time_left.of_tuning(boots=5, spent=[]) is None
    durations.learn(boot_task(work.server), 100)
    durations.learn(point_task(work.points[0]), 15)
    for seconds in (400, 200):
        times = {"started_at": START, "ready_at": START, "finished_at": START + timedelta(seconds=seconds)}
        durations.learn_candidate(work.server.columns() | times)
    time_left.saw_running([work.server] * 2)
    assert time_left.of_tuning(boots=5, spent=[100, 200]) == pytest.approx((5 * 300 - 300) / 2)
