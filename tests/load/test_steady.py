"""Points that have no fixed count: steady ones, and those with a duration."""

import json
from collections import deque
from functools import partial

import numpy as np
import pytest

from sweep.analysis.limits import Meets, check_limits
from sweep.load.supervisor import Side, side_of
from tests.load.batching import BatchingServer, Engine, Job, Speed, simulate
from tests.load.loads import changed, random_load
from tests.load.server import frozen, healthy

COUNTED = random_load((819, 1024), (102, 128), 640, 64, 128, prompt_format="ids")
STEADY = changed(COUNTED, measure="steady", num_requests=10**7, warmup_requests=0)
OPEN = changed(STEADY, concurrency=None, request_rate=10)
ENDLESS = {"num_requests": 10**7}
PACED = partial(healthy, first_s=0.01, gap_s=0.002)


@pytest.mark.parametrize("users", [1, 8, 64])
def test_a_steady_point_finds_the_known_throughput_in_a_fraction_of_the_time(users):
    steady = changed(STEADY, concurrency=users)
    counted = changed(COUNTED, concurrency=users, num_requests=10 * users, warmup_requests=2 * users)
    (row, seconds), (long_row, long_seconds) = simulate(steady, Speed()), simulate(counted, Speed())
    known = Speed().throughput(steady)
    assert row["settled"] and row["throughput_error"] <= 0.02 and row["valid"]
    assert row["output_throughput"] == pytest.approx(known, rel=0.02)
    assert row["total_token_throughput"] == pytest.approx(known * (1 + 921.5 / 115), rel=0.03)
    assert long_row["steady_output_throughput"] == pytest.approx(known, rel=0.02)
    assert seconds < 0.45 * long_seconds


@pytest.mark.parametrize("users", [1, 64])
def test_a_steady_point_finds_the_throughput_of_a_server_that_streams_in_chunks(users):
    steady, speed = changed(STEADY, concurrency=users), Speed(stream_interval=20)
    row, _ = simulate(steady, speed)
    assert row["settled"] and row["median_itl_ms"] > 15 * row["median_tpot_ms"]
    assert row["output_throughput"] == pytest.approx(speed.throughput(steady), rel=0.02)


@pytest.mark.parametrize(("outputs", "chunks"), [(1, [1]), (21, [1, 20]), (45, [1, 20, 20, 4])])
def test_the_simulated_engine_streams_every_token_once(outputs, chunks):
    engine, streamed = Engine(Speed(stream_interval=20)), []
    engine.queue.append(Job(inputs=8, outputs=outputs, start_s=0))
    for _ in range(100):
        engine.step(0)
        streamed.append(engine.streamed)
    assert list(filter(None, streamed)) == chunks


def test_the_opening_burst_stays_in_a_counted_rows_own_columns_alone():
    (steady, _), (counted, _) = simulate(STEADY, Speed()), simulate(COUNTED, Speed())
    assert counted["p99_ttft_ms"] > 1200
    assert max(counted["steady_p99_ttft_ms"], steady["p99_ttft_ms"]) < 400


def test_users_that_fall_into_a_wave_are_measured_until_its_throughput_lasts(monkeypatch):
    load, step = changed(STEADY, output_tokens=(128, 128)), Engine.step

    def gathering(self, now_s):
        """From the second round on, the server waits for ever more prompts before it reads any."""
        is_gathering = self.running and len(self.queue) < min(max(now_s - 2, 0) * 8, 48)
        held, self.queue = (self.queue, deque()) if is_gathering else (deque(), self.queue)
        outcome = step(self, now_s)
        self.queue += held
        return outcome

    monkeypatch.setattr(Engine, "step", gathering)
    speed = Speed(batch_tokens=10**5)
    row, _ = simulate(load, speed)
    long_row, _ = simulate(changed(load, tolerance=1e-9, duration_s=150), speed)
    assert row["valid"] and row["completed"] >= 12 * 64
    assert row["output_throughput"] == pytest.approx(long_row["output_throughput"], rel=0.015)


def test_a_point_that_ends_in_its_ramp_has_whole_metrics_and_does_not_count():
    row, _ = simulate(changed(STEADY, duration_s=2), Speed())
    assert "before it had a steady window" in row["invalid_reason"] and "window_s" not in row
    assert row["median_ttft_ms"] and not row["settled"]


def test_an_open_loop_settles_at_the_rate_that_it_is_offered():
    row, _ = simulate(OPEN, Speed())
    assert row["settled"]
    assert row["output_throughput"] == pytest.approx(Speed().throughput(OPEN), rel=0.025)


@pytest.mark.parametrize(
    ("load", "speed"),
    [
        (changed(OPEN, request_rate=20), Speed(max_streams=8)),
        (changed(OPEN, duration_s=30), Speed(max_streams=9)),
    ],
)
def test_an_overloaded_point_ends_soon_and_is_valid(load, speed):
    row, seconds = simulate(load, speed)
    assert (row["settled"], row["overloaded"], row["valid"]) == (False, True, True) and seconds < 60


def test_a_point_that_has_not_settled_by_its_duration_does_not_count():
    row, seconds = simulate(changed(STEADY, concurrency=4, duration_s=15), Speed(slowing=0.1))
    assert not row["valid"] and "drifts" in row["invalid_reason"] and seconds < 20


