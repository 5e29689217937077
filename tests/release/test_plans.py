"""Today's plans equal the release's, so that no finished sweep runs again. New keys are allowed."""

import json
import lzma

import pytest

from tests.release.cases import PLANS, planned

RELEASED = json.loads(lzma.decompress(PLANS.read_bytes()))
for row in RELEASED["odd_flags"]["points"]:
    if "half" in row["argv"]:
        row["precision"] = "fp16"  # the release labelled `--dtype half` as bf16
# The release left out a system turn, and labelled the file's two requests with 8 and 32 users as well as 1.
SHAREGPT = RELEASED.pop("sharegpt")


@pytest.mark.parametrize("case", RELEASED)
def test_every_released_key_and_id_is_unchanged(case):
    today = planned(case)
    for table, released_rows in RELEASED[case].items():
        assert len(today[table]) == len(released_rows), table
        for row, released in zip(today[table], released_rows, strict=True):
            assert {key: row[key] for key in released} == released


def test_a_file_whose_requests_changed_keeps_its_place_in_the_grid():
    one_user, two_users = planned("sharegpt")["points"]
    assert (one_user["cell_id"], two_users["concurrency"]) == (SHAREGPT["points"][0]["cell_id"], 2)
    assert one_user["point_id"] != SHAREGPT["points"][0]["point_id"]
