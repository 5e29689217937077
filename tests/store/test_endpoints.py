"""Which of an endpoint's earlier rows stay beside those of a later run."""

import pytest

from sweep.plan.plan import make_plan
from sweep.store.directory import ResultsDirectory
from sweep.store.ledger import Ledger
from sweep.store.results import Results


def run(folder, name, start, *overrides):
    plan = make_plan(["+exp=endpoint", "url=http://127.0.0.1:1", "model=m", "concurrency=1", *overrides])
    with ResultsDirectory(folder) as directory:
        ledger = Ledger(plan, directory)
        [work] = ledger.works()
        ledger.resume(work, ["v1"], only_from=name)
        origin = {"status": "ok", "engine_build": "v1", "boot_id": name, "endpoint_id": start}
        for table, items in (("points", work.points), ("evals", work.evals)):
            for item in items:
                ledger.record(table, item.columns() | origin)
        ledger.publish(now=True)
    return Results.open(folder)


@pytest.mark.parametrize(("start", "lengths", "evals"), [("monday", [64, 32], 1), ("tuesday", [32], 0)])
def test_nothing_from_before_a_restart_stays(start, lengths, evals, tmp_path):
    run(tmp_path, "first", "monday", "isl=64", "eval=eos")
    results = run(tmp_path, "second", start, "isl=32")
    assert ([row["isl"] for row in results.points], len(results.evals)) == (lengths, evals)
