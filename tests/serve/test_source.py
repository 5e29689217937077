"""A row's build names the code that ran: a checkout's snapshot, a host's engine, and the node's files."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import sweep
from sweep.core.errors import Failure
from sweep.plan.plan import make_plan
from sweep.runtimes.base import Launch
from sweep.runtimes.staging import Pins, stage
from tests.serve.booting import Watcher, finish, log_of, schedule
from tests.serve.hub import toy_checkpoint

LAUNCHER = """
import sglang
from sweep.rehearsal.server import main
print('It runs', sglang.CODE, flush=True)
main()
"""
ROUTER = """
from sweep.rehearsal import server as stand_in
class Router(stand_in.StandInServer):
    async def _route(self, path, request, writer):
        if path != "/workers":
            return await super()._route(path, request, writer)
        body = b'{"workers": [{"is_healthy": true}, {"is_healthy": true}]}'
        writer.write(b"HTTP/1.1 200 OK\\r\\ncontent-length: %d\\r\\n\\r\\n%b" % (len(body), body))
stand_in.StandInServer = Router
stand_in.main()
"""


def write_engine(folder, code):
    (folder / "sglang").mkdir(parents=True, exist_ok=True)
    (folder / "sglang/__init__.py").write_text(f"CODE = {code!r}")
    (folder / "sglang/launch_server.py").write_text(LAUNCHER)
    return folder


@pytest.fixture
def installed(hub, tmp_path, monkeypatch):
    """The folder of the host's engine, which no package manager knows of."""
    hub.push("HuggingFaceTB/SmolLM2-135M-Instruct", toy_checkpoint())
    folder = write_engine(tmp_path / "site", "the installed engine")
    monkeypatch.setenv("PYTHONPATH", f"{folder}:{Path(sweep.__file__).parents[1]}")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # two edits may fall within one second
    return folder


@pytest.fixture
def plan(installed, tmp_path):
    def make(*overrides):
        small = ["hardware=cpu", "runtime=host", "concurrency=1", "osl=2", "num_requests=1"]
        return make_plan(["+exp=quickstart", *small, f"results_dir={tmp_path / 'results'}", *overrides])

    return make


def staged(plan, pins=None):
    return finish(stage(plan.works[0].server, os.environ, pins or Pins()))


def test_a_checkout_runs_from_its_root_and_as_it_was_when_the_run_began(plan, tmp_path):
    checkout = write_engine(tmp_path / "checkout/python", "the first commit").parent
    run = plan(f"server.source={checkout}", "repeats=2")
    switch = Watcher(on_saved=lambda row: write_engine(checkout / "python", "the second commit"))

    results = schedule(run, watcher=switch)

    assert log_of(results).count("It runs the first commit") == len(results.boots) == 2
    [build] = {row["engine_build"] for row in results.points if row["status"] == "ok"}
    assert staged(run).installed.build != build
    write_engine(checkout / "python", "the first commit")
    assert staged(run).installed.build == build


def test_a_server_that_imports_another_copy_is_not_measured(plan, installed, tmp_path):
    checkout = write_engine(tmp_path / "checkout", "the checkout")
    command = (
        f"env PYTHONPATH={os.environ['PYTHONPATH']} {sys.executable} -m sglang.launch_server --model-path"
    )
    [row] = schedule(plan(f"server.source={checkout}", f"server.command={command}")).points
    assert (row["status"], row["completed"]) == ("source_ignored", None)
    assert f"did not import sglang from {checkout}" in row["error"]


def test_a_folder_without_the_engines_package_is_refused(plan, tmp_path):
    with pytest.raises(Failure, match="has no package sglang, at its root or in python/"):
        staged(plan(f"server.source={tmp_path}"))


def test_a_snapshot_keeps_its_neighbours_and_borrows_compiled_files(plan, installed, tmp_path):
    checkout = write_engine(tmp_path / "checkout", "the checkout")
    (checkout / "plugin.py").write_text("NAME = 'the plugin'")
    (checkout / "sglang/built_here.so").write_text("the checkout's")
    for name in ("built_here.so", "radix.so", "deleted.py"):
        (installed / "sglang" / name).write_text("the installed one")
    run = plan(f"server.source={checkout}")
    program = (
        "import pathlib, plugin, sglang; folder = pathlib.Path(sglang.__file__).parent; "
        "print(plugin.NAME, *(file.read_text() for file in sorted(folder.glob('[brd]*'))), sep='; ')"
    )
    launch = Launch("x", run.works[0].server.runtime, [sys.executable, "-c", program])
    command = staged(run).installed.command(launch, os.environ)
    said = subprocess.check_output(command.argv, env=command.env, text=True)
    assert said == "the plugin; the checkout's; the installed one\n"


