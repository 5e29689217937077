"""What the server sees of closed and open loops, and the metrics that are computed from them."""

import asyncio
import resource
import statistics
import subprocess
import sys
import threading
import time
from functools import partial

import numpy as np
import psutil
import pytest

from sweep.load.pool import Connection
from tests.load.server import healthy


def in_waves(size):
    """Answers nothing until `size` requests are waiting."""
    barrier = asyncio.Barrier(size)

    async def script(call):
        await barrier.wait()
        await healthy(call)

    return script


@pytest.mark.parametrize(("concurrency", "processes"), [(128, 1), (1024, 1), (127, 2)])
def test_the_server_sees_exactly_the_concurrency(concurrency, processes, serve, measure):
    server, count = serve(in_waves(concurrency)), 2 * concurrency
    row, records = measure(
        server, osl=1, concurrency=concurrency, num_requests=count, client_processes=processes
    )
    assert server.peak == row["max_concurrent_requests"] == concurrency
    assert (row["completed"], row["client_processes"]) == (count, processes)
    assert len(set(map(tuple, server.prompts))) == len(server.prompts) == count
    assert row["p99_ttft_ms"] == pytest.approx(np.percentile([record["ttft_ms"] for record in records], 99))


def test_a_low_soft_limit_on_files_is_raised(serve, measure):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    server = serve(in_waves(512))
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        row, _ = measure(server, osl=1, concurrency=512, num_requests=512)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert row["completed"] == 512


def test_a_low_hard_limit_is_refused_before_anything_is_sent(serve, command):
    server = serve()
    limited = ["bash", "-c", 'ulimit -n 256; exec "$@"', "-", sys.executable, "-m", "sweep"]
    done = subprocess.run([*limited, *command(server.url, "concurrency=512")], capture_output=True, text=True)
    assert (done.returncode, server.heads) == (2, [])
    assert "hard limit (ulimit -Hn) of 256" in done.stderr


def test_a_client_with_little_to_do_reports_little_cpu(serve, measure):
    row, _ = measure(serve(partial(healthy, first_s=0.1)))
    assert 0 < row["client_cpu"] < 0.5


def test_a_read_is_dated_by_its_arrival_however_late_it_is_made(serve):
    connection = Connection("127.0.0.1", serve().port, None)
    time.sleep(0.1)  # the kernel turns its stamps on in the background
    sent = time.time()
    connection.write(b"GET /v1/models HTTP/1.1\r\n\r\n")
    time.sleep(0.5)
    data, stamp = connection.read()
    connection.close()
    assert data.startswith(b"HTTP/1.1 200")
    assert sent < stamp < time.time() - 0.1


def test_latencies_are_the_servers(serve, measure):
    row, _ = measure(serve(partial(healthy, first_s=0.2, gap_s=0.02)), concurrency=2, osl=11)
    assert 200 <= row["mean_ttft_ms"] < 390
    assert 10 < row["mean_tpot_ms"] < 40


def test_warm_ups_are_sent_first_and_counted_nowhere(serve, measure):
    server = serve(lambda call: call.reply(500, {}) if call.number <= 3 else healthy(call))
    row, _ = measure(server, warmup_requests=3)
    assert (len(server.prompts), row["completed"], row["failed"]) == (5, 2, 0)


@pytest.mark.parametrize("processes", [1, 2])
def test_an_open_loop_sends_on_schedule_whatever_is_still_running(processes, serve, measure):
    open_loop = {"concurrency": None, "request_rate": 400, "arrival": "even", "client_processes": processes}
    row, records = measure(serve(in_waves(100)), osl=1, num_requests=100, **open_loop)
    assert row["completed"] == 100
    assert [record["start_s"] for record in records] == pytest.approx(np.arange(100) / 400, abs=1e-6)
    assert min(record["send_delay_ms"] for record in records) >= 0


