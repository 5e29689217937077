"""`explain` on traces from an H200, which the benchmark `explain_causes` recorded and trimmed."""

import json
from pathlib import Path

import pytest

from sweep.cli.main import main
from tests.benchmarks.explain_causes import checks

TRACES = Path(__file__).parent / "h200"


@pytest.fixture
def decode_change(capsys):
    def run(engine, arm):
        assert main(["explain", str(TRACES / engine / "baseline"), str(TRACES / engine / arm), "--json"]) == 0
        [explanation] = json.loads(capsys.readouterr().out)["explanations"]
        return next(phase for phase in explanation["phases"] if phase["phase"] == "decode")

    return run


@pytest.mark.parametrize(
    ("engine", "arm"),
    [("vllm", "attention"), ("sglang", "attention"), ("sglang", "no_graphs"), ("sglang", "sleep")],
)
def test_the_planted_cause_comes_first_and_the_parts_add_up(engine, arm):
    found = checks(TRACES / engine / "baseline", TRACES / engine / arm, arm)
    assert [finding for finding, is_right in found.items() if not is_right] == []


@pytest.mark.parametrize(
    ("engine", "side", "client_ms"),
    [
        ("vllm", "before", 5.81),
        ("vllm", "after", 6.44),
        ("sglang", "before", 6.21),
        ("sglang", "after", 14.14),
    ],
)
def test_a_step_that_the_gpu_paces_takes_what_the_client_saw(engine, side, client_ms, decode_change):
    assert decode_change(engine, "attention")[side]["step_ms"] == pytest.approx(client_ms, rel=0.03)


def test_flash_attention_is_matched_with_the_triton_kernel_that_replaced_it(decode_change):
    most_changed = decode_change("vllm", "attention")["kernels"][0]
    assert "FlashAttnFwdSm90" in most_changed["before"][0]
    assert most_changed["after"][0] == "kernel_unified_attention"


@pytest.mark.parametrize(("arm", "launches"), [("no_graphs", 439), ("sleep", 19)])
def test_a_whole_graph_is_one_launch(arm, launches, decode_change):
    change = decode_change("sglang", arm)
    assert (round(change["before"]["launches"]), round(change["after"]["launches"])) == (19, launches)
