"""What leads to a profile: the command that `bisect` offers, and the key that SGLang asks for."""

import os
import shlex
from dataclasses import replace

import pytest

from sweep.cli.run import closing_lines
from sweep.model.parts import parts_of, wire
from sweep.plan.bisection import bisect_commits, bisect_images
from sweep.plan.plan import make_plan
from sweep.runtimes.staging import Pins, stage
from sweep.serve.running_part import RunningPart
from sweep.store.results import Results
from tests.report.runs import point, save
from tests.serve.booting import finish, new_slot, quickstart
from tests.serve.repositories import Repo

SMALL = ["+exp=quickstart", "hardware=cpu", "repeats=3", "results_dir=mine"]
ARM = ["+arms.uncached.args.disable-radix-cache=true", "+only.arm=uncached"]


def offered(plan, folder, kind="slower"):
    """The commands at the end of a bisection in which the last revision made the second point slower."""
    revisions, cell_id = plan.history.revisions, plan.points[1].cell_id
    last = len(revisions) - 1
    test = {"before": last - 1, "after": last, "pairs": [], "is_worse": True, "reason": None, "change": None}
    outcome = {
        "answer": "found",
        "noun": plan.history.noun,
        "revisions": [{"id": each.id, "name": each.name, "subject": None} for each in revisions],
        "symptom": {"kind": kind, "cell_id": cell_id, "metric": "output_throughput", "at_boot": False},
        "ends": test,
        "steps": [test],
        "first_bad": last,
        "candidates": [last],
        "skipped": [],
        "is_explained": True,
    }
    rows = [point(arm=each.name, cell_id=cell_id, duration=6.0, loadgen="builtin") for each in revisions]
    save(folder, rows, command=plan.command, bisection=outcome)
    lines = "\n".join(closing_lines(Results.open(folder))).splitlines()
    return [shlex.split(line)[3:] for line in lines if line.startswith("  python -m sweep")]


@pytest.mark.parametrize("arm", [[], ARM])
def test_bisect_offers_commands_that_profile_the_culprit_and_its_parent(arm, tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEP_CACHE_DIR", str(tmp_path / "cache"))
    repo = Repo(tmp_path / "repo")
    hashes = [repo.commit(f"Change {n}", {"sglang/__init__.py": f"N = {n}"}) for n in range(3)]
    plan = bisect_commits("main~2", "main", [*SMALL, *arm, f"+server.source={repo}"])
    commands = offered(plan, tmp_path / "run")
    plans = [make_plan(words) for words in commands if words[0] != "explain"]
    points = [point for each in plans for point in each.points]
    assert [point.columns()["engine_commit"] for point in points] == hashes[1:]
    assert {(point.load.concurrency, point.load.profile) for point in points} == {(2, (2, 1))}
    assert {"--disable-radix-cache" in point.server.argv for point in points} == {bool(arm)}
    if arm:
        assert commands[-1] == ["explain", *(str(each.results_dir) for each in plans)]


def test_an_image_is_profiled_only_if_it_is_slower(tmp_path):
    plan = bisect_images(["a:1", "a:2", "a:3"], [*SMALL, "runtime=docker"])
    [words] = offered(plan, tmp_path)
    assert [point.server.runtime.image for point in make_plan(words).points] == ["a:2", "a:3"]
    assert not offered(plan, tmp_path, kind="fails")


@pytest.mark.parametrize(
    "own", [[], ["+server.args.api-key=mine"], ["+server.env.SGLANG_ADMIN_API_KEY=mine"]]
)
def test_sglang_is_given_the_admin_key_that_its_profiler_is_asked_with(own, tmp_path):
    plan = quickstart(tmp_path, *own)
    server = replace(plan.works[0].server, profiler="torch")
    [part], staged = parts_of(server), finish(stage(server, os.environ, Pins()))
    with RunningPart(part, 1, new_slot(), staged, plan.timeouts, os.environ) as worker:
        site, target = worker.whereabouts()
        launch, shown = worker.prepare(*wire([part], [site]))
    assert launch.private_env["SGLANG_ADMIN_API_KEY"] == target.api_key
    assert (target.api_key == "mine") == bool(own)
    assert own or target.api_key not in " ".join(shown)
