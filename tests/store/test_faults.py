"""A fault is charged to whoever caused it, and a run says what it replaces."""

import json
import shutil
from argparse import ArgumentParser
from datetime import UTC, datetime
from functools import cache

import pytest

from sweep.analysis.validity import Flaw
from sweep.cli.progress import Progress
from sweep.cli.run import closing_lines
from sweep.cli.status import status
from sweep.plan.plan import make_plan
from sweep.report.compare import compare
from sweep.report.write import write_reports
from sweep.store.directory import CannotSave, ResultsDirectory
from sweep.store.ledger import Ledger
from sweep.store.results import Results

SEARCH = ("search=true", "concurrency=1..1024", "limits.p99_ttft_ms=100")
SLOW = {"p99_ttft_ms": 500}
BEHIND = SLOW | {"flaws": [Flaw("The load generator could not keep up.", may_pass=True)]}


@cache
def planned(*overrides):
    return make_plan(["+exp=endpoint", "url=http://127.0.0.1:1", "model=m", *overrides])


@pytest.fixture
def run(tmp_path):
    """Plays a run in which `outcome(concurrency)` gives the columns that differ from a healthy row's."""

    def play(*overrides, outcome=lambda users: {}, build="v1"):
        with ResultsDirectory(tmp_path / "r") as directory:
            ledger = Ledger(planned(*overrides), directory)
            [work], ledger.measured = ledger.works(), []
            ledger.resume(work, [build])
            while left := ledger.left(work):
                row = left.points[0].columns() | {"started_at": datetime.now(UTC), "engine_build": build}
                row |= {"status": "ok", "p99_ttft_ms": 50, "p90_ttft_ms": 40, "output_throughput": 100}
                row |= {"finished_at": datetime.now(UTC)} | outcome(row["concurrency"])
                ledger.record("points", row, flaws=row.pop("flaws", ()))
                ledger.measured.append(row["concurrency"])
            ledger.publish(now=True)
        results = Results.open(str(tmp_path / "r"))
        ledger.terminal = "\n".join(closing_lines(results, ledger.superseded))
        return ledger

    return play


def holds_200(users):
    return SLOW if users > 200 else {}


@pytest.mark.parametrize("hiccup", [{"status": "client_died"}, BEHIND])
def test_one_hiccup_of_the_client_does_not_mislead_a_search(run, hiccup):
    hiccups = [hiccup]
    ledger = run(*SEARCH, outcome=lambda users: hiccups.pop() if hiccups else holds_200(users))
    assert ledger.measured[:3] == [32, 32, 181]
    assert not ledger.failures() and "undecided" not in ledger.terminal


@pytest.mark.parametrize("fault", ["client_died", "setup_failed", "unreachable"])
def test_a_search_stops_and_fails_at_a_fault_that_is_not_the_servers_and_later_goes_on(run, fault):
    ledger = run(*SEARCH, outcome=lambda users: {"status": fault} if users > 100 else {})
    assert set(ledger.measured) == {32, 181}
    assert [row["status"] for row in ledger.failures()] == [fault]
    assert "at least c=32" in ledger.terminal and "undecided at c=181" in ledger.terminal
    resumed = run(*SEARCH, outcome=holds_200)
    assert resumed.measured[0] == 181 and not resumed.failures()
    assert f"{fault} was a fault of the" in next(resumed.replacements.lines())


def test_a_search_whose_answer_rests_on_an_invalid_row_fails_and_the_same_command_goes_on(run):
    ledger = run(*SEARCH, outcome=lambda users: BEHIND if users > 100 else {})
    assert ledger.failures() and ledger.measured.count(181) == 3
    again = run(*SEARCH, outcome=holds_200)
    assert again.measured[0] == 181 and not again.failures()


def test_a_search_that_valid_rows_bracket_needs_no_step_beyond_them(run):
    ledger = run(*SEARCH, outcome=lambda users: BEHIND if users > 150 else SLOW if users > 40 else {})
    assert 181 in ledger.measured and not ledger.failures()


def test_a_flaw_that_cannot_pass_costs_no_second_try(run):
    ledger = run("concurrency=1", outcome=lambda users: {"flaws": [Flaw("It did not settle.")]})
    assert ledger.measured == [1] and [row["invalid_reason"] for row in ledger.failures()] == [
        "It did not settle."
    ]
    assert run("concurrency=1").measured == [1]


