"""Results of format version 1, as a real run stored them, open whole."""

import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from sweep.cli.main import main
from sweep.columns.schema import BOOTS, POINTS
from sweep.load.summary import summarize
from sweep.plan.plan import make_plan
from sweep.store.directory import ResultsDirectory
from sweep.store.ledger import Ledger
from sweep.store.results import Results


@pytest.fixture
def example(tmp_path):
    return shutil.copytree(Path(__file__).parents[2] / "results/example", tmp_path / "example")


def test_each_points_metrics_follow_from_its_requests(example):
    results = Results.open(example)
    assert [point["completed"] for point in results.points] == [4, 16, 64, 256, 512]
    assert [boot["status"] for boot in results.boots] == ["ok"]
    for point in results.points:
        again = summarize(results.requests(point), point["gpus"])
        for name in ("completed", "output_throughput_per_gpu", "p99_ttft_ms", "median_tpot_ms", "p90_itl_ms"):
            assert again[name] == pytest.approx(point[name]), name


def test_the_journal_alone_holds_every_point(example):
    stored = {point["row_id"]: point["output_throughput"] for point in Results.open(example).points}
    for table in example.glob("*.parquet"):
        table.unlink()
    with ResultsDirectory(example) as directory:
        assert {key: row["output_throughput"] for key, row in directory.rows["points"].items()} == stored


def test_todays_plan_gives_the_same_ids_so_nothing_would_run_again(example):
    planned = make_plan(["+exp=example"], example / "conf").points
    assert {point.id for point in planned} == {point["point_id"] for point in Results.open(example).points}


def test_its_report_is_written_again(example):
    (example / "report.md").unlink()
    assert main(["report", str(example)]) == 0
    assert "| TP1 | c=128 | 9,763 |" in (example / "report.md").read_text()


def test_columns_that_were_added_later_open_as_none(example):
    assert "xid_errors" not in pq.read_schema(example / "points.parquet").names
    results = Results.open(example)
    assert [list(row) for row in results.points] == [POINTS.names] * 5
    assert [list(row) for row in results.boots] == [BOOTS.names]
    assert {(row["xid_errors"], row["revisions"]) for row in results.points} == {(None, None)}


@pytest.mark.parametrize("lost", ["nothing", "journal.jsonl"])
def test_it_resumes_with_nothing_to_run_and_keeps_every_value(example, lost):
    before = Results.open(example)
    (example / lost).unlink(missing_ok=True)
    plan = make_plan(["+exp=example", f"results_dir={example}"], example / "conf")
    with ResultsDirectory(example) as directory:
        ledger = Ledger(plan, directory)
        for work in plan.works:
            ledger.resume(work, [before.points[0]["engine_build"]])
        assert [ledger.left(work) for work in plan.works] == [None]
        ledger.publish(now=True)
    after = Results.open(example)
    for old, new in zip(before.points + before.boots, after.points + after.boots, strict=True):
        assert {name: value for name, value in old.items() if value is not None}.items() <= new.items()
