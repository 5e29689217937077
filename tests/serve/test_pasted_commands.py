"""A report gives every process of a deployment, so that pasting its commands starts it."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import httpx

import sweep
from sweep.model.parts import PORTS_EACH
from sweep.report.commands import start_script
from sweep.report.write import write_reports
from sweep.serve import claim
from tests.serve.booting import eventually, quickstart, schedule
from tests.serve.pasting import blocks_of, pasted, url_in

# Each notes how it was started, and then becomes the stand-in. The router gives up if a worker is down.
VLLM = (
    f'echo "worker $CUDA_VISIBLE_DEVICES" >> "$STARTS"; exec {sys.executable} -m sweep.rehearsal.server "$@"'
)
ROUTER = f"""
for word; do case $word in http://*) curl -fs --noproxy '*' $word/health || exit 1;; esac; done
echo router >> "$STARTS"; exec {sys.executable} -m sweep.rehearsal.server "$@"
"""


def rehearsed(folder, *overrides, fault=None):
    small = ("engine=vllm", "hardware=gb200", "osl=2", "concurrency=1")
    return schedule(quickstart(folder, *small, *overrides, fault=fault))


def test_pasting_starts_each_worker_on_its_own_gpus_and_then_the_router(tmp_path, monkeypatch):
    # Pasted commands reuse the run's ports without claiming them, so other tests' servers must not get these.
    monkeypatch.setattr(claim, "_PORTS", range(31_000, 32_536, PORTS_EACH))
    write_reports(rehearsed(tmp_path, "+grid.small.prefill.tp=1", "+grid.small.decode.tp=2"))
    script, loads = blocks_of(tmp_path)
    for name, body in (("vllm", VLLM), ("python3", ROUTER)):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": str(Path(sweep.__file__).parents[1])}

    def answer():
        with suppress(httpx.HTTPError):
            request = {"messages": [{"content": "Hello"}]}
            return httpx.post(f"{url_in(loads)}/v1/chat/completions", json=request, trust_env=False)

    with pasted(script, env | {"STARTS": str(tmp_path / "starts")}):
        assert eventually(answer).is_success
    *workers, last = (tmp_path / "starts").read_text().splitlines()
    assert (sorted(workers), last) == (["worker 0,1", "worker 2"], "router")
    assert url_in(loads).startswith("http://127.0.0.1:31")
    assert "launch_router" in (tmp_path / "report.html").read_text()


def test_a_server_that_spans_nodes_has_a_command_for_each(tmp_path):
    [row] = rehearsed(tmp_path, "+grid.small.tp=8").points
    _, first, second = start_script(row).split("# On ")
    assert first.startswith("virtual-gb200-0") and "--node-rank 0" in first
    assert second.startswith("virtual-gb200-1") and "--node-rank 1" in second


def test_a_boot_that_failed_still_gives_its_router_and_etcd(tmp_path):
    [row] = rehearsed(tmp_path, "+grid.small.replicas=2", "router=dynamo", fault="die_at_boot=1").points
    script = start_script(row)
    assert row["status"] == "boot_failed" and script.count("dynamo.vllm") == 2
    assert script.index(" etcd ") < script.index("dynamo.vllm") < script.index("dynamo.frontend")