@pytest.mark.parametrize(
    ("overrides", "failures", "sentence"),
    [(SEARCH, 0, "overloaded the server in a search."), (("concurrency=[8,256]",), 1, "measured, 1 failed.")],
)
def test_the_terminal_and_the_report_count_failures_alike(run, tmp_path, overrides, failures, sentence):
    ledger = run(*overrides, outcome=lambda users: {"status": "requests_failed"} if users > 200 else {})
    report = write_reports(Results.open(tmp_path / "r"))[0].read_text()
    assert len(ledger.failures()) == failures == report.count("### Failures")
    assert sentence in ledger.terminal and sentence in report


@pytest.mark.parametrize(("outcome", "failures"), [("requests_failed", 0), ("client_died", 1)])
def test_status_counts_failures_as_the_run_did(run, tmp_path, capsys, outcome, failures):
    ledger = run(*SEARCH, outcome=lambda users: {"status": outcome} if users > 200 else {})
    status(ArgumentParser(), [str(tmp_path / "r"), "--json"])
    assert len(json.loads(capsys.readouterr().out)["failures"]) == len(ledger.failures()) == failures


def test_the_terminal_shows_every_warning(run):
    ledger = run("concurrency=[1,2,3,4,5,6,7]", outcome=lambda users: {"warnings": [f"Odd {users}."]})
    assert all(f"warning: Odd {users}. (1 point: " in ledger.terminal for users in range(1, 8))


@pytest.mark.parametrize(
    ("overrides", "build", "reason"),
    [
        (["num_requests=77"], "v1", "load.num_requests changed"),
        ([], "v2", "the engine's build changed from v1 to v2"),
        (["limits.p95_ttft_ms=100"], "v1", "the saved row has no p95_ttft_ms"),
    ],
)
def test_a_rerun_says_what_it_replaces_and_why(run, overrides, build, reason):
    first = run("concurrency=[1,2]")
    assert not list(first.replacements.lines()) and "replaced" not in first.terminal
    second = run("concurrency=[1,2]", *overrides, build=build)
    assert list(second.replacements.lines()) == [f"Measuring 2 points again, because {reason}."]
    assert "This run replaced 2 earlier rows" in second.terminal


def test_the_reason_for_a_rerun_is_printed_before_it_measures(run, tmp_path, capfd):
    run("concurrency=1")
    with ResultsDirectory(tmp_path / "r") as directory:
        ledger = Ledger(planned("concurrency=1", "num_requests=77"), directory)
        with Progress(ledger) as progress:
            ledger.resume(ledger.works()[0], ["v1"])
            progress.resumed()
    assert "Measuring 1 point again, because load.num_requests changed." in capfd.readouterr().out


def test_the_newest_superseded_rows_can_be_compared_with_the_current_ones(run, tmp_path):
    for build, speed in (("v1", 10), ("v2", 200), ("v3", 100)):
        run("concurrency=1", build=build, outcome=lambda users, speed=speed: {"output_throughput": speed})
    comparison = compare(Results.open(tmp_path / "r/superseded"), Results.open(tmp_path / "r"))
    assert "| 200.0 | 100.0 | -50.0% |" in comparison.markdown


@pytest.mark.parametrize("made_again", [False, True])
def test_a_run_stops_if_its_folder_is_moved_and_resumes_from_the_new_place(run, tmp_path, made_again):
    def move_during_the_second(users):
        if users == 2:
            (tmp_path / "r").rename(tmp_path / "moved")
            if made_again:
                (tmp_path / "r").mkdir()
        return {}

    with pytest.raises(CannotSave, match="was moved"):
        run("concurrency=[1,2]", outcome=move_during_the_second)
    assert not list(tmp_path.glob("r/*"))
    shutil.copytree(tmp_path / "moved", tmp_path / "r", dirs_exist_ok=True)
    assert run("concurrency=[1,2]").measured == [2]


def test_a_run_stops_if_its_folder_is_emptied(run, tmp_path):
    with pytest.raises(CannotSave, match="emptied"):
        run("concurrency=1", outcome=lambda users: (tmp_path / "r/journal.jsonl").unlink() or {})
