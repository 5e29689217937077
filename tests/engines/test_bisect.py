"""Real SGLang on the CPU, in a repository with a planted slowdown."""

import pytest

from sweep.plan.bisection import bisect_commits
from sweep.report.write import write_reports
from tests.engines.test_commits import append, repository_of
from tests.serve.booting import schedule

pytestmark = [pytest.mark.engines, pytest.mark.slow, pytest.mark.timeout(2400)]

SMALL = ("hardware=cpu", "isl=16", "osl=8", "concurrency=1", "num_requests=2", "warmup_requests=0")
SLOWDOWN = """
def _slowly(*args, run=Scheduler.run_batch, **kwargs):
    __import__("time").sleep(1)
    return run(*args, **kwargs)
Scheduler.run_batch = _slowly
"""


def test_a_slowdown_among_eight_commits_is_found(tmp_path):
    repo, package = repository_of([], tmp_path / "sglang", "python")
    commits = []
    for number in range(1, 9):
        append(package / "srt/managers/scheduler.py", SLOWDOWN if number == 6 else f"# Change {number}")
        commits.append(repo.commit(f"Change {number}"))
    overrides = ["+exp=quickstart", *SMALL, "+server.env.OMP_NUM_THREADS=1", f"server.source={repo}"]

    results = schedule(bisect_commits(repo.release, "main", [*overrides, f"results_dir={tmp_path / 'r'}"]))

    outcome = results.run.bisection
    assert (outcome["answer"], outcome["candidates"]) == ("found", [6])
    assert outcome["revisions"][outcome["first_bad"]]["id"] == commits[5]
    assert {row["status"] for row in results.points} == {"ok"} and not results.simulated
    assert f"The first bad commit is {commits[5][:9]}" in write_reports(results)[0].read_text()
