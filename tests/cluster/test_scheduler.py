"""The scheduler's decisions, on clusters that need no Ray."""

import subprocess
import sys
from collections import Counter

import pytest

from sweep.cluster.scheduler import Suspects
from sweep.core.errors import Failure, Status
from sweep.store.files import append_to_journal, read_journal
from sweep.strategy.grid import GridStrategy
from tests.cluster.sweeps import drill
from tests.serve.booting import LocalCluster, ThreadActor, Watcher, quickstart, schedule
from tests.serve.hub import toy_checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_scheduler_imports_no_ray():
    code = "import sys, sweep.cluster.scheduler; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_search_keeps_its_one_boot_and_resumes_with_none(tmp_path):
    plan = quickstart(tmp_path, "search=true", "concurrency=1..8", "+limits.p99_ttft_ms=60000")
    results = schedule(plan)
    assert [row["concurrency"] for row in results.points] == [3, 8]
    assert len(results.boots) == len(schedule(plan).boots) == 1


def test_a_server_whose_actor_keeps_being_lost_is_given_up_after_its_attempts(tmp_path):
    class LostActor(ThreadActor):
        async def answer(self):
            raise Failure(Status("node_lost"), "It was lost.")

    class Losing(LocalCluster):
        def server_actor(self, node, gpus):
            return LostActor({})

    results = schedule(quickstart(tmp_path, "+cluster.attempts=2"), Losing())
    assert [boot["status"] for boot in results.boots] == ["node_lost"] * 2
    assert [row["status"] for row in results.points] == ["node_lost"] * 3


def test_what_failed_on_a_broken_node_moves_and_is_measured_once(tmp_path):
    """The arms of one job fail on the broken node while that job still holds them."""
    arms = ["+arms.eager.args.enforce-eager=true", "repeats=2", "hardware=b200", "grid.short.tp=8"]
    other = "+grid.other={tp:8,ep:8,isl:32,osl:8}"
    plan = drill("cluster=ray", "simulate=true", f"results_dir={tmp_path}", "concurrency=1", other, *arms)
    cluster, watcher = (
        LocalCluster({"SWEEP_STAND_IN": "die_at_boot=1"}, {}, gpus=8, gpu_type="B200"),
        Watcher(),
    )
    results = schedule(plan, cluster, watcher)
    assert {row["status"] for row in results.points} == {"ok"}
    good_boots = Counter(boot["server_id"] for boot in results.boots if boot["status"] == "ok")
    assert good_boots == Counter(work.server.id for work in plan.works)
    assert any("set aside" in line for line in watcher.lines)


def test_every_node_and_a_resumed_run_use_the_revision_that_was_looked_up_first(hub, tmp_path):
    first = hub.push(MODEL, toy_checkpoint(b"old"))

    class Pushing(Watcher):
        def say(self, line):
            hub.push(MODEL, toy_checkpoint(b"new"))

    def run(*overrides):
        caches = [{"SWEEP_CACHE_DIR": str(tmp_path / name)} for name in "ab"]
        return schedule(on_the_host(tmp_path, *overrides), LocalCluster(*caches), Pushing())

    run("repeats=2")
    results = run("repeats=3")
    assert len({row["node"] for row in results.points}) == 2
    assert [row["revisions"] for row in results.points] == [{MODEL: first}] * 3
    assert [path.name for path in tmp_path.glob("?/hub/*/snapshots/*")] == [first] * 2


def on_the_host(tmp_path, *overrides):
    engine = f"server.command={sys.executable} -m sweep.rehearsal.server"
    real = ["simulate=false", "cluster=ray", "runtime=host", "hardware=cpu", engine, "concurrency=1"]
    return quickstart(tmp_path / "run", *real, *overrides)


def test_rows_that_name_no_revision_are_kept_and_pin_nothing(hub, tmp_path):
    hub.push(MODEL, toy_checkpoint(b"old"))
    journal = tmp_path / "run/journal.jsonl"
    cluster = LocalCluster({"SWEEP_CACHE_DIR": str(tmp_path / "cache")})
    schedule(on_the_host(tmp_path), cluster)
    saved = read_journal(journal)
    journal.unlink()
    for table, row in saved:
        append_to_journal(journal, table, [{name: row[name] for name in row.keys() - {"revisions"}}])
    newest = hub.push(MODEL, toy_checkpoint(b"new"))
    results = schedule(on_the_host(tmp_path, "concurrency=[1,2]"), cluster)
    assert [row["revisions"] for row in results.points] == [None, {MODEL: newest}]


@pytest.mark.parametrize(("last_words", "blamed"), [("CUDA out of memory", False), ("No NCCL", True)])
def test_a_trial_that_runs_out_of_memory_is_not_held_against_its_node(
    last_words, blamed, hub, tmp_path, monkeypatch
):
    hub.push(MODEL, toy_checkpoint())
    (script := tmp_path / "engine.py").write_text(f"raise RuntimeError({last_words!r})")
    suspected = []
    monkeypatch.setattr(Suspects, "failed", lambda self, node, recipe_id: suspected.append(node))
    tuning = ["tune.boots=4", "+axes.args.seed=[1,2]", f"server.command={sys.executable} {script}"]
    cluster = LocalCluster({"SWEEP_CACHE_DIR": str(tmp_path / "cache")})
    results = schedule(on_the_host(tmp_path, *tuning), cluster)
    assert {row["status"] for row in results.points} == {"boot_failed"}
    assert bool(suspected) == blamed


def test_a_server_that_is_wanted_later_and_cannot_be_staged_is_not_blamed_on_a_node(tmp_path):
    class OneByOne(GridStrategy):
        def works(self, rows):
            return self.plan.works[: len(rows) + 1]

    plan = on_the_host(tmp_path, f"+weights.{MODEL}=/nope", "repeats=3", "+cluster.wait_s=0.1")
    results = schedule(plan, strategy=OneByOne(plan))
    assert [(row["status"], "/nope" in row["error"]) for row in results.points] == [
        ("setup_failed", True)
    ] * 3
