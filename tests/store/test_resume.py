"""Resuming goes by content, and no good row is lost or doubled."""

import json
from datetime import UTC, datetime
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sweep.columns.schema import REQUESTS
from sweep.core.errors import UsageError
from sweep.plan.plan import make_plan
from sweep.store.directory import ResultsDirectory
from sweep.store.ledger import Ledger
from sweep.store.results import Results

GRID = ("+exp=minimax_m3_mtp", "hardware=b200", "isl=1024", "+only.dp_attention=false", "concurrency=[1,2]")
POINTS = 8


@cache
def planned(overrides, config_dir):
    """Planning takes most of these tests' time, and a plan does not change."""
    return make_plan(list(overrides), config_dir)


@pytest.fixture
def sweep(tmp_path):
    """Plays a run's part: saves a row for each point that is left, and returns those points."""

    def run(*overrides, build="v1", status="ok", stop_after=None, publish=True, config_dir=None):
        grid = GRID[1:] if config_dir else GRID
        plan = planned((*grid, *overrides), config_dir)
        with ResultsDirectory(tmp_path) as directory:
            ledger = Ledger(plan, directory)
            for work in plan.works:
                ledger.resume(work, [build])
            left = [point for work in plan.works if (rest := ledger.left(work)) for point in rest.points]
            for point in left[:stop_after]:
                outcome = {
                    "status": status,
                    "completed": 1,
                    "engine_build": build,
                    "started_at": datetime.now(UTC),
                }
                ledger.record(
                    "points", point.columns() | outcome, pa.Table.from_pylist([{"index": 0}], REQUESTS)
                )
            if publish:
                ledger.publish(now=True)
        return left

    return run


def current(folder):
    points = Results.open(folder).points
    assert sorted(pq.read_table(folder / "requests")["point_id"].to_pylist()) == sorted(
        r["point_id"] for r in points
    )
    assert len({row["point_id"] for row in points}) == len(points)
    return points


def superseded(folder):
    return pq.read_table(folder / "superseded/points.parquet").to_pylist()


def test_a_finished_sweep_has_nothing_left_in_any_order(sweep, tmp_path):
    assert len(sweep()) == POINTS
    before = current(tmp_path)
    assert sweep() == sweep("concurrency=[2,1]") == sweep() == []
    assert current(tmp_path) == before


def test_a_driver_killed_mid_write_loses_only_the_torn_row(sweep, tmp_path):
    sweep(stop_after=3, publish=False)
    journal = tmp_path / "journal.jsonl"
    journal.write_bytes(journal.read_bytes()[:-40])
    assert len(sweep()) == POINTS - 2
    assert len(current(tmp_path)) == POINTS
    assert sweep() == []


def test_an_edit_reruns_only_what_it_reaches_and_undoing_it_reruns_nothing(sweep, tmp_path):
    sweep()
    before = current(tmp_path)
    edit = "+grid.tp4.args.block-size=64"
    assert {point.grid_row for point in sweep(edit)} == {"tp4"}
    assert sum("64" in row["argv"] for row in current(tmp_path)) == 2
    assert len(current(tmp_path)) == POINTS
    older = superseded(tmp_path)
    assert len(older) == len(list((tmp_path / "superseded/requests").iterdir())) == 2
    assert sweep() == []
    assert current(tmp_path) == before
    sweep("+only.tp=8")
    assert {row["row_id"] for row in current(tmp_path)} == {row["row_id"] for row in before}


def test_another_engine_build_runs_again(sweep, tmp_path):
    sweep()
    assert len(sweep(build="v2")) == POINTS
    assert {row["engine_build"] for row in current(tmp_path)} == {"v2"}
    assert len(superseded(tmp_path)) == POINTS


def test_a_narrower_run_keeps_the_other_rows_and_more_repeats_run_alone(sweep, tmp_path):
    sweep("concurrency=1")
    sweep("concurrency=2")
    assert len(current(tmp_path)) == POINTS
    assert {point.server.repeat for point in sweep("repeats=2")} == {1}


@pytest.mark.parametrize(("edit", "build"), [(["+server.args.x=1"], "v1"), ([], "v2")])
def test_a_narrower_run_of_another_setup_is_not_pooled_with_the_old_one(sweep, tmp_path, edit, build):
    sweep("repeats=2")
    before = {row["row_id"] for row in current(tmp_path)}
    sweep(*edit, "+only.grid_row=tp4", "concurrency=1", build=build)
    for _ in range(2):
        assert [(r["concurrency"], r["repeat"]) for r in current(tmp_path) if r["grid_row"] == "tp4"] == [
            (1, 0)
        ]
        assert len(current(tmp_path)) == 2 * POINTS - 3
        sweep("+only.grid_row=tp8")
    assert sweep("repeats=2") == []
    assert {row["row_id"] for row in current(tmp_path)} == before


