"""The release's rows stay in use where only the way of making an id has changed."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq

from sweep.columns.schema import REQUESTS
from sweep.core.redact import HIDDEN
from sweep.plan.plan import make_plan
from sweep.store.current import with_checks_passed
from sweep.store.directory import ResultsDirectory
from sweep.store.ledger import Ledger
from sweep.store.results import Results

SMALL = ["model=smollm2_135m", "hardware=h100", "concurrency=1"]


def save_as_released(folder, overrides, hidden=(), age_s=-1):
    """The release hid only the variables in `hidden`, and knew nothing of files."""
    plan = make_plan([*SMALL, *overrides])
    with ResultsDirectory(folder) as directory:
        ledger = Ledger(plan, directory)
        for number, point in enumerate(plan.points):
            shown = (list(point.server.argv), point.server.env | dict.fromkeys(hidden, HIDDEN))
            old = replace(point, server=replace(point.server, files=(), twin=0, stored_as=shown))
            started = datetime.now(UTC) - timedelta(seconds=age_s)
            outcome = {"status": "ok", "completed": number + 1, "started_at": started, "files": None}
            ledger.record("points", old.columns() | outcome, pa.Table.from_pylist([{"index": 0}], REQUESTS))


def resume(folder, overrides):
    """How many servers are left to measure, and what the run says about that."""
    plan = make_plan([*SMALL, *overrides])
    with ResultsDirectory(folder) as directory:
        ledger = Ledger(plan, directory)
        for work in plan.works:
            ledger.resume(work, [])
        ledger.publish(now=True)
        return sum(bool(ledger.left(work)) for work in plan.works), "".join(ledger.replacements.lines())


def test_a_newly_hidden_secret_keeps_its_rows_even_if_it_has_changed(tmp_path):
    def secrets(value):
        return [f"+server.env.PGPASSWORD={value}", f'+server.args.extra={{"apiToken":"{value}"}}']

    save_as_released(tmp_path, secrets("made-up-1"))
    for value in ("made-up-2", "made-up-3"):
        assert resume(tmp_path, secrets(value)) == (0, "")
        [row] = Results.open(tmp_path).points
        assert "made-up" not in str(row)
        assert pq.read_table(tmp_path / "requests")["point_id"].to_pylist() == [row["point_id"]]
    assert resume(tmp_path, [*secrets("made-up-1"), "+server.args.seed=1"])[0] == 1


def test_arms_that_differ_in_a_newly_hidden_secret_keep_their_own_rows(tmp_path):
    arms = ["+arms.a.env.PGPASSWORD=made-up-1", "+arms.b.env.PGPASSWORD=made-up-2"]
    save_as_released(tmp_path, arms)
    assert resume(tmp_path, arms) == (0, "")
    assert {row["arm"]: row["completed"] for row in Results.open(tmp_path).points} == {"a": 1, "b": 2}


def test_a_value_that_was_hidden_by_mistake_is_measured_again_with_the_reason(tmp_path):
    overrides = ["+server.env.FP8_PER_TOKEN=1"]
    save_as_released(tmp_path, overrides, hidden=["FP8_PER_TOKEN"])
    left, said = resume(tmp_path, overrides)
    assert left == 1 and "took FP8_PER_TOKEN for a secret" in said


def test_a_row_outlives_its_config_file_only_until_that_is_edited(tmp_path):
    file, kept, stale = tmp_path / "engine.yaml", tmp_path / "kept", tmp_path / "stale"
    file.write_text("seed: 1")
    overrides = [f"+server.args.config={file}"]
    again = (1, "Measuring 1 point again, because the file of --config changed.")
    save_as_released(kept, overrides)
    save_as_released(stale, overrides, age_s=60)
    assert (resume(kept, overrides), resume(stale, overrides)) == ((0, ""), again)
    file.write_text("seed: 2")
    assert resume(kept, overrides) == again


def test_a_shared_eval_fails_every_server_that_it_vouches_for():
    check = {"vouches_for": "a", "also_vouches_for": ["b"], "status": "check_failed"}
    points = with_checks_passed([{"recipe_id": name} for name in "abc"], [check])
    assert [row["checks_passed"] for row in points] == [False, False, None]
