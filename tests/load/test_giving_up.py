"""Every kind of point stops sending by one rule."""

import json

import pytest

from sweep.load.generator import FailureCount
from tests.load.server import frozen, healthy

CALLS = 200


def write(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return f"load.file={path}"


def sessions(folder, apart_s):
    calls = [{"t": n * apart_s, "in": 19, "out": 1, "hash_ids": [0], "api_time": 0} for n in range(CALLS)]
    file = write(folder / "s.jsonl", [{"block_size": 16, "requests": calls}])
    return "workload=sessions", file, "concurrency=1"


def timed_sessions(folder, apart_s):
    return *sessions(folder, apart_s), "load.duration_s=600", f"num_requests={CALLS}"


def trace(folder, apart_s):
    lines = [{"timestamp": 1000 * n * apart_s, "input_length": 8, "output_length": 1} for n in range(CALLS)]
    return "workload=trace", write(folder / "t.jsonl", lines), "concurrency=null"


def rate(folder, apart_s):
    return f"request_rate={1 / apart_s}", f"num_requests={CALLS}", "concurrency=null"


def timed_rate(folder, apart_s):
    return *rate(folder, apart_s), "load.duration_s=600"


KINDS = pytest.mark.parametrize("kind", [sessions, timed_sessions, trace, rate, timed_rate])


@pytest.mark.parametrize("kind", [sessions, timed_sessions, trace, rate])
def test_a_dead_endpoint_ends_a_point_at_once(kind, serve, sweep, tmp_path, monkeypatch):
    async def dies(call):
        call.server.die()
        await frozen(call)

    ended, add = [], FailureCount.add
    monkeypatch.setattr(FailureCount, "add", lambda self, *end: ended.append(end) or add(self, *end))
    run = sweep(serve(dies).url, *kind(tmp_path, 0.1), "timeouts.stall_s=1")
    assert (run.status, run.points[0]["status"]) == (1, "unreachable")
    assert len(ended) < 10


@KINDS
def test_a_server_that_fails_every_request_ends_a_point_early(kind, serve, sweep, tmp_path):
    server = serve(lambda call: call.reply(500, {}))
    run = sweep(server.url, *kind(tmp_path, 0.01))
    assert run.points[0]["status"] == "requests_failed" and 20 < len(server.prompts) < CALLS / 2


@KINDS
def test_one_early_failure_ends_no_point(kind, serve, sweep, tmp_path):
    server = serve(lambda call: call.reply(500, {}) if call.number == 1 else healthy(call))
    [row] = sweep(server.url, *kind(tmp_path, 0.002)).points
    assert (row["status"], row["completed"], row["failed"]) == ("ok", CALLS - 1, 1)


@pytest.mark.parametrize("kind", [sessions, timed_sessions, trace, rate])
def test_a_gateway_whose_server_is_down_ends_a_slow_point_soon(kind, serve, sweep, tmp_path, monkeypatch):
    monkeypatch.setattr("sweep.load.generator._OUTAGE_S", 0.1)
    server = serve(lambda call: call.reply(502, {}))
    run = sweep(server.url, *kind(tmp_path, 0.05))
    assert run.points[0]["status"] == "requests_failed" and 5 <= len(server.prompts) < 20


@pytest.mark.parametrize(
    ("statuses", "apart_s", "tolerated", "gives_up"),
    [
        (["http_503"] * 5, 3.75, 0.05, True),
        (["http_503"] * 4, 60, 0.05, False),
        (["http_503"] * 15, 1, 0.05, False),
        (["http_503"] * 4 + ["ok"] + ["http_503"] * 4, 60, 0.05, False),
        (["http_429"] * 5, 60, 0.05, False),
        (["http_503"] * 5, 60, 1, False),
    ],
)
def test_an_outage_is_five_server_errors_in_a_row_over_15_seconds(statuses, apart_s, tolerated, gives_up):
    count = FailureCount(tolerated, planned=1000)
    for number, status in enumerate(statuses):
        count.add(status, number * apart_s)
    assert bool(count.gave_up) == gives_up
