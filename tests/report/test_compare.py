import pytest

from sweep.core.errors import UsageError
from sweep.report.compare import compare
from tests.report.runs import gsm8k, line_with, point, repeats, save


@pytest.fixture
def last_night(tmp_path):
    return save(tmp_path / "a", repeats([100, 100.2, 99.8]), [gsm8k([True] * 20)])


@pytest.mark.parametrize(
    ("tonight", "verdict", "regressed"),
    [
        (repeats([90, 90.2, 89.8]), "**worse**", True),
        (repeats([110, 110.2, 109.8], arm="renamed"), "**better**", False),
        (repeats([50]), "**worse**", True),
        (repeats([None], status="boot_failed"), "not measured", True),
    ],
)
def test_a_slower_or_failed_point_is_a_regression(last_night, tmp_path, tonight, verdict, regressed):
    same_score = gsm8k([True] * 20, arm=tonight[0]["arm"])
    comparison = compare(last_night, save(tmp_path / "b", tonight, [same_score]))
    assert verdict in line_with(comparison.markdown.partition("## Verdicts")[2], "| TP4 · c=8")
    assert comparison.regressed == regressed
    assert "not paired" in comparison.markdown


def test_a_run_is_equivalent_to_itself(last_night):
    comparison = compare(last_night, last_night)
    assert (
        "1 equivalent" in comparison.markdown and "commands and versions are the same" in comparison.markdown
    )


def test_lost_accuracy_is_a_regression(last_night, tmp_path):
    tonight = save(tmp_path / "b", repeats([100, 100.2, 99.8]), [gsm8k([True] * 10 + [False] * 10)])
    comparison = compare(last_night, tonight)
    assert comparison.regressed and "| 20 | 10 | 0 | 0.00195 | **worse** |" in comparison.markdown


def test_differences_and_lone_points_are_listed(last_night, tmp_path):
    argv = [*point()["argv"], "--enforce-eager"]
    changed = point(argv=argv, env={"A": "2"}, image="acme/vllm:2", engine_version="0.36.0")
    text = compare(last_night, save(tmp_path / "b", [changed, point(64)])).markdown
    assert "| `--enforce-eager` | not set | `set` |" in text
    assert "| `env A` | `1` | `2` |" in text
    assert "| `image` | `acme/vllm:1` | `acme/vllm:2` |" in text
    assert "| `engine_version` | `0.35.0` | `0.36.0` |" in text
    assert "--block-size" not in text
    assert "| TP4 · c=64 | B |" in text and "sglang protocol | A |" in text


def test_several_arms_are_matched_by_name(tmp_path):
    shared = repeats([7, 7], concurrency=1, arms=["baseline", "other"])
    a = save(tmp_path / "a", repeats([100, 100]) + repeats([200, 200], arm="other") + shared)
    b = save(tmp_path / "b", repeats([150, 150], arm="other") + repeats([100, 100]) + shared)
    text = compare(a, b).markdown
    assert "arm baseline): 2 equivalent." in text and "arm other): 1 worse." in text


@pytest.mark.parametrize(
    ("points", "message"),
    [
        ([point(64)], "no point in common"),
        ([], "no point in common"),
        ([point(simulated=True)], "is simulated"),
    ],
)
def test_runs_with_nothing_to_compare_are_refused(last_night, tmp_path, points, message):
    with pytest.raises(UsageError, match=message):
        compare(last_night, save(tmp_path / "b", points))
