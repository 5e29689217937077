"""Each column's one definition reaches the stored tables and the reports."""

import pyarrow.parquet as pq
import pytest

from sweep.columns.meaning import METRIC_NAMES, higher_is_better, metric_of, title_of
from sweep.columns.schema import POINTS
from tests.report.runs import point, save

UNITS_BY_SUFFIX = {"_ms": "ms", "_w": "W", "_j": "J", "_gb": "GB", "_mhz": "MHz", "_per_gpu": "tok/s/GPU"}


def test_a_stored_table_carries_each_columns_description_and_unit(tmp_path):
    save(tmp_path, [point()])
    schema = pq.read_schema(tmp_path / "points.parquet")
    assert all(field.metadata[b"description"] for field in schema)
    assert schema.field("p99.9_ttft_ms").metadata == {
        b"description": b"The 99.9th percentile of TTFT.",
        b"unit": b"ms",
        b"better": b"lower",
    }


@pytest.mark.parametrize(("suffix", "unit"), UNITS_BY_SUFFIX.items())
def test_a_unit_agrees_with_its_columns_name(suffix, unit):
    assert {field.metadata[b"unit"].decode() for field in POINTS if field.name.endswith(suffix)} == {unit}


def test_every_metric_has_a_title_of_its_own_and_a_direction():
    assert len(set(map(title_of, METRIC_NAMES)) - {""}) == len(METRIC_NAMES)
    assert all(b"better" in POINTS.field(name).metadata for name in METRIC_NAMES)
    for name in METRIC_NAMES:
        assert higher_is_better(name) == any(
            word in name for word in ("throughput", "goodput", "acceptance", "hit_rate")
        ), name


@pytest.mark.parametrize(("stored", "read"), [(0.0, 0.0), (None, None), (float("nan"), None)])
def test_a_metric_that_is_not_a_number_reads_as_not_measured(stored, read):
    assert metric_of({"energy_j": stored}, "energy_j") == read
