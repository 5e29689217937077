"""Real engines on the CPU, at commits of a repository that is made from the installed package."""

import os
import shutil
from pathlib import Path

import pytest

from sweep.plan.plan import make_plan
from sweep.runtimes import stage_runtime
from sweep.runtimes.source import find_engine
from tests.engines.sweeps import SMALL, assert_counts_are_the_servers_own, sweep
from tests.serve.booting import finish, log_of
from tests.serve.repositories import Repo

pytestmark = [pytest.mark.engines, pytest.mark.slow, pytest.mark.timeout(1500)]

RUN = ("+exp=quickstart", *SMALL, "concurrency=1", "+server.env.OMP_NUM_THREADS=1")


def repository_of(overrides, folder, root):
    """Its one commit is tagged as the installed release. It has nothing that a build made."""
    server = make_plan([*RUN, *overrides]).works[0].server
    engine = find_engine(server, finish(stage_runtime(server, os.environ)), os.environ)
    built = shutil.ignore_patterns("*.so", "*.so.*", "_version.py", "vllm-rs", "__pycache__")
    package = shutil.copytree(Path(engine.folder, server.engine), folder / root / server.engine, ignore=built)
    repo = Repo(folder)
    repo.release = repo.commit("Release")
    repo.git("tag", f"v{engine.version.partition('+')[0]}")
    return repo, package


def append(file, text):
    file.write_text(f"{file.read_text()}\n{text}\n")


def test_a_branch_of_sglang_is_judged_against_its_merge_base(tmp_path):
    repo, package = repository_of([], tmp_path / "sglang", "python")
    repo.branch("slow")
    append(
        package / "srt/managers/scheduler.py",
        "def _slowly(*args, run=Scheduler.run_batch, **kwargs):\n"
        "    __import__('time').sleep(0.5)\n"
        "    return run(*args, **kwargs)\n"
        "Scheduler.run_batch = _slowly",
    )
    head = repo.commit("Sleep in every step")
    repo.switch("main")
    append(package / "__init__.py", "raise SystemExit('This is not the merge base.')")
    repo.commit("Break main")

    results = sweep(tmp_path / "r", *RUN, "num_requests=2", f"server.source={repo}", "+arms.pr.ref=slow")

    baseline, branch = results.points
    assert (baseline["engine_commit"], branch["engine_commit"]) == (repo.release, head)
    assert branch["median_tpot_ms"] > baseline["median_tpot_ms"] + 250
    assert branch["engine_kernels"] == f"sglang {branch['engine_version']}, built from {repo.release[:9]}"
    assert "Sleep in every step" in (results.directory / "report.md").read_text()


def test_vllm_runs_a_patched_commit_on_its_compiled_files(tmp_path, vllm_cpu):
    repo, package = repository_of(vllm_cpu, tmp_path / "vllm", "")
    append(
        package / "v1/worker/cpu_worker.py",
        "print('Patched, with kernels:', hasattr(torch.ops._C, 'rms_norm'), flush=True)",
    )
    head = repo.commit("Say that it is patched")

    results = sweep(tmp_path / "r", *RUN, *vllm_cpu, f"server.source={repo}", "server.ref=main")

    [row] = results.points
    assert_counts_are_the_servers_own(row)
    assert (row["engine_commit"], row["engine_version"][:6]) == (head, "0.32.0")
    assert "Patched, with kernels: True" in log_of(results)
