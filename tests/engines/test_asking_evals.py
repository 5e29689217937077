"""`tool_calls` and `long_context` on real engines, with their own tool parsers."""

import pytest

from tests.engines.sweeps import sweep

pytestmark = [pytest.mark.engines, pytest.mark.slow, pytest.mark.timeout(1500)]

ENGINES = {
    "vllm": ["+server.args.enable-auto-tool-choice=true", "+server.args.tool-call-parser=hermes"],
    "sglang": ["+server.args.tool-call-parser=qwen"],
}
# The small model knows nothing of tools, so the engine's grammar has to hold it to one valid call.
FORCED = [
    "tool_choice=required",
    "strict=true",
    "sampling.parallel_tool_calls=false",
    "max_tokens=90",
    "floor=0",
]
SHORT = ["lengths=[1024]", "depths=[0,1]", "max_tokens=24"]


@pytest.mark.parametrize("engine", ENGINES)
def test_forced_calls_are_valid_and_a_hidden_code_is_found(tmp_path, engine, vllm_cpu):
    results = sweep(
        tmp_path,
        *("+exp=quickstart", "hardware=cpu", "checks_only=true", "eval=[tool_calls,long_context]"),
        *(vllm_cpu if engine == "vllm" else ["+server.env.OMP_NUM_THREADS=1"]),
        *ENGINES[engine],
        *(f"eval.tool_calls.{key}" for key in FORCED),
        *(f"eval.long_context.{key}" for key in SHORT),
    )
    calls, codes = results.evals
    assert (calls["questions"], calls["failed"], codes["correct"]) == (28, 0, 2)
    assert {answer["streamed"] for answer in results.answers(calls) if answer["correct"]} == {False, True}
