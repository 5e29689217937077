"""One comparison of settings serves `compare`, `trend`, `plan --diff` and resuming."""

import json

import pytest

from sweep.plan.diff import describe_changes, json_lines
from sweep.report.compare import compare
from sweep.store.current import Replacements
from tests.cluster.sweeps import drill
from tests.report.runs import line_with, point, save


def compared(tmp_path, before, after, *metrics):
    a, b = save(tmp_path / "a", [point(**before)]), save(tmp_path / "b", [point(**after)])
    return compare(a, b, metrics)


@pytest.mark.parametrize(
    "load",
    [
        {"chat_template": True},
        {"api": "chat"},
        {"num_requests": 20},
        {"duration_s": 30},
        {"loadgen": "vllm"},
        {"prompt_format": "ids"},
        {"a_setting_of_a_later_release": 1},
    ],
    ids=str,
)
def test_any_other_load_is_other_work(tmp_path, load):
    comparison = compared(tmp_path, {}, {"load": json.dumps(load), "output_throughput": 1e6})
    assert "not comparable" in line_with(comparison.markdown, "(B against A):") and comparison.regressed


@pytest.mark.parametrize(
    "load",
    [
        {"seed": 1},
        {"sample_s": 5},
        {"client_processes": 4},
        {"tolerance": 0.01},
        {"limits": [["p99_ttft_ms", 100]]},
        {"goodput": [["ttft_ms", 100]]},
        {"max_failed_fraction": 0.1, "max_prompt_error": 0.2},
        {"headers": {"X-Night": "2"}},
    ],
    ids=str,
)
def test_settings_that_leave_the_work_alone_may_differ(tmp_path, load):
    comparison = compared(tmp_path, {}, {"load": json.dumps(load)})
    assert "1 within the threshold" in comparison.markdown and not comparison.regressed


def test_goodput_under_looser_limits_is_no_gain(tmp_path):
    before, after = (
        {"load": json.dumps({"goodput": [["ttft_ms", ms]]}), "request_goodput": ms} for ms in (100, 900)
    )
    comparison = compared(tmp_path, before, after, "request_goodput")
    assert "1 not comparable" in comparison.markdown and comparison.regressed


@pytest.mark.parametrize(
    ("column", "before", "after", "line"),
    [
        ("revisions", {"acme/m": "a1"}, {"acme/m": "b2"}, "| `revision of acme/m` | `a1` | `b2` |"),
        ("files", {"config": "a1"}, {"config": "b2"}, "| `the file of --config` | `a1` | `b2` |"),
        ("gpu_power_limit_w", [700.0], [500.0], "| `gpu_power_limit_w` | `700.0` | `500.0` |"),
    ],
)
def test_runs_are_not_called_the_same_when_their_weights_files_or_power_differ(
    tmp_path, column, before, after, line
):
    text = compared(tmp_path, {column: before}, {column: after}).markdown
    assert line in text and "are the same" not in text


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (("+recipe.a.when.role=router", "+recipe.a.args.policy=random"), "router --policy"),
        (("+grid.short.prefill.args.seed=7",), "prefill --seed"),
        (("+grid.short.prefill.env.A=1",), "prefill env A"),
        (("num_requests=77",), "load.num_requests"),
    ],
)
def test_resuming_and_a_diff_of_plans_name_the_same_setting(tmp_path, change, name):
    split = ("+grid.short.prefill.tp=2", "+grid.short.decode.tp=2", "grid.short.tp=null", "concurrency=1")
    before, after = drill(*split), drill(*split, *change)
    replacements = Replacements([before.points[0].columns()])
    replacements.expect(after.points[0])
    assert list(replacements.lines()) == [f"Measuring 1 point again, because {name} changed."]
    (tmp_path / "saved").write_text("\n".join(json_lines(before)))
    assert f" {name} " in line_with("\n".join(describe_changes(tmp_path / "saved", after)), name)
