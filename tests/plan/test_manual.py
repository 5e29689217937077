import re
import shlex
from pathlib import Path

from sweep.plan.plan import make_plan

PAGE = (Path(__file__).parents[2] / "docs/experiments.md").read_text()


def test_the_manuals_new_model_and_ab_plan_as_it_says(conf):
    model = re.search(r"# my_conf/model/qwen3_8b.yaml\n(.*?)```", PAGE, re.DOTALL)[1]
    experiment = re.search(r"fp8_cache.yaml <<'END'\n(.*?)END", PAGE, re.DOTALL)[1]
    plan = make_plan(["+exp=fp8_cache"], conf(model__qwen3_8b=model, exp__fp8_cache=experiment))
    assert (plan.arms, len(plan.works), len(plan.points)) == (["baseline", "fp8_cache"], 8, 16)
    assert {point.arms for point in plan.points if "--kv-cache-dtype" in point.server.argv} == {
        ("fp8_cache",)
    }


def test_the_manuals_flags_give_the_words_that_it_shows(conf):
    examples = re.findall(r"^\| `([\w-]+: .+?)` \| `(--.+?)`", PAGE, re.MULTILINE)
    assert len(examples) == 5
    for setting, words in examples:
        folder = conf(exp__one=f"defaults: [quickstart]\nserver: {{args: {{{setting}}}}}\n")
        plan = make_plan(["+exp=one", "engine=vllm", "load.chat_template=true"], folder)
        expected = shlex.split(words)
        assert list(plan.works[0].server.argv[-len(expected) :]) == expected
