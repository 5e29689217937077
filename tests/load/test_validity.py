"""A row counts only if its figures are the server's own. A flaw is cured on the same boot if it can be."""

import ctypes
import os
import subprocess
import sys
import time
from functools import partial

import psutil
import pyarrow.parquet as pq
import pytest

from sweep.load import generator
from sweep.node.process import cpu_wait, read_cpus
from tests.load.server import event, healthy, piece

PACED = partial(healthy, first_s=0.02, gap_s=0.005)


def hold_up_the_client(seconds):
    ctypes.PyDLL(None).usleep(round(seconds * 1e6))  # keeps the interpreter's lock, which the client needs


async def ends_while_the_client_is_held_up(call):
    await call.send(piece(), after_s=0.02)
    await call.send(piece(), piece(), piece(finish="length"), after_s=0.02)
    call.server.hold(call)


def last_words_then_hold(call):
    """Sends the reply's end, and stops the client before it can read that."""
    usage = event({"choices": [], "usage": {"completion_tokens": 4}}) + b"data: [DONE]\n\n"
    ending = b"%x\r\n%b\r\n0\r\n\r\n" % (len(usage), usage)
    ctypes.PyDLL(None).write(call.writer.get_extra_info("socket").fileno(), ending, len(ending))
    hold_up_the_client(0.15)


def slow_client_server(serve, while_):
    server = serve(lambda call: (ends_while_the_client_is_held_up if while_(call) else PACED)(call))
    server.hold = last_words_then_hold
    return server


@pytest.mark.alone
def test_a_client_that_fell_behind_is_given_more_processes(serve, sweep):
    server = slow_client_server(serve, while_=lambda call: call.number <= 8)
    run = sweep(server.url)
    [row] = run.points
    assert (run.status, row["valid"], row["invalid_reason"]) == (0, True, None)
    assert row["client_processes"] == min(2, len(os.sched_getaffinity(0)))
    [first] = pq.read_table(run.folder / "superseded/points.parquet").to_pylist()
    assert (first["status"], first["valid"], first["client_saturated"]) == ("ok", False, True)
    assert first["boot_id"] == row["boot_id"] and row["output_throughput"] > 2 * first["output_throughput"]
    assert len(set(server.prompts)) == 16


@pytest.mark.alone
def test_a_client_that_stays_behind_gives_a_row_that_is_kept_and_does_not_count(serve, sweep):
    server = slow_client_server(serve, while_=lambda call: call.number <= 3 * 4)
    run = sweep(server.url, "concurrency=1", "limits.median_ttft_ms=1000")
    [row] = run.points
    assert (run.status, row["status"], row["valid"], len(server.prompts)) == (1, "ok", False, 3 * 4)
    assert "could not keep up" in row["invalid_reason"] and row["invalid_reason"] in run.output
    again = sweep(server.url, "concurrency=1", "limits.median_ttft_ms=1000")
    assert (again.status, again.points[0]["valid"]) == (0, True)


@pytest.mark.alone
def test_a_delay_that_touches_no_figure_does_no_harm(serve, measure):
    async def script(call):
        hold_up_the_client(0.15)
        await healthy(call, first_s=0.05, gap_s=0.01)

    row, _ = measure(serve(script), osl=4)
    assert row["client_lag_p99_ms"] > 50 and row["valid"]


@pytest.mark.alone
def test_cpu_use_alone_proves_nothing(serve, measure, monkeypatch):
    monkeypatch.setattr(generator, "thread_time", lambda: 0.97 * time.monotonic())
    row, _ = measure(serve(partial(healthy, first_s=0.15, gap_s=0.005)))
    assert row["client_cpu"] == pytest.approx(0.97, abs=0.02)
    assert (row["valid"], row["client_saturated"]) == (True, False)


@pytest.mark.alone
def test_requests_that_the_client_sent_late_spoil_an_open_loop(serve, measure):
    async def script(call):
        hold_up_the_client(0.2 if call.number == 1 else 0)
        await PACED(call)

    row, _ = measure(serve(script), concurrency=None, request_rate=20, arrival="even", num_requests=8)
    assert not row["valid"] and "to the TTFT of" in row["invalid_reason"]


@pytest.mark.alone
def test_a_wait_for_the_users_own_cap_is_the_servers(serve, measure):
    row, _ = measure(serve(PACED), concurrency=1, request_rate=200, arrival="even", num_requests=16)
    assert row["send_delay_p99_ms"] > 500 and row["valid"] and row["overloaded"]


def test_replies_that_ignore_the_length_asked_for_do_not_count(serve, measure):
    async def script(call):
        await call.send(piece(), piece(finish="stop"))
        await call.end(2)

    assert "75% shorter" in measure(serve(script))[0]["invalid_reason"]
    assert measure(serve(script), ignore_eos=False)[0]["valid"]


def test_prompts_that_the_server_cut_short_do_not_count(serve, measure):
    async def script(call):
        await call.send(piece(finish="length"))
        await call.end(1, prompt_tokens=256)

    row, _ = measure(serve(script), isl=1000, osl=1)
    assert "counted 512 prompt tokens where 2,000 were intended" in row["invalid_reason"]


def busy(cpu, is_our_child):
    loop = ["taskset", "-c", str(cpu), sys.executable, "-S", "-c", "while True: pass"]
    if is_our_child:
        return psutil.Popen(loop)
    return psutil.Process(
        int(subprocess.check_output(["bash", "-c", '"$@" >/dev/null & echo $!', "-", *loop]))
    )


@pytest.mark.alone
@pytest.mark.parametrize("rivals_are_ours", [False, True])
def test_a_server_is_starved_only_by_programs_that_are_not_ours(rivals_are_ours):
    cpu = min(os.sched_getaffinity(0))
    server, *_ = processes = [busy(cpu, is_ours) for is_ours in (True, rivals_are_ours, rivals_are_ours)]
    try:
        time.sleep(0.1)
        before = read_cpus([server])
        time.sleep(1)
        wait = cpu_wait(before, read_cpus([server]))
    finally:
        for process in processes:
            process.kill()
        psutil.wait_procs(processes, timeout=1)
    assert wait.share == pytest.approx(2 / 3, abs=0.1)
    assert wait.is_starved != rivals_are_ours