def test_a_node_that_joins_later_runs_the_same_snapshot_or_none(plan, tmp_path, monkeypatch):
    checkout = write_engine(tmp_path / "checkout", "the first commit")
    run = plan(f"server.source={checkout}")
    [pins] = (news for news in stage(run.works[0].server, os.environ, Pins()) if isinstance(news, Pins))
    first = staged(run).installed.build
    write_engine(checkout, "the second commit")
    assert staged(run, pins).installed.build == first
    monkeypatch.setenv("SWEEP_CACHE_DIR", str(tmp_path / "another cache"))
    with pytest.raises(Failure, match="not the same here as when the run began"):
        staged(run, pins)


@pytest.mark.parametrize("kind", ["no metadata", "editable", "nightly", "behind a wrapper"])
def test_an_edit_to_a_host_engine_that_its_version_does_not_show_is_a_new_build(kind, plan, installed):
    if kind in ("editable", "nightly"):
        (info := installed / "sglang-1.dist-info").mkdir()
        version = "0.0.0.dev1" if kind == "nightly" else "0.5.23"
        (info / "METADATA").write_text(f"Name: sglang\nVersion: {version}\n")
        (info / "RECORD").write_text("sglang/__init__.py,,")
    if kind == "editable":
        (info / "direct_url.json").write_text('{"dir_info": {"editable": true}}')
    wrapped = ["server.command=nice python3 -m sglang.launch_server --model-path"]
    run, builds = plan(*wrapped if kind == "behind a wrapper" else ()), []
    for code in ("old", "new", "old"):
        write_engine(installed, code)
        builds.append(staged(run).installed.build)
    assert builds[0] == builds[2] != builds[1]


def test_a_release_is_known_by_its_version_alone(plan, installed):
    (info := installed / "sglang-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: sglang\nVersion: 0.5.23\n")
    (info / "RECORD").write_text("sglang/__init__.py,,")
    assert staged(plan()).installed.build == "sglang 0.5.23"


@pytest.mark.parametrize("setting", ["+server.args.config={}.yaml", "server.command=python3 {}.py"])
def test_an_edit_to_a_file_that_only_the_node_can_read_is_a_new_build(setting, plan, tmp_path):
    setting = setting.format(tmp_path / "own")
    run, builds = plan(setting), []
    for text in ("seed: 1", "seed: 2", "seed: 1"):
        (tmp_path / f"own.{setting.rpartition('.')[2]}").write_text(text)
        builds.append(staged(run).installed.build)
    assert builds[0] == builds[2] != builds[1]


def test_a_config_that_the_planner_read_adds_nothing_to_the_build(plan, tmp_path):
    (tmp_path / "own.yaml").write_text("seed: 1")
    run = plan(f"+server.args.config={tmp_path / 'own.yaml'}")
    assert staged(run).installed.build == staged(plan()).installed.build


def test_no_server_boots_from_a_file_that_was_edited_during_the_run(plan, tmp_path):
    (config := tmp_path / "own.yaml").write_text("seed: 1")
    run = plan(f"+server.args.config={config}", "repeats=2")
    results = schedule(run, watcher=Watcher(on_saved=lambda row: config.write_text("seed: 2")))
    assert sorted(row["status"] for row in results.points) == ["ok", "setup_failed"]
    assert f"{config} has changed during the run" in str([row["error"] for row in results.points])


def test_workers_run_a_checkout_and_a_config_behind_a_router(plan, installed, tmp_path):
    (installed / "sglang_router").mkdir()
    (installed / "sglang_router/__init__.py").touch()
    (installed / "sglang_router/launch_router.py").write_text(ROUTER)
    (config := tmp_path / "own.yaml").write_text("seed: 1")
    checkout = write_engine(tmp_path / "checkout", "the checkout")
    results = schedule(
        plan("+grid.small.replicas=2", f"server.source={checkout}", f"+server.args.config={config}")
    )
    assert [row["status"] for row in results.points] == ["ok"]
    assert [
        "It runs the checkout" in log.read_text() for log in results.directory.glob("logs/*.worker*")
    ] == [True] * 2