def test_a_point_that_has_not_settled_gets_a_longer_window():
    load = changed(STEADY, concurrency=4, tolerance=0.003)
    row, seconds = simulate(load, Speed(jitter=0.25))
    assert row["valid"] and 125 < seconds < 360
    row, seconds = simulate(changed(load, tolerance=0.0001), Speed(jitter=0.25))
    assert not row["valid"] and 360 < seconds < 370


@pytest.mark.parametrize(("limit", "fewest", "most"), [(1000, 299, 400), (10, 16, 50)])
def test_a_limit_on_a_tail_is_measured_until_its_side_is_clear(limit, fewest, most):
    row, _ = simulate(changed(STEADY, concurrency=8, limits=(("p99_ttft_ms", limit),)), Speed())
    assert fewest <= row["completed"] <= most and row["valid"]
    assert ("p99_ttft_ms" in row["thin_percentiles"]) == (most < 100)


def test_a_limit_that_stays_unclear_is_undecided_in_a_valid_row():
    limits = {"p99_ttft_ms": 1000}
    row, _ = simulate(changed(STEADY, concurrency=1, duration_s=10, limits=(*limits.items(),)), Speed())
    assert row["valid"] and check_limits(row, limits).answer is Meets.UNDECIDED


@pytest.mark.parametrize("statistic", ["mean", "median", "std"])
def test_other_statistics_have_sides_too(statistic):
    latencies = np.random.default_rng(0).exponential(size=400)
    sides = [side_of(statistic, latencies, limit) for limit in (0.3, getattr(np, statistic)(latencies), 3)]
    assert sides == [Side.OVER, Side.UNCLEAR, Side.WITHIN]


@pytest.mark.parametrize("processes", [1, 2])
def test_a_steady_point_through_real_sockets(processes, serve, measure):
    speed = Speed(step_s=0.02, jitter=0)
    settings = {"measure": "steady", "concurrency": 4, "client_processes": processes, "tolerance": 0.2}
    limits = (("median_itl_ms", 500), ("mean_token_pace_ms", 0.001))
    server = serve(kind=BatchingServer, speed=speed)
    row, requests = measure(server, osl=16, limits=limits, duration_s=20, **settings, **ENDLESS)
    assert (row["status"], row["settled"], row["measure"]) == ("ok", True, "steady")
    assert [request["max_tokens"] for request in requests[:5]] == [14, 10, 6, 2, 16]
    assert row["num_requests"] == row["completed"] == len(requests) == len(set(map(tuple, server.prompts)))
    start, end = row["window_start_s"], row["window_start_s"] + row["window_s"]
    arrivals = np.concatenate(
        [one["start_s"] + np.cumsum([one["ttft_ms"], *one["itl_ms"]]) / 1000 for one in requests]
    )
    assert arrivals.min() < start < end < arrivals.max()
    assert row["total_output_tokens"] == pytest.approx(((arrivals > start) & (arrivals <= end)).sum(), abs=8)


def test_a_duration_ends_a_point_that_outlasts_the_prompts_made_in_advance(serve, sweep, monkeypatch):
    monkeypatch.setattr("sweep.load.supervisor._BATCH_REQUESTS", (1, 1))
    server = serve(partial(healthy, first_s=0.02))
    run = sweep(server.url, "load.duration_s=1.5", "concurrency=1", "osl=1")
    [row] = run.points
    assert (run.status, row["measure"], row["num_requests"]) == (0, "count", len(server.prompts))
    assert len(set(server.prompts)) == row["completed"] > 5
    assert max(request["start_s"] for request in run.requests) < 1.6 and row["duration"] > 1.3


def test_an_open_loop_with_a_duration_sends_what_is_due_in_it(serve, measure):
    load = {"concurrency": None, "request_rate": 20, "arrival": "even", "duration_s": 0.49}
    row, requests = measure(serve(PACED), **load, **ENDLESS)
    assert [one["start_s"] for one in requests] == pytest.approx(np.arange(10) / 20)
    assert row["status"] == "ok"


@pytest.mark.parametrize("setting", ["load.duration_s=60", "load.measure=steady"])
def test_a_file_that_runs_out_is_not_repeated(setting, serve, sweep, tmp_path):
    file = tmp_path / "prompts.jsonl"
    file.write_text("".join(json.dumps({"prompt": f"the {number}"}) + "\n" for number in range(3)))
    run = sweep(serve(PACED).url, "workload=prompts", f"load.file={file}", setting)
    [row] = run.points
    assert (row["status"], row["completed"]) == ("ok", 3) and row["output_throughput"]
    assert row["valid"] == (row["measure"] == "count")
    assert "The requests ran out" in (row["invalid_reason"] or row["warnings"][0])


@pytest.mark.parametrize(
    ("script", "status"), [(lambda call: call.reply(500, {}), "requests_failed"), (frozen, "stalled")]
)
def test_a_server_that_fails_ends_a_steady_point(script, status, serve, measure):
    row, _ = measure(serve(script), measure="steady", stall_s=0.5, **ENDLESS)
    assert (row["status"], row["settled"]) == (status, False)
