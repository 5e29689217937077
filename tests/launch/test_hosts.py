import os
import re
import signal
import stat
import subprocess
from pathlib import Path

import pytest

from tests.cluster.sweeps import ROOT, Drill, until

SCRIPT = ROOT / "launch/hosts.sh"


@pytest.mark.parametrize("words", [[], ["head", "+exp=quickstart"], ["worker"]])
def test_a_wrong_call_shows_the_usage(words):
    ended = subprocess.run([SCRIPT, *words], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr[:6]) == (2, "usage:")


def test_the_printed_command_carries_the_heads_python_and_cache_through_ssh(tmp_path):
    python, ssh = tmp_path / "my python", tmp_path / "ssh"
    python.write_text(
        """#!/bin/bash
case "$*" in
*sys.executable*) echo "$0" ;;
*--join*) echo "joined $4 with $RAY_AUTH_TOKEN and $SWEEP_CACHE_DIR" ;;
*cluster.node) echo 127.0.0.1:1 ;;
esac
"""
    )
    ssh.write_text('#!/bin/bash\nshift; exec env -i bash -c "$*"\n')  # as ssh does, with a bare environment
    python.chmod(0o700)
    ssh.chmod(0o700)
    env = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SWEEP_PYTHON": python,
        "SWEEP_CACHE_DIR": "/nvme/it's $mine",
    }
    told = subprocess.run([SCRIPT, "head", "2"], env=env, capture_output=True, text=True).stdout
    command = re.search(r"ssh WORKER .*(?= <)", told)[0]
    worker = subprocess.run(["bash", "-c", command], env=env, input="abc\n", capture_output=True, text=True)
    assert worker.stdout == "joined 127.0.0.1:1 with abc and /nvme/it's $mine\n", worker.stderr


@pytest.mark.slow
@pytest.mark.multinode
def test_two_jobs_share_a_machine_and_each_cleans_up(network, tmp_path):
    def start(run, nodes):
        run.start(command=(*network.enter, SCRIPT, "head", nodes), env=network.env)
        told = until(lambda: re.search(r"worker (\S+) <(\S+)", run.output), "the head")
        return told[1], Path(told[2])

    pair = Drill(tmp_path / "pair", "simulate=true", "repeats=4")
    alone = Drill(
        tmp_path / "alone", "simulate=true", "osl=100", "concurrency=[1,2,3,4,5,6,7,8]", "repeats=20"
    )
    address, token = start(pair, "2")
    _, other_token = start(alone, "1")
    assert token.read_text() != other_token.read_text()
    assert stat.S_IMODE(token.stat().st_mode) == 0o600
    with token.open() as stdin:
        worker = network.start(SCRIPT, "worker", address, stdin=stdin)

    pair.finish()
    assert worker.wait(60) == 0
    pair.assert_each_point_once()
    assert len({row["node"] for row in pair.results.points}) == 2

    alone.wait_for_points(1)
    alone.process.send_signal(signal.SIGINT)
    alone.finish(130)
    assert {row["status"] for row in alone.results.points} == {"ok"}
    network.assert_gone("")
    assert not [*network.ray_folder.iterdir(), *filter(Path.exists, (token, other_token))]