def test_poisson_arrivals_keep_the_rate_and_have_exponential_gaps(serve, measure):
    _, records = measure(serve(), osl=1, concurrency=None, request_rate=1000, num_requests=400)
    gaps = np.diff([record["start_s"] for record in records])
    assert gaps.mean() == pytest.approx(0.001)
    assert gaps.std() == pytest.approx(0.001, rel=0.25)


def test_an_open_loop_counts_latency_from_the_scheduled_time(serve, measure):
    server = serve(partial(healthy, first_s=0.1))
    _, records = measure(server, concurrency=1, request_rate=1000, arrival="even", num_requests=4)
    assert server.peak == 1
    assert records[3]["send_delay_ms"] >= 297
    assert records[3]["ttft_ms"] >= records[3]["send_delay_ms"] + 100


def test_a_client_process_that_dies_fails_the_point(serve, measure):
    before = set(psutil.Process().children())

    async def script(call):
        for child in set(psutil.Process().children()) - before if call.number == 1 else ():
            if "spawn_main" in " ".join(child.cmdline()):
                child.kill()
        await healthy(call, first_s=0.1)

    row, _ = measure(serve(script), concurrency=2, client_processes=2)
    assert row["status"] == "client_died"


def test_no_thread_or_socket_outlives_a_point(serve, measure):
    server = serve()
    threads = threading.active_count()
    measure(server, concurrency=40, num_requests=40)
    deadline = time.monotonic() + 5
    while threading.active_count() > threads and time.monotonic() < deadline:
        time.sleep(0.01)
    assert threading.active_count() <= threads
    assert not [c for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == server.port]


def test_the_row_can_be_worked_out_again_from_the_saved_requests(serve, sweep):
    async def script(call):
        if call.number == 5:
            return await call.reply(503, {})
        return await healthy(call, first_s=0.3 if call.number % 6 == 0 else 0, gap_s=0.002)

    settings = ("workload=inferencex", "osl=10", "concurrency=4", "gpus=2", "load.goodput.ttft_ms=250")
    run = sweep(serve(script).url, *settings)
    [row], ok = run.points, [record for record in run.requests if record["status"] == "ok"]
    assert (run.status, len(run.requests), row["completed"]) == (0, 40, 39)
    duration = max(r["start_s"] + r["e2el_ms"] / 1000 for r in ok) - min(r["start_s"] for r in run.requests)
    inputs, outputs = (sum(r[name] for r in ok) for name in ("input_tokens", "output_tokens"))
    latencies = {
        "ttft": [r["ttft_ms"] for r in ok],
        "e2el": [r["e2el_ms"] for r in ok],
        "tpot": [(r["e2el_ms"] - r["ttft_ms"]) / (r["output_tokens"] - 1) for r in ok],
        "itl": [gap for r in ok for gap in r["itl_ms"]],
    }
    expected = {
        "duration": duration,
        "request_throughput": 39 / duration,
        "request_goodput": sum(ttft <= 250 for ttft in latencies["ttft"]) / duration,
        "input_throughput": inputs / duration,
        "output_throughput": outputs / duration,
        "total_token_throughput_per_gpu": (inputs + outputs) / duration / 2,
        "output_throughput_per_user": 1000 / statistics.median(latencies["tpot"]),
        "p90_e2e_throughput_per_user": 1000
        / np.percentile([r["e2el_ms"] / r["output_tokens"] for r in ok], 90),
        "mean_concurrency": sum(r["e2el_ms"] - r["send_delay_ms"] for r in ok) / 1000 / duration,
    }
    for name, values in latencies.items():
        cuts = statistics.quantiles(values, n=1000, method="inclusive")
        spread = {"mean": statistics.mean(values), "std": statistics.pstdev(values), "median": cuts[499]}
        spread |= {"p90": cuts[899], "p95": cuts[949], "p99": cuts[989], "p99.9": cuts[998]}
        expected |= {f"{statistic}_{name}_ms": number for statistic, number in spread.items()}
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert 0 < row["request_goodput"] < row["request_throughput"]
