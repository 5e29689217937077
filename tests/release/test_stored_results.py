"""The results folders that the releases wrote open whole, and every command reads them.

tests/data/release/results/expected.yaml says what each holds.
"""

import csv
import json
import shutil
import subprocess
import sys
from collections.abc import Mapping
from inspect import signature

import pyarrow.parquet as pq
import pytest
import yaml

import sweep
from sweep.load.summary import summarize
from sweep.plan.plan import make_plan
from sweep.store.directory import ResultsDirectory
from sweep.store.ledger import Ledger
from sweep.store.results import Results
from tests.release.cases import DATA, INPUTS

RESULTS = DATA / "results"
EXPECTED = yaml.safe_load((RESULTS / "expected.yaml").read_text())
STORED = RESULTS / "4a75c11_search"
TABLES = ("points", "evals", "boots")
SUMMARIZED = """
    completed failed over_context reconnects duration total_input_tokens total_output_tokens short_outputs
    tokens_per_chunk p90_e2e_throughput_per_user send_delay_p99_ms request_throughput input_throughput
    output_throughput total_token_throughput output_throughput_per_gpu output_throughput_per_user
    mean_concurrency max_concurrent_requests mean_token_pace_ms mean_ttft_ms median_tpot_ms std_e2el_ms
    p90_itl_ms p99_ttft_ms
"""


def released_rows(name, folder=STORED):
    return pq.read_table(folder / f"{name}.parquet").to_pylist(maps_as_pydicts="strict")


def assert_holds(rows, released):
    for row, old in zip(rows, released, strict=True):
        assert isinstance(row, Mapping)
        assert {key: row[key] for key in old} == old


def assert_whole(results):
    folder = RESULTS / results.directory.name
    for table in TABLES:
        assert len(getattr(results, table)) == len(EXPECTED[folder.name][table])
        assert_holds(getattr(results, table), released_rows(table, folder))
    assert_has_its_files(results, folder)


def assert_has_its_files(results, folder):
    for point in (point for point in results.points if point["status"] == "ok"):
        requests = results.requests(point).to_pylist(maps_as_pydicts="strict")
        assert_holds(requests, released_rows(f"requests/{point['row_id']}", folder))
        if (folder / "samples").exists():
            assert_holds(results.samples(point), released_rows(f"samples/{point['row_id']}", folder))
    for row in results.evals:
        answers = released_rows(f"answers/{row['row_id']}", folder) if row["status"] == "ok" else []
        assert_holds(results.answers(row), answers)


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / STORED.name)


@pytest.fixture(params=EXPECTED)
def folder(request, tmp_path):
    return shutil.copytree(RESULTS / request.param, tmp_path / "runs" / request.param)


def test_each_opens_with_every_stored_value_and_as_listed(folder):
    results = Results.open(folder)
    assert_whole(results)
    for table, listed in EXPECTED[folder.name].items():
        for row, expected in zip(getattr(results, table), listed, strict=True):
            row = row | {"samples": len(results.samples(row))}
            assert {name: row[name] for name in expected} == pytest.approx(expected, abs=0.005)


def test_the_journal_alone_gives_the_same_tables(folder):
    for table in TABLES:
        (folder / f"{table}.parquet").unlink()
    with ResultsDirectory(folder) as directory:
        for table in TABLES:
            for old in released_rows(table, RESULTS / folder.name):
                old.pop("checks_passed", None)  # is worked out as the tables are written
                row = directory.rows[table][old["row_id"]]
                filled = [name for name in old if old[name] is not None and name != "workers"]
                assert {name: row[name] for name in filled} == {name: old[name] for name in filled}


def test_report_status_and_read_results(folder, cli):
    points = EXPECTED[folder.name]["points"]
    (folder / "report.md").unlink()
    assert cli("report", folder)[0] == 0
    fastest = max(points, key=lambda point: point.get("output_throughput", 0))
    assert f"{fastest['output_throughput']:.1f}" in (folder / "report.md").read_text()
    assert (folder / "report.html").exists()

    status = json.loads(cli("status", folder, "--json")[1])
    assert (status["state"], len(status["failures"])) == ("finished", folder.name == STORED.name)
    assert status["evals"]["done"] == len(EXPECTED[folder.name]["evals"])

    rows = sweep.read_results(folder).to_pylist(maps_as_pydicts="strict")
    assert_holds(rows, released_rows("points", RESULTS / folder.name))
    assert [row["valid"] for row in rows] == [point["valid"] for point in points]


def test_compare_and_trend_find_no_change_from_a_copy(folder, cli):
    copy = shutil.copytree(folder, folder.with_name("copy"))
    status, out, _ = cli("compare", folder, copy)
    valid = [point for point in EXPECTED[folder.name]["points"] if point["valid"]]
    assert (status, out.count("| +0.00% |")) == (0, len(valid))
    status, out, _ = cli("trend", folder.parent, "--json")
    trend = json.loads(out)
    assert (status, len(trend["runs"]), trend["changes"]) == (0, 2, [])


