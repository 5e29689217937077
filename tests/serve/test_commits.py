"""A commit's Python runs over the installed engine, on compiled files that were built from the same code."""

import asyncio
import json
import os
import platform
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

import sweep
from sweep.cli.run import closing_lines
from sweep.cli.stage import stage_plan
from sweep.cluster import commits
from sweep.cluster.fleet import Fleet
from sweep.core.errors import UsageError
from sweep.plan.plan import make_plan
from sweep.report.write import write_reports
from sweep.runtimes.base import Launch
from sweep.strategy.grid import GridStrategy
from tests.serve.booting import LocalCluster, log_of, schedule
from tests.serve.hub import toy_checkpoint
from tests.serve.repositories import Repo, Site, write_files
from tests.serve.test_source import LAUNCHER, ROUTER

SOURCES = {"__init__.py": "CODE = 'the release'", "launch_server.py": LAUNCHER, "old.py": "the release"}
BUILT = {"_C.so": "installed", "third_party/made.py": "installed", "_version.py": "commit_id = None"}
PINS = {"sglang": "python/pyproject.toml", "vllm": "requirements/cpu.txt"}


def pins(engine, version):
    return {
        PINS[engine]: f"dep=={version}" if engine == "vllm" else f"project.dependencies = ['dep=={version}']"
    }


@pytest.fixture
def release(hub, tmp_path, monkeypatch):
    """Installs version 1.0 of an engine on the host, and returns a repository that ends at its tag."""
    hub.push("HuggingFaceTB/SmolLM2-135M-Instruct", toy_checkpoint())
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'site'}:{Path(sweep.__file__).parents[1]}")
    monkeypatch.setenv("SWEEP_VLLM_WHEELS", hub.url)  # which has none

    def install(engine):
        write_files(tmp_path / "site" / engine, SOURCES | BUILT)
        for name in (engine, "dep"):
            about = {"METADATA": f"Name: {name}\nVersion: 1.0\n", "RECORD": f"{name}/__init__.py,,"}
            write_files(tmp_path / f"site/{name}-1.0.dist-info", about)
        repo = Repo(tmp_path / "repo")
        write_files(repo.folder / ("python/sglang" if engine == "sglang" else "vllm"), SOURCES)
        repo.release = repo.commit("Release", pins(engine, "1.0"))
        repo.git("tag", "v1.0")
        return repo

    return install


@pytest.fixture
def plan(tmp_path):
    def make(*overrides):
        small = ["hardware=cpu", "runtime=host", "concurrency=1", "osl=2", "num_requests=1"]
        where = [f"results_dir={tmp_path / 'results'}", f"server.source={tmp_path / 'repo'}"]
        return make_plan(["+exp=quickstart", *small, *where, *overrides])

    return make


def staged(plan, cluster=None):
    fleet = Fleet(cluster or LocalCluster(), plan, lambda line: None)
    asyncio.run(fleet.start())
    [node] = fleet.nodes.values()
    return [fleet.stager.outcome(node, work.server) for work in plan.works]


def package(staged, engine):
    """What each file holds, in the package that Python finds."""
    program = f"import {engine}; print({engine}.__path__[0])"
    command = staged.installed.command(Launch("x", None, [sys.executable, "-B", "-c", program]), os.environ)
    folder = Path(subprocess.check_output(command.argv, env=command.env, text=True).strip())
    return {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*.*") if file.is_file()}


def test_a_branch_and_its_merge_base_run_on_a_node_with_no_git(release, plan, tmp_path, monkeypatch):
    repo = release("sglang")
    repo.branch("feature")
    code = "import os; CODE = f'the branch with {sorted(n for n in os.environ if n.endswith(\"_TOKEN\"))}'"
    head = repo.commit("Fuse the norm", {"python/sglang/__init__.py": code})
    write_files(repo.folder, {"python/sglang/__init__.py": "CODE = 'an edit'"})
    before = {file: file.stat().st_mtime_ns for file in repo.folder.rglob("*")}
    monkeypatch.setattr(commits, "_PIECE_BYTES", 100)
    node = {"SWEEP_CACHE_DIR": str(tmp_path / "node"), "PATH": str(tmp_path), "GITHUB_TOKEN": "ghp_abcdefgh"}
    secrets = ["+server.env.HF_TOKEN=hf_abcdefgh", "+server.env.OWN_TOKEN=abcdefgh"]
    run = plan("+arms.pr.ref=feature", *secrets)

    results = schedule(run, LocalCluster(node))

    rows = [(row["arm"], row["status"], row["engine_commit"], row["engine_dirty"]) for row in results.points]
    assert rows == [("baseline", "ok", repo.release, False), ("pr", "ok", head, False)]
    assert "It runs the release" in log_of(results)
    assert "It runs the branch with ['OWN_TOKEN']" in log_of(results)
    assert {file: file.stat().st_mtime_ns for file in repo.folder.rglob("*")} == before
    write_reports(results)
    report = (results.directory / "report.md").read_text()
    for text in ("Fuse the norm", f"sglang 1.0, built from {repo.release[:9]}", f"{head}:feature:"):
        assert text in report
    assert f'pr · {head[:9]} "Fuse the norm"' in closing_lines(results)
    repo.commit("Moved on")
    assert len(schedule(plan("+arms.pr.ref=feature", *secrets), LocalCluster(node)).boots) == 2


@pytest.mark.parametrize("is_known", [True, False])
def test_built_files_stay_and_renamed_ones_go(is_known, release, plan):
    repo = release("sglang")
    repo.commit("Rename", {"python/sglang/old.py": None, "python/sglang/new.py": "the commit"})
    if not is_known:
        repo.git("tag", "--delete", "v1.0")
    [one] = staged(plan("server.ref=main"))
    files = package(one, "sglang")
    assert files.keys() == {"__init__.py", "launch_server.py", "new.py", *BUILT}
    assert files.items() >= BUILT.items() and ("unknown commit" in one.kernels) != is_known


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"sgl-kernel/csrc/norm.cu": "", "sgl-kernel/README.md": ""}, r": sgl-kernel/csrc/norm\.cu\. "),
        (pins("sglang", "2.0"), r"python/pyproject.toml \(dep==2.0, and 1.0 is installed\)"),
    ],
)
def test_other_kernels_or_pins_are_refused_by_name(change, named, release, plan):
    repo = release("sglang")
    repo.commit("Change", change)
    repo.commit("Only Python", {"python/sglang/new.py": ""})
    with pytest.raises(UsageError, match=named):
        schedule(plan("server.ref=main"))
    assert "without this commit's" in staged(plan("server.ref=main", "+rules.same_kernels=null"))[0].kernels
    repo.git("tag", "--delete", "v1.0")
    assert all("unknown commit" in one.kernels for one in staged(plan("+arms.pr.ref=main")))
    with pytest.raises(UsageError, match=f"the run's first commit.*{named}"):
        staged(plan("+arms.pr.ref=main~1"))


