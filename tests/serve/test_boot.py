"""One server's life, from its claim to its stop."""

import http.server
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sweep.core.errors import Failure
from sweep.model.parts import parts_of, wire
from sweep.runtimes.staging import Pins, stage
from sweep.serve.claim import Claim
from sweep.serve.running_part import RunningPart
from tests.serve.booting import Watcher, eventually, finish, log_of, marked, new_slot, quickstart, schedule


@pytest.fixture
def run(tmp_path):
    def run(*overrides, fault="", watcher=None):
        results = schedule(quickstart(tmp_path, *overrides, fault=fault), watcher=watcher)
        assert not marked(tmp_path)
        return results

    return run


def column(rows, name="status"):
    return [row[name] for row in rows]


def test_one_boot_serves_every_point_and_eval(run):
    results = run("eval=[gsm8k_sglang,eos]")
    assert [(row["concurrency"], row["status"], row["cache_reset"]) for row in results.points] == [
        (1, "ok", "ok"),
        (2, "ok", "ok"),
        (4, "ok", "ok"),
    ]
    assert column(results.evals, "score") == [1, 1]
    assert log_of(results).count("stand-in server") == 1
    assert results.boots[0]["server_command"][-4:-2] == ["--host", "127.0.0.1"]
    assert all(row["energy_j"] is None and row["preemptions"] is None for row in results.points)


def test_a_cache_that_is_off_is_not_reset(run):
    assert run("concurrency=1", "+server.args.disable-radix-cache=true").points[0]["cache_reset"] is None


def test_a_refused_cache_reset_is_tried_again_and_recorded(run):
    points = run("concurrency=[1,2]", fault="refuse_resets=2").points
    assert column(points, "cache_reset") == ["ok after 3 tries", "ok"]


def test_a_cache_reset_that_is_never_accepted_marks_the_row(run):
    [row] = run("concurrency=1", "timeouts.flush_s=0.2", fault="refuse_resets=1000").points
    assert (row["cache_reset"], row["valid"]) == ("refused", True)  # its random prompts were new anyway


class Stranger(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        self.server.load += 1

    def log_message(self, *_):
        pass


def test_a_stranger_who_takes_the_port_gets_no_load_and_is_left_running(run, tmp_path):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, "+cluster.attempts=1", fault="boot_s=60")
        port = int(eventually(lambda: marked(tmp_path))[0].cmdline()[-1])
        with http.server.HTTPServer(("127.0.0.1", port), Stranger) as stranger:
            stranger.load = 0
            threading.Thread(target=stranger.serve_forever, daemon=True).start()
            results = running.result()
            with Claim(new_slot(), 0) as later:
                assert later.port != port
            socket.create_connection(stranger.server_address).close()
            stranger.shutdown()
    assert (set(column(results.points)), stranger.load) == ({"port_taken"}, 0)


def test_no_port_that_an_engine_may_derive_is_shared_or_taken():
    reach = 248  # SGLang derives ports up to its own + 247
    with Claim(new_slot(), 0) as first:
        pass
    with (
        socket.create_server(("127.0.0.1", first.port + reach - 1)) as stranger,
        Claim(new_slot(), 0) as one,
        Claim(new_slot(), 0) as other,
    ):
        listeners = [
            socket.create_server(("127.0.0.1", claim.port + offset))
            for claim in (one, other)
            for offset in range(reach)
        ]
        ports = {listener.getsockname()[1] for listener in (*listeners, stranger)}
        for listener in listeners:
            listener.close()
    assert len(ports) == 2 * reach + 1