def test_flags_that_follow_the_concurrency_are_one_setup(sweep, tmp_path, conf):
    folder = conf(exp__follows="defaults: [minimax_m3_mtp]\nrecipe: {f: {args: {x: $(concurrency)}}}\n")
    sweep("+exp=follows", config_dir=folder)
    sweep("+exp=follows", "concurrency=1", config_dir=folder)
    assert len(current(tmp_path)) == POINTS


def test_naming_an_arm_relabels_rows_and_reruns_none(sweep, tmp_path):
    sweep()
    left = sweep("+arms.old={}", "+arms.new.args.x=1")
    assert {point.arms for point in left} == {("new",)}
    assert sorted(row["arm"] for row in current(tmp_path)) == ["new"] * POINTS + ["old"] * POINTS


@pytest.mark.parametrize("name", ["points.parquet", "journal.jsonl"])
@pytest.mark.parametrize("damage", ["cut", "flip", "delete"])
def test_the_table_and_the_journal_mend_each_other(sweep, tmp_path, name, damage):
    sweep()
    before, path = current(tmp_path), tmp_path / name
    content = bytearray(path.read_bytes())
    content[content.index(b"8") if name.endswith("jsonl") else 40] ^= 1
    path.unlink() if damage == "delete" else path.write_bytes(content[:900] if damage == "cut" else content)
    assert sweep() == []
    assert current(tmp_path) == before


def test_damaged_requests_rerun_their_point(sweep, tmp_path):
    sweep()
    victim = current(tmp_path)[3]
    (tmp_path / "requests" / f"{victim['row_id']}.parquet").write_bytes(b"PAR1")
    assert [point.id for point in sweep()] == [victim["point_id"]]
    assert len(current(tmp_path)) == POINTS


def test_failures_run_again_on_request_and_infrastructure_faults_always(sweep):
    sweep(status="node_lost")
    assert len(sweep(status="boot_failed")) == POINTS
    assert sweep() == []
    assert len(sweep("retry_failed=true")) == POINTS
    assert sweep("retry_failed=true") == []


def test_simulated_rows_satisfy_no_real_run_and_displace_no_real_row(sweep, tmp_path):
    sweep("cluster=rehearsal", "concurrency=[1,2,4]")
    assert len(sweep()) == POINTS
    assert {row["simulated"] for row in current(tmp_path)} == {False}
    with pytest.raises(UsageError, match="holds real results"):
        sweep("cluster=rehearsal")


def test_a_real_run_after_a_rehearsal_is_not_called_simulated(tmp_path):
    for overrides in (("cluster=rehearsal",), ()):
        plan = planned((*GRID, *overrides), None)
        with ResultsDirectory(tmp_path) as directory:
            ledger, work = Ledger(plan, directory), plan.works[0]
            ledger.resume(work, ["v1"])
            ledger.record_boot(work.server.columns() | {"boot_id": work.server.id, "status": "ok"})
            ledger.record("points", work.points[0].columns() | {"status": "ok"})
            ledger.publish(now=True)
    real, aside = (pq.read_table(tmp_path / each / "boots.parquet") for each in ("", "superseded"))
    assert (real["simulated"].to_pylist(), aside["simulated"].to_pylist()) == ([False], [True])
    assert not Results.open(tmp_path).simulated

    pq.write_table(pa.concat_tables([aside, real]), tmp_path / "boots.parquet")  # as version 0.1 left it
    results = Results.open(tmp_path)
    assert not results.simulated and len(results.boots) == 1


def test_an_unfinished_run_says_how_much_is_left(sweep, tmp_path):
    sweep(stop_after=3)
    assert Results.open(tmp_path).run.unfinished_points == POINTS - 3


def test_a_second_run_in_the_same_directory_is_refused(sweep, tmp_path):
    with ResultsDirectory(tmp_path), pytest.raises(UsageError, match="Another run"):
        sweep()


def test_someone_elses_files_are_not_overwritten(sweep, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UsageError, match=r"config\.yaml"):
        sweep()


def test_a_later_format_is_refused_untouched(sweep, tmp_path):
    (tmp_path / "journal.jsonl").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UsageError, match="Upgrade"):
        sweep()
