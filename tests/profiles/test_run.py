"""A profiled A/B from its command to its explanation, on stand-in servers that write synthetic traces."""

import asyncio
from pathlib import Path

import pytest

import sweep
from sweep.cli.main import main
from sweep.cluster.scheduler import Scheduler
from tests.serve.booting import LocalCluster
from tests.serve.hub import toy_checkpoint
from tests.serve.repositories import write_files

LAUNCHER = """
import os
from pathlib import Path
from sweep.rehearsal import server
from tests.profiles import synthetic

async def route(self, path, request, writer, usual=server.StandInServer._route):
    if path == "/stop_profile":
        layer = synthetic.LAYER | {synthetic.EXPERTS: int(os.environ.get("EXPERTS_US", 290))}
        synthetic.trace(Path(os.environ["SGLANG_TORCH_PROFILER_DIR"]), engine="sglang", layer=layer)
    await usual(self, "/health" if path.endswith("_profile") else path, request, writer)

server.StandInServer._route = route
os.environ["SWEEP_STAND_IN"] = "token_ms=6"
server.main()
"""


@pytest.mark.slow
def test_a_profiled_ab_ends_with_its_explanation(hub, tmp_path, monkeypatch, capsys):
    hub.push("HuggingFaceTB/SmolLM2-135M-Instruct", toy_checkpoint())
    write_files(tmp_path / "site", {"sglang/__init__.py": "", "sglang/launch_server.py": LAUNCHER})
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'site'}:{Path(sweep.__file__).parents[1]}")

    def without_ray(ledger, watcher):
        asyncio.run(Scheduler(LocalCluster(), ledger, {}, watcher).run())

    monkeypatch.setattr("sweep.cli.run.run", without_ray)
    load = ["concurrency=1", "num_requests=1", "osl=200", "profile.after_s=0.5", "profile.seconds=0.1"]
    arm = ["+arms.slow.env.EXPERTS_US=470", "repeats=4", f"results_dir={tmp_path / 'run'}"]
    main(["+exp=quickstart", "hardware=cpu", "runtime=host", *load, *arm])
    ran, _, explanation = capsys.readouterr().out.partition("report.html\n\n")
    assert "2 points profiled." in ran and ran.count(": profiled\n") == 2 and "tok/s" not in ran
    assert explanation.startswith("A decode step takes 1.80 ms longer with slow than with baseline")
    assert "that the client saw before the profiler began" in explanation
    assert main(["explain", str(tmp_path / "run")]) == 0
    assert capsys.readouterr().out == explanation
