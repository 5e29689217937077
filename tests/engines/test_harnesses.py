"""Real lm-eval and sgl-eval against real engines on the CPU."""

import re
from pathlib import Path

import pytest

from tests.engines.sweeps import sweep

pytestmark = [pytest.mark.engines, pytest.mark.slow, pytest.mark.timeout(1500)]

TASKS = Path(__file__).parents[1] / "data/lm_eval_tasks"
PRINTED = {  # where each eval's score is in its harness's summary
    "sums": r"\|sums .*\|exact_match\|. *\| *([\d.]+)\|",
    "both": r"\|both .*\|acc *\|. *\| *([\d.]+)\|",
    "prose": r"\|word_perplexity\|. *\| *([\d.]+)\|",
    "aime": r"\* pass@1\[avg-of-2\] += +([\d.]+)%",
    "own": r"\* score += +([\d.]+)%",
}


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_each_stored_score_is_the_printed_one(tmp_path, conf, engine, request):
    problems = tmp_path / "own.jsonl"
    line = '{{"problem": "What is {0} + 1?", "expected_answer": "{1}"}}\n'
    problems.write_text("".join(line.format(number, number + 1) for number in range(8)))
    # So small a model never writes \boxed{}.
    prompt = tmp_path / "prompt.yaml"
    prompt.write_text(
        "user: '{problem}'\nevaluator_config: {extract_from_boxed: false, extract_regex: '\\d+'}"
    )
    own = f"data: {problems}, args: [--prompt, {prompt}]"
    folder = conf(
        eval__sums=f"{{kind: lm_eval, task: sums, data: {TASKS}, concurrency: 12}}",
        eval__both=f"{{kind: lm_eval, task: both, data: {TASKS}, concurrency: 12}}",
        eval__prose=f"{{kind: lm_eval, task: prose, data: {TASKS}, concurrency: 12}}",
        eval__aime="{kind: sgl_eval, task: aime25, questions: 3, repeats: 2, max_tokens: 16, concurrency: 6}",
        eval__own=f"{{kind: sgl_eval, task: gsm8k, {own}, max_tokens: 24, concurrency: 8}}",
    )
    chosen = request.getfixturevalue("vllm_cpu") if engine == "vllm" else ["+server.env.OMP_NUM_THREADS=1"]
    evals = ["checks_only=true", f"eval=[{','.join(PRINTED)}]"]
    results = sweep(
        tmp_path / "r", "--config-dir", folder, "+exp=quickstart", "hardware=cpu", *chosen, *evals
    )

    rows = {row["eval"]: row for row in results.evals}
    assert len(results.boots) == 1
    for name, pattern in PRINTED.items():
        printed = re.search(pattern, (results.directory / rows[name]["harness_log"]).read_text())
        scale = 100 if printed[0].endswith("%") else 1
        assert rows[name]["score"] == pytest.approx(float(printed[1]) / scale, abs=0.00005)
    assert [len(results.answers(rows[name])) for name in PRINTED] == [12, 24, 12, 6, 8]
    assert rows["aime"]["truncated"] == 6
    assert all(rows[name]["score"] > 0 for name in ("sums", "both", "own"))
    assert rows["prose"]["score"] == pytest.approx(244.8, rel=0.01)  # on both engines