def test_a_build_that_names_its_commit_is_not_taken_for_its_tag(release, plan, tmp_path):
    repo = release("sglang")
    nightly = repo.commit("Change", {"rust/tree.rs": ""})
    write_files(tmp_path, {"site/sglang/_version.py": f"commit_id = 'g{nightly[:9]}'"})
    assert staged(plan("server.ref=main"))[0].kernels == f"sglang 1.0, built from {nightly[:9]}"


def test_vllm_takes_the_wheel_of_a_commit_or_its_merge_base(release, plan, tmp_path, monkeypatch):
    repo = release("vllm")
    base = repo.commit("A new kernel", {"csrc/norm.cu": "new"})
    repo.branch("kernel")
    repo.commit("Another kernel", {"csrc/norm.cu": "newer"})
    repo.branch("python", "main")
    repo.commit("Only Python", {"vllm/old.py": None, "vllm/new.py": "the branch"})
    name = f"vllm-1.1+cpu-cp38-abi3-manylinux_2_35_{platform.machine()}.whl"
    listed = [{"platform_tag": "other", "path": "no"}, {"platform_tag": name, "path": f"../../{name}"}]
    write_files(tmp_path / "wheels" / base, {"cpu/vllm/metadata.json": json.dumps(listed)})
    with zipfile.ZipFile(tmp_path / "wheels" / base / name, "w") as wheel:
        for file in (*SOURCES, "_C.so"):
            wheel.writestr(f"vllm/{file}", "the wheel")
    vllm = ("engine=vllm", "server.command=python3 -m vllm.launch_server")
    with Site(tmp_path / "wheels") as site:
        monkeypatch.setenv("SWEEP_VLLM_WHEELS", site.url)
        assert stage_plan(plan(*vllm, "+arms.pr.ref=python")) == 0
        with pytest.raises(UsageError, match=r"csrc/norm\.cu\. .* has no cpu-\w+ wheel"):
            staged(plan(*vllm, "server.ref=kernel"))
    assert sum(path.endswith(".whl") for path in site.paths) == 1

    node = LocalCluster({"SWEEP_CACHE_DIR": str(tmp_path / "node")})
    baseline, branch = staged(plan(*vllm, "+arms.pr.ref=python"), node)
    assert baseline.kernels == branch.kernels == f"the wheel of {base[:9]}"
    files = package(branch, "vllm")
    assert files.keys() == {"__init__.py", "launch_server.py", "new.py", "_C.so"}
    assert (files["_C.so"], package(baseline, "vllm")["old.py"]) == ("the wheel", "the release")


def test_a_commit_that_a_strategy_adds_is_staged_or_gets_a_refused_row(release, plan):
    repo = release("sglang")
    repo.commit("Only Python", {"python/sglang/__init__.py": "CODE = 'the second'"})
    repo.commit("Rust", {"rust/tree.rs": ""})
    run = plan("server.ref=v1.0")
    [first], later = run.works, []
    for ref in ("main~1", "main"):
        server = replace(first.server.at_commit(run.refs.resolve(str(repo), ref)), axes=(("ref", ref),))
        later.append(
            replace(first, server=server, points=(replace(first.points[0], server=server, series_id=ref),))
        )

    class Walk(GridStrategy):
        def works(self, done):
            return [first, *later] if done else [first]

    results = schedule(run, strategy=Walk(run))
    assert [row["status"] for row in results.points] == ["ok", "ok", "commit_refused"]
    assert "It runs the second" in log_of(results)


def test_workers_behind_a_router_run_the_commit(release, plan, tmp_path):
    release("sglang").commit("Only Python", {"python/sglang/__init__.py": "CODE = 'the second'"})
    write_files(tmp_path / "site/sglang_router", {"__init__.py": "", "launch_router.py": ROUTER})
    results = schedule(plan("+grid.small.replicas=2", "server.ref=main"))
    assert [row["status"] for row in results.points] == ["ok"]
    logs = results.directory.glob("logs/*.worker*")
    assert ["It runs the second" in log.read_text() for log in logs] == [True, True]


def test_a_checkout_without_a_ref_runs_as_it_is_and_says_so(release, plan):
    repo = release("sglang")
    assert staged(plan())[0].columns()["engine_dirty"] is False
    write_files(repo.folder, {"python/sglang/__init__.py": "CODE = 'an edit'"})
    results = schedule(plan())
    assert [(row["engine_commit"], row["engine_dirty"]) for row in results.points] == [(repo.release, True)]
    assert "It runs an edit" in log_of(results)
