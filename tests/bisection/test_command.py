"""`bisect` on a real repository, with the real scheduler and stand-in servers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import sweep
from sweep.cli.run import closing_lines
from sweep.plan.bisection import bisect_commits, bisect_images
from sweep.plan.plan import make_plan
from sweep.report.write import write_reports
from tests.report.histories import noisy_points, save_nights
from tests.serve.booting import Watcher, schedule
from tests.serve.hub import toy_checkpoint
from tests.serve.repositories import Repo, write_files

SMALL = ("+exp=quickstart", "hardware=cpu", "runtime=host", "concurrency=1", "osl=4", "num_requests=1")
LAUNCHER = """
import os, sglang
from sweep.rehearsal.server import main
os.environ["SWEEP_STAND_IN"] = sglang.BEHAVIOUR
main()
"""


def engine(behaviour):
    return {"sglang/__init__.py": f"BEHAVIOUR = {behaviour!r}", "sglang/launch_server.py": LAUNCHER}


@pytest.fixture
def repo(tmp_path, monkeypatch):
    """Commit 4 cannot boot, and from commit 6 on the server dies under load."""
    monkeypatch.setenv("SWEEP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    repo = Repo(tmp_path / "repo")
    behaviours = [*["token_ms=0"] * 4, "die_at_boot=1", "token_ms=0", *["token_ms=10,die_at=2"] * 3]
    repo.hashes = [repo.commit(f"Change {n}", engine(each)) for n, each in enumerate(behaviours)]
    return repo


def test_a_killed_bisection_resumes_and_reports_its_commit(repo, hub, tmp_path, monkeypatch):
    hub.push("HuggingFaceTB/SmolLM2-135M-Instruct", toy_checkpoint())
    write_files(tmp_path / "site", engine(""))
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'site'}:{Path(sweep.__file__).parents[1]}")
    overrides = [*SMALL, "concurrency=2", "num_requests=2", "osl=200", f"+server.source={repo}"]
    plan = bisect_commits("main~8", "main", overrides)

    def stop_at_the_fourth_round(row):
        if row["repeat"] == 3:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        schedule(plan, watcher=Watcher(on_saved=stop_at_the_fourth_round))
    results = schedule(plan)

    short = [commit[:9] for commit in repo.hashes]
    assert results.directory == Path(f"results/bisect/quickstart_{short[0]}_{short[8]}")
    assert len(results.boots) == len(results.points) <= 13
    assert all(row["engine_commit"].startswith(row["arm"]) for row in results.points)
    fetched = {file.name.removeprefix("sglang-")[:9] for file in (tmp_path / "cache/commits").glob("*.gz")}
    assert fetched == {row["arm"] for row in results.points} < set(short)
    answer = f"The first bad commit is {short[6]} (Change 6)."
    assert list(closing_lines(results))[-1] == answer
    markdown, page = (path.read_text() for path in write_reports(results))
    assert markdown.splitlines()[2].replace("\\", "") == f"- {answer}"
    assert f"skipped: {short[4]}" in markdown and f"--good {repo.hashes[0]} --bad" in markdown
    assert "Failed over the history" in page


@pytest.mark.slow
def test_a_rehearsal_prints_one_object_that_is_marked_as_simulated(repo):
    ends = ["--good", "main~8", "--bad", "main", f"+server.source={repo}"]
    rehearsal = ["cluster=rehearsal", "verdict.margin=0.9", "timeouts.stop_s=0.5"]
    argv = [sys.executable, "-m", "sweep", "bisect", *ends, *SMALL, *rehearsal, "--json"]
    env = os.environ | {"PYTHONPATH": str(Path(sweep.__file__).parents[1])}
    run = subprocess.run(argv, capture_output=True, text=True, env=env)
    assert run.returncode == 0, run.stderr
    answer = json.loads(run.stdout)
    assert (answer["first_bad"], answer["candidates"], answer["outcome"]) == (None, [], "no_difference")
    assert answer["simulated"] and run.stderr.endswith("nothing to bisect. (simulated)\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--good main --bad main~3", "is not an ancestor of"),
        ("--good main --bad main", "Both ends are the same commit"),
        ("--good main~3 --bad nonesuch", "nonesuch"),
        ("--good main~3 --bad main engine=vllm", "has no package vllm"),
        ("--good main~3 --bad main server.source=null", "ref needs a repository"),
        ("--good main~3 --bad main +arms.other.args.x=1", "Add +only.arm=NAME"),
        ("--good main~3 --bad main search=true", "Add search=false"),
        ("--good main~3", "either both --good REF and --bad REF"),
        ("--good main~3 --bad main --images a:1 a:2", "either both"),
        ("--images a:1", "two images or more"),
        ("--images a:1 a:2 a:1", "lists a:1 twice"),
        ("--images a:1 a:2", "or use runtime=container"),
    ],
)
def test_a_wrong_command_is_refused_before_anything_is_started(words, message, repo, cli):
    status, out, error = cli("bisect", *SMALL, f"+server.source={repo}", *words.split(), "--json")
    assert (status, out) == (2, "") and message in error
    assert not Path("results").exists()


def test_each_worker_gets_the_image_and_the_router_keeps_its_own():
    overrides = ["+exp=quickstart", "hardware=h200", "runtime=podman", "+grid.small.replicas=2"]
    plan = bisect_images(["a/engine:1", "b/engine:1"], overrides)
    assert plan.arms == ["a/engine:1", "b/engine:1"]
    assert [member.runtime.image for member in plan.works[1].server.members] == [*["b/engine:1"] * 2, None]


def bisect_command(cli, tmp_path, columns_of, command, cell_id):
    def points(night):
        rows = noisy_points(night, 0.2 * (night >= 3), concurrencies=[4], **columns_of(night))
        return [row | {"cell_id": cell_id} for row in rows]

    save_nights(tmp_path / "nights", 5, points, command=command)
    words = json.loads(cli("trend", tmp_path / "nights", "--json")[1])["bisect_command"]
    assert not words or " ".join(words) in cli("trend", tmp_path / "nights")[1]
    return words


def test_trend_prints_a_command_that_bisects_the_point_that_changed(repo, cli, tmp_path):
    nightly = [
        *SMALL[:3],
        f"+server.source={repo}",
        "+server.ref=main",
        "results_dir=last_night",
        "repeats=3",
    ]
    ordinary = make_plan(nightly)
    cell_id = ordinary.points[2].cell_id
    words = bisect_command(
        cli, tmp_path, lambda night: {"engine_commit": repo.hashes[2 * night]}, ordinary.command, cell_id
    )
    assert words[-4:] == ["--good", repo.hashes[4], "--bad", repo.hashes[6]]
    plan = bisect_commits(words[-3], words[-1], words[4:-4])
    assert [point.cell_id for point in plan.points] == [cell_id] * 2
    assert plan.results_dir.parent == Path("results/bisect")


def test_trend_names_a_moving_tag_by_its_digests(cli, tmp_path):
    def columns(night):
        return {"image": "host:5000/vllm:nightly", "engine_build": f"sha256:{night}"}

    words = bisect_command(cli, tmp_path, columns, ["python", "-m", "sweep", "+exp=demo"], "cell")
    assert words[-3:] == ["--images", "host:5000/vllm@sha256:2", "host:5000/vllm@sha256:3"]


def test_trend_prints_no_command_if_the_code_was_the_same(cli, tmp_path):
    assert bisect_command(cli, tmp_path, lambda night: {}, ["python", "-m", "sweep"], "cell") is None


@pytest.mark.slow
def test_a_commit_that_changes_only_the_answers_is_found_by_its_drift(repo, hub, tmp_path, monkeypatch):
    hub.push("HuggingFaceTB/SmolLM2-135M-Instruct", toy_checkpoint())
    write_files(tmp_path / "site", engine(""))
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'site'}:{Path(sweep.__file__).parents[1]}")
    commits = [
        repo.commit(f"Step {n}", engine(f"wrong_answers={int(n >= 5)},report_tp=0.{'0' * n}"))
        for n in range(9)
    ]
    drift = ("checks_only=true", "eval=drift", "eval.drift.questions=4", "eval.drift.concurrency=2")

    results = schedule(bisect_commits("main~8", "main", [*SMALL, *drift, f"+server.source={repo}"]))

    assert {row["status"] for row in results.evals} == {"ok"}
    assert list(closing_lines(results))[-1] == f"The first bad commit is {commits[5][:9]} (Step 5)."
    markdown, page = (path.read_text() for path in write_reports(results))
    assert "Where it drifted most" in markdown and "Drift from the good end, nats over the history" in page