def test_a_grandchild_that_ignores_sigterm_is_gone_before_the_gpus_are_free(tmp_path):
    plan, slot = quickstart(tmp_path, fault="stubborn_child"), new_slot()
    server = plan.works[0].server
    [part], staged = parts_of(server), finish(stage(server, os.environ, Pins()))
    with RunningPart(part, 1, slot, staged, plan.timeouts, os.environ) as worker:
        worker.prepare(*wire([part], worker.whereabouts()[:1]))
        worker.start()
        eventually(worker.is_healthy)
        assert len(marked(tmp_path)) == 2
        with pytest.raises(Failure, match="still holds"):
            Claim(slot, wait_s=0)
    assert not marked(tmp_path)
    Claim(slot, wait_s=0).close()


@pytest.mark.parametrize("victim", ["owner", "server", "watchdog"])
def test_nothing_outlives_a_kill(victim, tmp_path):
    fault = "boot_s=60," + ("" if victim == "watchdog" else "stubborn_child")
    code = f"from tests.serve.booting import *; schedule(quickstart({str(tmp_path)!r}, fault={fault!r}))"
    with subprocess.Popen([sys.executable, "-c", code]) as owner:
        eventually(lambda: len(marked(tmp_path)) == (1 if victim == "watchdog" else 2))
        server = min(marked(tmp_path), key=lambda process: len(process.parents()))
        {"owner": owner, "server": server, "watchdog": server.parent()}[victim].kill()
        eventually(lambda: not marked(tmp_path))


def test_a_boot_that_never_ends_is_given_up_and_the_next_server_boots(run):
    arms = "+arms.hangs.env.SWEEP_STAND_IN=boot_s=600", "+arms.works.env.SWEEP_STAND_IN=boot_s=0"
    results = run("timeouts.boot_s=5", "concurrency=1", *arms, fault=None)
    assert column(results.boots) == column(results.points) == ["boot_timeout", "ok"]
    assert log_of(results).count("stand-in server") == 2


def test_streams_that_freeze_while_health_stays_good_cost_one_point_and_a_fresh_boot(run):
    results = run("timeouts.stall_s=1", "concurrency=[1,2]", "isl=[16,32]", fault="freeze_at=2")
    assert column(results.points) == ["ok", "stalled"] * 2
    first, second = column(results.boots, "boot_id")
    assert column(results.points, "boot_id") == [first, first, second, second]


def test_a_death_at_boot_quotes_its_cause(run):
    [boot] = run(fault="die_at_boot=3").boots
    assert boot["status"] == "boot_failed"
    assert "status 3" in boot["error"] and "RuntimeError: CUDA graph capture failed" in boot["error"]


def test_a_death_under_load_fails_that_point_alone(run):
    results = run("concurrency=[1,2]", "isl=[16,32]", fault="die_at=2")
    assert column(results.points) == ["ok", "server_died"] * 2
    assert "CUDA out of memory" in results.points[1]["error"]
    assert column(results.boots) == ["ok", "ok"]


def test_another_layout_than_the_plans_is_not_measured(run):
    results = run(fault="report_tp=2")
    assert {(row["status"], row["completed"]) for row in results.points} == {("layout_mismatch", None)}
    assert "tp_size is 2, not 1" in results.boots[0]["error"]


def test_a_key_reaches_the_server_and_no_file(run, tmp_path):
    seen = []
    watcher = Watcher(on_saved=lambda row: seen.extend((p.cmdline(), p.environ()) for p in marked(tmp_path)))
    secrets = "+server.args.api-key=sk-1234567", "+server.env.HF_TOKEN=hf_abcdefg"
    results = run("concurrency=1", *secrets, watcher=watcher)
    [(argv, environ)] = seen
    assert "sk-1234567" in argv and environ["HF_TOKEN"] == "hf_abcdefg"
    assert "--api-key <hidden>" in log_of(results)
    saved = str(results) + log_of(results) + (tmp_path / "journal.jsonl").read_text()
    assert "sk-1234567" not in saved and "hf_abcdefg" not in saved


def test_a_prompt_too_short_for_its_template_fails_only_its_point(run):
    points = run("concurrency=1", "isl=[2,16]", "load.chat_template=true").points
    assert column(points) == ["bad_prompts", "ok"]
