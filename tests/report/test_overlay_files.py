"""What `report DIR FILE.json` reads, and what it refuses."""

import json

import pytest

from sweep.inferencex.export import inferencex_result
from tests.report.runs import point, save

RESULT = inferencex_result(point())
NESTED = "[" * 100_000 + "]" * 100_000


@pytest.fixture
def overlaid(cli, tmp_path):
    def run(text, name="theirs.json"):
        save(tmp_path / "run", [point()])
        (tmp_path / name).write_text(text)
        return cli("report", tmp_path / "run", tmp_path / name, "--out", tmp_path / "out")

    return run


def test_the_case_of_the_suffix_does_not_matter(overlaid, tmp_path):
    assert overlaid(json.dumps(RESULT), "theirs.JSON")[0] == 0
    assert "1 result that InferenceX measured" in (tmp_path / "out/report.md").read_text()


@pytest.mark.parametrize(
    ("change", "place"),
    [
        ({"num_prefill_gpu": -2, "num_decode_gpu": 2}, "num_prefill_gpu"),
        ({"median_intvty": "nan"}, "median_intvty"),
        ({"output_tput_per_gpu": "inf"}, "output_tput_per_gpu"),
        ({"request_metrics": {"throughput": {"per_gpu": {"total_tput_tps": 10**400}}}}, "total_tput_tps"),
        ({"hw": "b" * 1000}, "hw"),
    ],
)
def test_a_value_that_cannot_be_drawn_is_refused_by_name(overlaid, change, place):
    status, _, error = overlaid(json.dumps([RESULT | change]))
    assert status == 2 and "theirs.json" in error and f".{place}`" in error


def test_a_deeply_nested_file_is_refused(overlaid):
    status, _, error = overlaid(f'{{"extra": {NESTED}}}')
    assert status == 2 and "nested too deeply" in error


def test_too_many_results_are_refused(overlaid):
    small = {"hw": "a", "model": "b", "framework": "c", "conc": 1, "median_intvty": 1}
    status, _, error = overlaid(json.dumps([small | {"output_tput_per_gpu": 1}] * 50_001))
    assert status == 2 and "more than 50,000 results" in error


def test_too_large_a_file_is_refused(overlaid):
    status, _, error = overlaid(json.dumps(RESULT) + " " * 2**26)
    assert status == 2 and "more than 64 MiB" in error