def test_exports(folder, cli, tmp_path):
    for kind in ("csv", "arrow"):
        assert cli("export", folder, "--format", kind, "--out", tmp_path / kind)[0] == 0
    points = [point for point in EXPECTED[folder.name]["points"] if point["valid"]]
    with (tmp_path / "csv").open(encoding="utf-8-sig") as file:
        exported = [float(row["output_throughput"]) for row in csv.DictReader(file) if row["status"] == "ok"]
    assert exported == pytest.approx([point["output_throughput"] for point in points], abs=0.005)


def test_export_to_inferencex_keeps_the_sessions_and_leaves_out_the_steady_and_open_points(cli, tmp_path):
    out = tmp_path / "results.json"
    assert cli("export", RESULTS / "8620305_endpoint", "--format", "inferencex", "--out", out)[0] == 0
    assert [(result["hw"], result["conc"]) for result in json.loads(out.read_text())] == [("l40s", 2)]


def test_the_rows_of_a_server_and_of_a_deployment_are_taken_up_again(tmp_path):
    folder = shutil.copytree(RESULTS / "8620305_tuning", tmp_path / "tuned")
    plan = make_plan(["+exp=tuned", "tune.boots=null", f"results_dir={folder}"], INPUTS / "conf")
    with ResultsDirectory(folder) as directory:
        ledger = Ledger(plan, directory)
        for work in plan.works:
            ledger.resume(work, ["stand-in"])
        assert [work.points[0].grid_row for work in plan.works if ledger.left(work)] == ["two"]


def test_a_runs_settings_open_too(stored):
    results = Results.open(stored)
    assert [point["status"] for point in results.points] == [*["ok"] * 6, "boot_failed"]
    assert (results.run.experiment, results.run.arms) == ("stored", ["baseline", "eager", "broken"])
    assert results.run.limits == {"p99_ttft_ms": 60000}


def test_the_same_command_runs_nothing_and_keeps_every_row_and_column_type(stored):
    command = ["-m", "sweep", "--config-dir", INPUTS / "conf", "+exp=stored", f"results_dir={stored}"]
    run = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert run.returncode == 1, run.stderr  # the failed rows still count as failed
    assert "Traceback" not in run.stderr
    assert (stored / "report.html").exists()  # the stored folder has none, so the run reached its end
    results, superseded = Results.open(stored), Results.open(stored / "superseded")
    points = [row | {"checks_passed": None} for row in released_rows("points")]  # its eval has no floor
    # The stored search measured 3 users, and today's goes from 2 straight to 4.
    assert_holds(results.points, [row for row in points if row["concurrency"] != 3])
    assert_holds(superseded.points, [row for row in points if row["concurrency"] == 3])
    assert_holds(results.evals, released_rows("evals"))
    assert_holds(results.boots, released_rows("boots"))
    assert_has_its_files(results, STORED)
    assert_has_its_files(superseded, STORED)
    for table in TABLES:
        released, today = (pq.read_schema(folder / f"{table}.parquet") for folder in (STORED, stored))
        assert [today.field(name).type for name in released.names] == released.types


def test_summarize_gives_the_stored_metrics_under_their_released_names(stored):
    results = Results.open(stored)
    for point in results.points[:6]:
        metrics = summarize(results.requests(point), point["gpus"])
        assert isinstance(metrics, Mapping)
        for name in SUMMARIZED.split():
            assert metrics[name] == pytest.approx(point[name]), name


def test_make_plan_gives_the_servers_points_and_evals_behind_the_stored_rows():
    plan = make_plan(["+exp=stored"], INPUTS / "conf")
    assert (plan.experiment, plan.arms) == ("stored", ["baseline", "eager", "broken"])
    servers = [(work.server.id, list(work.server.argv), work.server.env) for work in plan.works]
    assert servers == [(boot["server_id"], boot["argv"], boot["env"]) for boot in released_rows("boots")]
    assert {point.id for point in plan.points[:2]} <= {row["point_id"] for row in released_rows("points")}
    assert [check.id for check in plan.evals] == [row["check_id"] for row in released_rows("evals")]


@pytest.mark.parametrize(
    ("function", "required", "optional"),
    [
        (make_plan, ["overrides"], ["config_dir"]),
        (Results.open, ["directory"], []),
        (summarize, ["requests"], ["gpus", "goodput"]),
    ],
)
def test_the_public_functions_take_their_released_arguments(function, required, optional):
    released = [*required, *optional]
    assert list(signature(function).parameters)[: len(released)] == released
    signature(function).bind(*required)
    signature(function).bind(**dict.fromkeys(released))
