import http.server
import socket
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from sweep.errors import Failure
from sweep.serve.claim import Claim
from sweep.serve.events import Described, Graded
from tests.serve.booting import Outcome, boot_of, eventually, marked, new_slot, run


def test_one_boot_serves_every_point_and_check():
    outcome = run("eval=[gsm8k_sglang,eos]")
    assert [(row["concurrency"], row["status"], row["cache_reset"]) for row in outcome.rows] == [
        (1, "ok", "ok"),
        (2, "ok", "ok"),
        (4, "ok", "ok"),
    ]
    assert [event.row["score"] for event in outcome.events if isinstance(event, Graded)] == [1, 1]
    assert outcome.log.count("stand-in server") == 1
    assert outcome.columns["server_command"][-4:-2] == ["--host", "127.0.0.1"]
    assert all(row.get("energy_j") is None and row.get("preemptions") is None for row in outcome.rows)


def test_a_cache_that_is_off_is_not_reset():
    assert run("concurrency=1", "+server.args.disable-radix-cache=true").rows[0]["cache_reset"] is None


def test_M15_a_refused_flush_is_tried_again_and_recorded():
    assert [row["cache_reset"] for row in run("concurrency=[1,2]", fault="refuse_resets=2").rows] == [
        "ok after 3 tries",
        "ok",
    ]


def test_M15_a_flush_that_is_never_accepted_marks_the_row():
    [row] = run("concurrency=1", "timeouts.flush_s=0.2", fault="refuse_resets=1000").rows
    assert row["cache_reset"] == "refused" and "not reset" in row["warnings"][-1]


class Stranger(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        self.server.load += 1

    def log_message(self, *_):
        pass


def test_R1_a_stranger_who_takes_the_port_gets_no_load_and_is_left_running():
    boot, _ = boot_of(fault="boot_s=60")
    with http.server.HTTPServer(("127.0.0.1", boot.port), Stranger) as stranger:
        stranger.load = 0
        threading.Thread(target=stranger.serve_forever, daemon=True).start()
        outcome = Outcome(boot.run())
        with Claim(new_slot(), 0) as later:
            assert later.port != boot.port
        socket.create_connection(stranger.server_address).close()
        stranger.shutdown()
    assert (outcome.failure.status, outcome.rows, stranger.load) == ("port_taken", [], 0)


def test_R2_port_ranges_do_not_overlap():
    with Claim(new_slot(), 0) as one, Claim(new_slot(), 0) as other:
        assert abs(one.port - other.port) >= 248  # SGLang's furthest derived port


def test_R3_a_grandchild_that_ignores_sigterm_is_gone_before_the_gpus_are_free():
    slot = new_slot()
    boot, mark = boot_of(fault="stubborn_child", slot=slot)
    with closing(boot.run()) as events:
        next(event for event in events if isinstance(event, Described) and "ready_at" in event.columns)
        assert len(marked(mark)) == 2
        with pytest.raises(Failure, match="still holds"):
            Claim(slot, wait_s=0)
    assert not marked(mark)
    Claim(slot, wait_s=0).close()


@pytest.mark.parametrize("victim", ["owner", "server", "watchdog"])
def test_R3_nothing_outlives_a_kill(victim):
    code = (
        "from tests.serve.booting import boot_of\n"
        "boot, mark = boot_of(fault='boot_s=60,' + %r)\n"
        "print(mark, flush=True); list(boot.run())"
    ) % ("" if victim == "watchdog" else "stubborn_child")
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as owner:
        mark = owner.stdout.readline().strip()
        eventually(lambda: len(marked(mark)) == (1 if victim == "watchdog" else 2))
        server = min(marked(mark), key=lambda process: len(process.parents()))
        {"owner": owner, "server": server, "watchdog": server.parent()}[victim].kill()
        eventually(lambda: not marked(mark))


def test_R4_a_boot_that_never_ends():
    outcome = run("timeouts.boot_s=3", fault="boot_s=600")
    assert outcome.failure.status == "boot_timeout" and "stand-in server" in outcome.log


def test_R4_streams_freeze_while_health_stays_good():
    outcome = run("timeouts.stall_s=1", fault="freeze_at=2")
    assert [row["status"] for row in outcome.rows] == ["ok", "stalled"]
    assert outcome.failure is None  # the last point is left for a fresh boot


def test_R5_a_death_at_boot_quotes_its_cause():
    failure = run(fault="die_at_boot=3").failure
    assert failure.status == "boot_failed"
    assert "status 3" in failure.error and "RuntimeError: CUDA graph capture failed" in failure.error


def test_R6_a_death_under_load_fails_that_point_alone():
    outcome = run(fault="die_at=2")
    assert [row["status"] for row in outcome.rows] == ["ok", "server_died"]
    assert "CUDA out of memory" in outcome.rows[1]["error"] and outcome.failure is None


def test_R12_another_layout_than_the_plans_is_not_measured():
    outcome = run(fault="report_tp=2")
    assert (outcome.failure.status, outcome.rows) == ("layout_mismatch", [])
    assert "tp_size is 2, not 1" in outcome.failure.error


def test_R14_a_key_reaches_the_server_and_not_its_log():
    boot, mark = boot_of(
        "concurrency=1", "+server.args.api-key=sk-1234567", "+server.env.HF_TOKEN=hf_abcdefg"
    )
    events = boot.run()
    started = next(events)
    [server] = eventually(lambda: marked(mark))
    assert "sk-1234567" in server.cmdline() and server.environ()["HF_TOKEN"] == "hf_abcdefg"
    outcome = Outcome([started, *events])
    assert "--api-key <hidden>" in outcome.log
    assert "sk-1234567" not in str(outcome.events) and "hf_abcdefg" not in str(outcome.events)


def test_a_prompt_too_short_for_its_template_fails_only_its_point():
    rows = run("concurrency=1", "isl=[2,16]", "load.chat_template=true").rows
    assert [row["status"] for row in rows] == ["bad_prompts", "ok"]
