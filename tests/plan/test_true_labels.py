"""A setting that would give rows a wrong label corrects the label, or is refused."""

import json

import pytest

from sweep.core.errors import UsageError
from sweep.plan.plan import make_plan
from tests.plan.commands import first, rows
from tests.sessions.traces import call, trace, write

SMALL = ("model=smollm2_135m", "hardware=h100", "concurrency=1", "isl=64", "osl=32")


@pytest.fixture
def engine_config(tmp_path):
    def override(text):
        (tmp_path / "engine.yaml").write_text(text)
        return f"+server.args.config={tmp_path}/engine.yaml"

    return override


@pytest.mark.parametrize(
    ("field", "advice"),
    [("max_tokens", "osl=8"), ("max_completion_tokens", "osl=8"), ("truncate_prompt_tokens", "isl=8")],
)
def test_a_body_cannot_change_the_lengths_that_label_a_row(field, advice):
    with pytest.raises(UsageError, match=f"load.body.{field} would .* Set {advice} in its place"):
        make_plan([*SMALL, f"+load.body.{field}=8"])
    assert first(*SMALL, f"+load.body.{field}=8", advice)[advice[:3]] == 8


def test_a_body_may_limit_a_files_replies_because_no_length_labels_them(tmp_path):
    path = write(tmp_path, {"prompt": "Why?"})
    plan = make_plan([*SMALL[:3], "workload=prompts", f"load.file={path}", "+load.body.max_tokens=8"])
    assert (plan.points[0].osl, plan.notes) == (None, [])


@pytest.mark.parametrize(
    ("engine", "text"),
    [
        ("vllm", "data-parallel-size: 2"),
        ("vllm", "tensor_parallel_size: 2"),
        ("vllm", "enable-expert-parallel: true"),
        ("vllm", "prefill-context-parallel-size: 2"),
        ("sglang", "pp_size: 2"),
    ],
)
def test_an_engines_config_file_cannot_change_the_layout(engine_config, engine, text):
    with pytest.raises(UsageError, match=r"engine\.yaml sets .* set the layout in the grid"):
        make_plan([*SMALL, f"engine={engine}", engine_config(text)])


def test_an_engines_config_file_may_repeat_the_layout(engine_config):
    config = engine_config("tensor-parallel-size: 2\npipeline-parallel-size: 1")
    assert first(*SMALL, "+grid.a.tp=2", config)["gpus"] == 2


def test_what_an_engines_config_file_sets_labels_the_rows(engine_config):
    speculation = "speculative-config: {method: ngram, num_speculative_tokens: 2}"
    config = engine_config(f"dtype: float16\nserved-model-name: mine\nmax-model-len: 512\n{speculation}")
    server = make_plan([*SMALL, config, "load.chat_template=true"]).works[0].server
    assert (server.precision, server.speculative, server.served_name, server.context) == (
        "fp16",
        True,
        "mine",
        512,
    )


def test_weights_that_the_engine_quantises_are_labelled_as_they_run():
    assert first(*SMALL, "+server.args.quantization=fp8", "+server.args.dtype=half")["precision"] == "fp8"


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.smollm2_135m.checkpoint=org/M-FP8"],
        ["+arms.other.checkpoint=org/M-FP8", "+arms.other.precision=bf16"],
        ["+weights.HuggingFaceTB/SmolLM2-135M-Instruct=/models/M-FP8"],
    ],
)
def test_a_precision_that_contradicts_the_name_is_refused_unless_the_user_insists(overrides):
    with pytest.raises(UsageError, match=r"M-FP8 would be labelled precision=bf16, but its name says fp8"):
        make_plan([*SMALL, *overrides])
    assert rows(*SMALL, *overrides, "+rules.precision_as_named=null")[-1]["precision"] == "bf16"


def test_an_arm_does_not_inherit_a_quantised_precision_by_guess():
    with pytest.raises(UsageError, match=r"Set arms\.other\.precision"):
        make_plan(["+exp=minimax_m3_mtp", "+arms.other.checkpoint=org/Original"])


@pytest.mark.parametrize(
    ("workload", "record"), [("sessions", trace(call(0, 1))), ("prompts", {"prompt": "Why?"})]
)
def test_a_row_shows_no_more_users_than_its_file_has(tmp_path, workload, record):
    load = [f"workload={workload}", f"load.file={write(tmp_path, *[record] * 3)}", "concurrency=[1,8,32]"]
    assert [row["concurrency"] for row in rows(*SMALL[:2], *load)] == [1, 3]


def test_a_trace_with_larger_blocks_is_not_replayed_with_half_its_prefixes(tmp_path):
    lines = [
        {"timestamp": n, "input_length": 1024 * n + 600, "output_length": 1, "hash_ids": list(range(n + 1))}
        for n in (1, 2, 3)
    ]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    load = [*SMALL[:2], "workload=trace", f"load.file={tmp_path}/t.jsonl"]
    with pytest.raises(UsageError, match=r"Set load\.trace_block_tokens=1024"):
        make_plan(load)
    assert make_plan([*load, "load.trace_block_tokens=1024"]).notes == []
