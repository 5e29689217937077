"""A results folder that the release wrote opens whole, and resumes with nothing to run.

The folder is a rehearsal of `inputs/conf/exp/stored.yaml`: a search, three arms, an eval and failed rows.
"""

import shutil
import subprocess
import sys
from collections.abc import Mapping
from inspect import signature

import pyarrow.parquet as pq
import pytest

from sweep.load.summary import summarize
from sweep.plan.plan import make_plan
from sweep.store.results import Results
from tests.release.cases import DATA, INPUTS

STORED = DATA / "stored"
TABLES = {"points": 7, "evals": 3, "boots": 3}  # how many rows each has
SUMMARIZED = """
    completed failed over_context reconnects duration total_input_tokens total_output_tokens short_outputs
    tokens_per_chunk p90_e2e_throughput_per_user send_delay_p99_ms request_throughput input_throughput
    output_throughput total_token_throughput output_throughput_per_gpu output_throughput_per_user
    mean_concurrency max_concurrent_requests mean_token_pace_ms mean_ttft_ms median_tpot_ms std_e2el_ms
    p90_itl_ms p99_ttft_ms
"""


def released_rows(name):
    return pq.read_table(STORED / f"{name}.parquet").to_pylist(maps_as_pydicts="strict")


def assert_holds(rows, released):
    for row, old in zip(rows, released, strict=True):
        assert isinstance(row, Mapping)
        assert {key: row[key] for key in old} == old


def assert_whole(results):
    for table, count in TABLES.items():
        assert len(getattr(results, table)) == count
        assert_holds(getattr(results, table), released_rows(table))
    for point in (point for point in results.points if point["status"] == "ok"):
        requests = results.requests(point).to_pylist(maps_as_pydicts="strict")
        assert_holds(requests, released_rows(f"requests/{point['row_id']}"))
    for row in results.evals:
        answers = released_rows(f"answers/{row['row_id']}") if row["status"] == "ok" else []
        assert_holds(results.answers(row), answers)


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def test_it_opens_whole_as_mappings(stored):
    results = Results.open(stored)
    assert_whole(results)
    assert [point["status"] for point in results.points] == [*["ok"] * 6, "boot_failed"]
    assert (results.run.experiment, results.run.arms) == ("stored", ["baseline", "eager", "broken"])
    assert results.run.limits == {"p99_ttft_ms": 60000}


def test_the_same_command_runs_nothing_and_keeps_every_row_and_column_type(stored):
    command = ["-m", "sweep", "--config-dir", INPUTS / "conf", "+exp=stored", f"results_dir={stored}"]
    run = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert run.returncode == 1, run.stderr  # the failed rows still count as failed
    assert "Traceback" not in run.stderr
    assert (stored / "report.html").exists()  # the stored folder has none, so the run reached its end
    assert_whole(Results.open(stored))
    assert not (stored / "superseded").exists()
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
    assert [check.id for check in plan.checks] == [row["check_id"] for row in released_rows("evals")]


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
