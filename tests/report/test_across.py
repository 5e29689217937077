import pytest

from sweep.core.errors import UsageError
from sweep.report.compare import compare
from tests.report.runs import LAYOUTS, line_with, point, save


def curve(hardware, dots, layout=LAYOUTS[0], **columns):
    """`dots` maps an interactivity to a throughput for each GPU."""
    return [
        point(2**n, hardware=hardware, layout=layout, output_throughput=y * layout[0], **columns)
        | {"output_throughput_per_user": x}
        for n, (x, y) in enumerate(dots.items())
    ]


A = curve("gpu-a", {100: 100, 20: 500})


def test_frontiers_are_compared_only_where_both_were_measured(tmp_path):
    a = save(tmp_path / "a", A, gpu_hour_price={"gpu-a": 3.6})
    b = curve("gpu-b", {200: 100, 60: 600}, LAYOUTS[1]) + curve("gpu-b", {80: 50}, LAYOUTS[2])
    comparison = compare(a, save(tmp_path / "b", b, gpu_hour_price={"gpu-b": 5.4}), across=["hardware"])
    text = comparison.markdown
    assert "gpu-b gives 2.00x to 4.57x the Output tok/s/GPU of gpu-a" in text.splitlines()[2]
    assert "| 60.00 | 300.0 | 600.0 | +100.0% | 3.33 | 2.50 | TP4 · c=2 to TP4 · c=1 | TP8 · c=2 |" in text
    assert "\n| 20.00 |" not in text and "\n| 200.0 |" not in text
    assert not comparison.regressed


def test_frontiers_that_do_not_overlap_give_no_figure(tmp_path):
    b = save(tmp_path / "b", curve("gpu-b", {300: 100, 200: 900}, LAYOUTS[1]))
    comparison = compare(save(tmp_path / "a", A), b, across=["hardware"])
    assert "do not overlap" in comparison.markdown and "## At equal" not in comparison.markdown
    assert comparison.regressed


def test_frontiers_of_other_work_give_no_figure(tmp_path):
    b = curve("gpu-b", {200: 100, 60: 600}, LAYOUTS[1], load='{"output_tokens": [8, 8]}')
    comparison = compare(save(tmp_path / "a", A), save(tmp_path / "b", b), across=["hardware"])
    assert "are not comparable" in comparison.markdown.splitlines()[2] and comparison.regressed
    assert "x the Output" not in comparison.markdown and "## At equal" not in comparison.markdown


def test_an_invalid_point_that_lowers_the_baselines_frontier_clears_nothing(tmp_path):
    a = save(tmp_path / "a", A + curve("gpu-a", {60: 900}, LAYOUTS[2], client_saturated=True))
    b = save(tmp_path / "b", curve("gpu-b", {200: 100, 60: 600}, LAYOUTS[1]))
    assert [one.kind for one in compare(a, b, across=["hardware"]).findings] == ["invalid_baseline"]


def test_equal_layouts_also_get_verdicts(cli, tmp_path):
    other = [row | {"engine": "sglang", "cell_id": "x"} for row in curve("gpu-a", {100: 50, 20: 500})]
    save(tmp_path, A + other)
    status, text, _ = cli("compare", tmp_path, tmp_path, "--across", "engine", "--fail-on-regression")
    assert status == 1 and "vllm / sglang · TP4 · c=1" in line_with(text, "**worse**")


@pytest.mark.parametrize(
    ("points", "across", "message"),
    [
        (curve("gpu-b", {50: 1}), [], "add --across hardware"),
        (A, ["hardware"], "leave out --across"),
        (A + curve("gpu-b", {50: 1}), ["hardware"], "has gpu-a, gpu-b"),
        (curve("gpu-b", {50: 1}, engine="sglang"), ["hardware"], "add --across engine"),
    ],
)
def test_a_refusal_says_what_to_do(tmp_path, points, across, message):
    with pytest.raises(UsageError, match=message):
        compare(save(tmp_path / "a", A), save(tmp_path / "b", points), across=across)
