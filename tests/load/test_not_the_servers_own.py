"""A figure that describes a gateway, another replica or the client is null or is measured again."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import pyarrow.parquet as pq
import pytest

from sweep.analysis.limits import Meets, check_limits
from sweep.engines import get_engine
from tests.load.server import Call, Server, healthy, piece

VLLM = get_engine("vllm")
PACED = partial(healthy, gap_s=0.002)


def warns(row, words):
    return any(words in warning for warning in row["warnings"])


@pytest.mark.parametrize("joined", [False, True])
def test_a_gateway_that_buffers_whole_replies(joined, serve, measure):
    async def script(call):
        await call.send(*([piece(" the" * 8)] if joined else [piece()] * 8), after_s=0.1)
        await call.end(8)

    row, _ = measure(serve(script), goodput={"tpot_ms": 1})
    spoiled = ("mean_tpot_ms", "p99_itl_ms", "output_throughput_per_user", "request_goodput")
    assert [row.get(name) for name in spoiled] == [None] * 4
    assert warns(row, "arrived all at once") and row["output_throughput"]
    assert check_limits(row, {"median_tpot_ms": 50}).answer is not Meets.YES


def test_a_gateway_that_buffers_a_few_chunks_at_a_time(serve, measure):
    async def script(call):
        for _ in range(4):
            await call.send(*[piece()] * 4, after_s=0.04)
        await call.end(16)

    row, _ = measure(serve(script), osl=16)
    assert row.get("median_itl_ms") is None and row["median_tpot_ms"] and warns(row, "together")


def test_several_replies_in_one_stream_give_no_tpot(serve, measure):
    row, _ = measure(serve(PACED), body={"n": 2})
    assert (row.get("median_tpot_ms"), row.get("p99_itl_ms"), row["valid"]) == (None, None, True)


class Counting(Server):
    """Answers /metrics with each of `readings` in turn."""

    def __init__(self, count, readings):
        self.readings = iter(readings)
        super().__init__(count, PACED)

    async def route(self, head, length, reader, writer, reused):
        if not head.startswith("GET /metrics"):
            return await super().route(head, length, reader, writer, reused)
        text = f"vllm:generation_tokens_total {next(self.readings)}\n"
        return await Call(self, head, b"", writer, reused).reply(200, text.encode())


@pytest.mark.parametrize(
    ("readings", "cause"),
    [
        ((110_000, 12), "counters fell"),
        ((12, 110_000), "other traffic, or several replicas"),
        ((100, 108), "counted 8 output tokens where 16 arrived"),
        ((0, "NaN"), "counters fell"),
    ],
)
def test_counters_that_did_not_count_this_point_alone(readings, cause, serve, measure):
    row, _ = measure(serve(kind=Counting, readings=readings), engine=VLLM, sample_s=0)
    assert row["status"] == "ok" and warns(row, cause)
    assert (row.get("server_output_tokens"), row.get("preemptions")) == (None, None)


def test_counters_that_agree_are_kept(serve, measure):
    row, _ = measure(serve(kind=Counting, readings=(100, 116)), engine=VLLM, sample_s=0)
    assert row["server_output_tokens"] == 16 and not warns(row, "/metrics")


def test_a_paused_client_measures_its_point_again_and_does_not_blame_the_server(serve, command, tmp_path):
    server = serve(partial(healthy, gap_s=0.01))
    words = command(server.url, "num_requests=40", "timeouts.stall_s=1")
    with subprocess.Popen([sys.executable, "-m", "sweep", *words], stdout=subprocess.PIPE, text=True) as run:
        while len(server.calls) < 4 and run.poll() is None:
            time.sleep(0.01)
        os.kill(run.pid, signal.SIGSTOP)
        time.sleep(1.5)
        os.kill(run.pid, signal.SIGCONT)
        run.communicate()
    [row] = pq.read_table(tmp_path / "results/points.parquet").to_pylist()
    first, *_ = pq.read_table(tmp_path / "results/superseded/points.parquet").to_pylist()
    assert (first["status"], first["failed"]) == ("client_paused", 0) and "was paused for" in first["error"]
    assert (row["status"], row["completed"]) == ("ok", 40)
