"""Today's plans equal the release's, so that no finished sweep runs again. New keys are allowed."""

import json
import lzma

import pytest

from tests.release.cases import CASES, PLANS, planned

RELEASED = json.loads(lzma.decompress(PLANS.read_bytes()))
for row in RELEASED["odd_flags"]["points"]:
    if "half" in row["argv"]:
        row["precision"] = "fp16"  # the release labelled `--dtype half` as bf16
for row in RELEASED["sharegpt"]["points"]:  # the release left out a system turn, and so sent other requests
    del row["point_id"], row["load"]


@pytest.mark.parametrize("case", CASES)
def test_every_released_key_and_id_is_unchanged(case):
    today = planned(case)
    for table, released_rows in RELEASED[case].items():
        assert len(today[table]) == len(released_rows), table
        for row, released in zip(today[table], released_rows, strict=True):
            assert {key: row[key] for key in released} == released
