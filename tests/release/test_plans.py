"""Today's plans equal the recorded ones, so that no finished sweep runs again."""

import pytest

from tests.release.cases import CASES, DATA, PLANS, listing, planned


@pytest.mark.parametrize("case", CASES)
def test_every_command_load_and_id_is_unchanged(case, tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEP_CACHE_DIR", str(tmp_path))  # a downloaded data set would change the ids
    assert listing(case).splitlines() == (PLANS / f"{case}.txt").read_text().splitlines()


def test_every_shipped_experiment_is_a_case():
    shipped = {path.stem for path in (DATA.parents[2] / "conf/exp").glob("[!_]*.yaml")}
    assert shipped <= CASES.keys()


def test_a_file_whose_requests_changed_keeps_its_place_in_the_grid():
    """Commit 4a75c11 left out a system turn, and gave the file's first point these two ids."""
    one_user, two_users = planned("sharegpt")["point"]
    assert (one_user["cell_id"], two_users["concurrency"]) == ("e3508655d6eceed7", 2)
    assert one_user["point_id"] != "425c0da3b1371467"
