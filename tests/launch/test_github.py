"""The example workflows: who may write, what they run, and the comment that they make."""

import os
import shutil
import subprocess
import sys

import pytest
import yaml

from sweep.plan.plan import make_plan
from sweep.report.markdown import MAX_CHARACTERS
from tests.cluster.sweeps import ROOT
from tests.report.runs import repeats, save
from tests.serve.repositories import Repo

FILES = [ROOT / "launch/github" / name for name in ("benchmark.yml", "benchmark-comment.yml")]
BENCHMARK, COMMENT = (yaml.load(path.read_text(), yaml.BaseLoader) for path in FILES)
needs_jq = pytest.mark.skipif(not shutil.which("jq"), reason="jq is not on PATH")


def script(workflow, name):
    [job] = workflow["jobs"].values()
    return next(step["run"] for step in job["steps"] if step["name"] == name)


def run_step(workflow, name, folder):
    variables = {
        "SWEEP_PYTHON": sys.executable,
        "RUNNER_TEMP": str(folder),
        "COMMIT": "abc",
        "RUN_URL": "url",
    }
    command = ["bash", "-ec", script(workflow, name)]
    return subprocess.run(command, cwd=folder, env=os.environ | variables).returncode


def comment_in(folder):
    assert run_step(COMMENT, "Write the comment", folder) == 0
    return (folder / "comment.md").read_text()


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH")
def test_actionlint_passes():
    lint = subprocess.run(["actionlint", *FILES], capture_output=True, text=True)
    assert lint.returncode == 0, lint.stdout + lint.stderr


def test_a_pull_requests_code_runs_only_after_a_label_and_cannot_write():
    [job] = BENCHMARK["jobs"].values()
    assert BENCHMARK["on"] == {"pull_request": {"types": ["labeled"]}}
    assert job["if"] == "github.event.label.name == 'benchmark'"
    assert BENCHMARK["permissions"] == {} and "permissions" not in job
    assert "secrets." not in str(job) and "github.token" not in str(job)


def test_the_job_that_can_write_has_none_of_the_pull_requests_code():
    [job] = COMMENT["jobs"].values()
    assert COMMENT["on"] == {"workflow_run": {"workflows": [BENCHMARK["name"]], "types": ["completed"]}}
    assert job["runs-on"] == "ubuntu-latest"
    assert [step["uses"] for step in job["steps"] if "uses" in step] == ["actions/download-artifact@v4"]
    assert not any("${{" in step.get("run", "") for step in job["steps"])


def test_the_command_compares_the_labelled_commit_with_its_merge_base(tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEP_CACHE_DIR", str(tmp_path / "cache"))
    repo = Repo(tmp_path / "sglang")
    base = repo.commit("The base", {"python/sglang/__init__.py": ""})
    repo.branch("feature")
    head = repo.commit("The change")
    repo.switch("main")
    repo.commit("Something else")
    variables = {"SWEEP_PYTHON": "echo", "SOURCE": str(repo), "TARGET": "main", "COMMIT": head}
    variables = BENCHMARK["jobs"]["benchmark"]["env"] | variables | {"RUNNER_TEMP": str(tmp_path)}
    words = subprocess.check_output(["bash", "-ec", script(BENCHMARK, "Measure")], env=variables, text=True)
    plan = make_plan([*words.split()[2:], "hardware=cpu"])
    commits = {point.arms[0]: point.columns()["engine_commit"] for point in plan.points}
    assert list(commits.items()) == [("baseline", base), ("pr", head)] and plan.config.stopping_rule


@needs_jq
def test_a_regression_fails_the_job_and_its_comment_fits(tmp_path):
    save(tmp_path / "results", repeats([100, 100, 100]) + repeats([80, 80.1, 80], arm="pr"))
    assert run_step(BENCHMARK, "Judge", tmp_path) == 1
    short, _, folded = comment_in(tmp_path).partition("<details>")
    assert short.startswith("**pr regressed.**\n\n- Output tok/s (pr against baseline): 1 worse.\n")
    report = tmp_path / "results/verdict.md"
    assert report.read_text() in folded

    report.write_text("| ± |\n" * (MAX_CHARACTERS // 6))
    comment = comment_in(tmp_path)
    assert len(comment.encode()) < MAX_CHARACTERS
    assert "cut short" in comment and comment.endswith("| ± |\n\n</details>\n")


def test_a_run_with_no_results_gets_a_comment_that_says_so(tmp_path):
    assert "gave no verdict" in comment_in(tmp_path)
