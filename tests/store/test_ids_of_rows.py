"""Which changes to a server's secrets and files keep its rows."""

import pyarrow as pa
import pyarrow.parquet as pq

from sweep.columns.schema import REQUESTS
from sweep.plan.plan import make_plan
from sweep.store.current import with_checks_passed
from sweep.store.directory import ResultsDirectory
from sweep.store.ledger import Ledger
from sweep.store.results import Results

SMALL = ["model=smollm2_135m", "hardware=h100", "concurrency=1"]


def save(folder, overrides):
    plan = make_plan([*SMALL, *overrides])
    with ResultsDirectory(folder) as directory:
        ledger = Ledger(plan, directory)
        for number, point in enumerate(plan.points):
            outcome = {"status": "ok", "completed": number + 1}
            ledger.record("points", point.columns() | outcome, pa.Table.from_pylist([{"index": 0}], REQUESTS))


def resume(folder, overrides):
    """How many servers are left to measure, and what the run says about that."""
    plan = make_plan([*SMALL, *overrides])
    with ResultsDirectory(folder) as directory:
        ledger = Ledger(plan, directory)
        for work in plan.works:
            ledger.resume(work, [])
        ledger.publish(now=True)
        return sum(bool(ledger.left(work)) for work in plan.works), "".join(ledger.replacements.lines())


def test_a_secret_keeps_its_rows_even_if_it_has_changed(tmp_path):
    def secrets(value):
        return [f"+server.env.PGPASSWORD={value}", f'+server.args.extra={{"apiToken":"{value}"}}']

    save(tmp_path, secrets("made-up-1"))
    for value in ("made-up-2", "made-up-3"):
        assert resume(tmp_path, secrets(value)) == (0, "")
        [row] = Results.open(tmp_path).points
        assert "made-up" not in str(row)
        assert pq.read_table(tmp_path / "requests")["point_id"].to_pylist() == [row["point_id"]]
    assert resume(tmp_path, [*secrets("made-up-1"), "+server.args.seed=1"])[0] == 1


def test_arms_that_differ_in_a_secret_keep_their_own_rows(tmp_path):
    arms = ["+arms.a.env.PGPASSWORD=made-up-1", "+arms.b.env.PGPASSWORD=made-up-2"]
    save(tmp_path, arms)
    assert resume(tmp_path, arms) == (0, "")
    assert {row["arm"]: row["completed"] for row in Results.open(tmp_path).points} == {"a": 1, "b": 2}


def test_a_row_outlives_its_config_file_only_until_that_is_edited(tmp_path):
    file, kept = tmp_path / "engine.yaml", tmp_path / "kept"
    file.write_text("seed: 1")
    overrides = [f"+server.args.config={file}"]
    again = (1, "Measuring 1 point again, because the file of --config changed.")
    save(kept, overrides)
    assert resume(kept, overrides) == (0, "")
    file.write_text("seed: 2")
    assert resume(kept, overrides) == again


def test_a_shared_eval_fails_every_server_that_it_vouches_for():
    check = {"vouches_for": "a", "also_vouches_for": ["b"], "status": "check_failed"}
    points = with_checks_passed([{"recipe_id": name} for name in "abc"], [check])
    assert [row["checks_passed"] for row in points] == [False, False, None]
