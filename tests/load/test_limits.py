"""Whether a measured point meets a limit: without its opening burst, and on enough requests."""

import asyncio
import json

import pytest

from sweep.analysis.limits import Meets, check_limits, judged_value, overload
from sweep.plan.plan import make_plan
from tests.load.batching import Speed, simulate
from tests.load.loads import changed, random_load
from tests.load.server import healthy

COUNTED = random_load((1024, 1024), (128, 128), 256, 64, prompt_format="ids")
LIMIT = {"p99_ttft_ms": 400}


def measured(load, speed=None):
    return simulate(load, speed or Speed())[0]


def answer(row, limits=LIMIT):
    return check_limits(row, limits).answer


def test_a_counted_point_is_judged_without_its_burst():
    row = measured(changed(COUNTED, num_requests=640, output_tokens=(64, 192)))
    assert judged_value(row, "p99_ttft_ms") == row["steady_p99_ttft_ms"] < 400 < 1200 < row["p99_ttft_ms"]
    assert judged_value(row, "p90_ttft_ms") < 200 < row["p95_ttft_ms"]
    assert (answer(row), answer(row, {"p99_ttft_ms": 20})) == (Meets.YES, Meets.NO)


def test_a_point_that_is_only_its_burst_cannot_miss_a_limit():
    row = measured(changed(COUNTED, concurrency=128, num_requests=128))
    assert (answer(row), answer(row, {"p99_ttft_ms": 10_000})) == (Meets.UNDECIDED, Meets.YES)


@pytest.mark.parametrize(("requests", "expected"), [(4, Meets.UNDECIDED), (100, Meets.YES)])
def test_a_percentile_needs_enough_requests(requests, expected):
    row = measured(changed(COUNTED, concurrency=1, num_requests=requests))
    assert row["valid"] and answer(row) is expected


def test_a_steady_point_goes_on_until_it_has_enough_requests():
    load = changed(COUNTED, concurrency=1, num_requests=10**7, measure="steady", limits=(*LIMIT.items(),))
    row, seconds = simulate(changed(load, output_tokens=(200, 200)), Speed())
    assert answer(row) is Meets.YES and 120 < seconds < 200


@pytest.mark.parametrize("measure", ["count", "steady"])
@pytest.mark.parametrize(("rate", "overloaded"), [(5, False), (30, True)])
def test_an_overloaded_open_loop_is_valid_and_misses_every_limit(measure, rate, overloaded):
    count = 10**7 if measure == "steady" else 400
    load = changed(COUNTED, concurrency=None, request_rate=rate, num_requests=count, measure=measure)
    row = measured(load, Speed(max_streams=10))
    assert row["valid"] and row["overloaded"] == overloaded == bool(overload(row))
    assert answer(row, {"median_tpot_ms": 1000}) is (Meets.NO if overloaded else Meets.YES)


def test_long_replies_that_drain_slowly_are_no_overload():
    load = changed(COUNTED, concurrency=None, request_rate=2, num_requests=40, output_tokens=(100, 3000))
    row = measured(load)
    assert row["request_throughput"] < 0.7 * 2 and not row["overloaded"]


@pytest.mark.parametrize(
    ("overrides", "measure"),
    [
        (["search=true"], "steady"),
        (["tune.boots=5", "+axes.args.a=[1,2]"], "steady"),
        ([], "count"),
        (["search=true", "load.measure=count"], "count"),
        (["search=true", "num_requests=50"], "count"),
        (["search=true", "load.duration_s=5"], "count"),
        (["search=true", "loadgen=sglang"], "count"),
    ],
)
def test_searches_and_tuning_measure_steady_points_unless_they_cannot(overrides, measure):
    plan = make_plan(["+exp=quickstart", "hardware=cpu", "limits.p99_ttft_ms=200", *overrides])
    assert {point.load.settings.measure for point in plan.points} == {measure}


@pytest.mark.parametrize(("apart_ms", "overloaded"), [(10, True), (40, False)])
def test_a_trace_at_its_own_pace_can_overload_a_server(apart_ms, overloaded, serve, sweep, tmp_path):
    turn = asyncio.Lock()

    async def one_at_a_time(call):
        async with turn:
            await healthy(call, first_s=0.04 * overloaded)

    lines = [{"timestamp": n * apart_ms, "input_length": 8, "output_length": 1} for n in range(20)]
    (file := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    run = sweep(serve(one_at_a_time).url, "workload=trace", f"load.file={file}", "concurrency=null")
    [row] = run.points
    assert row["offered_request_rate"] == pytest.approx(1000 / apart_ms) and row["overloaded"] == overloaded
    assert (answer(row, {"mean_ttft_ms": 60_000}) is Meets.NO) == overloaded
    assert ("of the 100 requests a second" in (run.folder / "report.md").read_text()) == overloaded
