"""What is planned is what the user wrote: a setting takes effect, or a warning says why it does not."""

import pytest

from sweep.core.redact import HIDDEN, hide_argv, is_secret
from sweep.plan.diff import json_lines
from sweep.plan.plan import make_plan
from tests.plan.commands import flags_of

SMALL = ["model=smollm2_135m", "hardware=h100", "concurrency=1"]
FILE = "model: smollm2_135m\nhardware: h100\n"
ONE_ROW = FILE + "grid: {a: {concurrency: 1}}\n"


def notes_of(*overrides, config_dir=None):
    return "\n".join(make_plan(overrides, config_dir).notes)


def test_arms_that_differ_in_a_switch_named_like_a_secret_are_two_servers():
    name = "SGLANG_USE_AITER_FP8_PER_TOKEN"
    plan = make_plan([*SMALL, f"+arms.off.env.{name}=0", f"+arms.on.env.{name}=1"])
    assert [work.server.shown_env[name] for work in plan.works] == ["0", "1"]


@pytest.mark.parametrize("setting", ["env.HF_TOKEN", "args.api-key"])
def test_arms_and_axes_that_differ_only_in_a_secret_are_two_servers(setting):
    def servers(*overrides):
        plan = make_plan([*SMALL, *overrides])
        assert "made-up" not in str([*json_lines(plan), plan.notes, plan.command, plan.config_yaml])
        return [work.server.id for work in plan.works]

    ids = servers(f"+arms.a.{setting}=made-up-1", f"+arms.b.{setting}=made-up-2")
    assert len(ids) == 2
    assert servers(f"+axes.{setting}=[made-up-3,made-up-4]") == ids
    assert servers(f"+arms.a.{setting}=made-up-1", f"+arms.b.{setting}=made-up-1") == ids[:1]


@pytest.mark.parametrize(
    "name",
    ["PGPASSWORD", "apiToken", "clientSecret", "MYSQL_PWD", "HF_TOKEN_2", "api-key", "X-Auth", "Cookie"],
)
def test_a_secret_is_hidden_wherever_it_is_set(name):
    argv = ["--config", f'{{"{name}":"made-up"}}', f"env {name}=made-up serve", f"--{name}", "made-up"]
    assert "made-up" not in str(hide_argv(argv)) and hide_argv(argv)[-1] == HIDDEN


@pytest.mark.parametrize("name", ["max-num-tokens", "BYTES_PER_TOKEN", "eos_token", "tokenizer", "PWD"])
def test_a_models_tokens_are_no_secrets(name):
    assert not is_secret(name, "128")


def test_an_arm_with_a_condition_and_a_checkpoint_keeps_its_flags(conf):
    arm = "{when: {precision: bf16, engine: vllm}, checkpoint: MiniMaxAI/MiniMax-M3-MXFP8, args: {seed: 7}}"
    text = f"model: minimax_m3\nhardware: b300\ngrid: {{a: {{tp: 8, concurrency: 1}}}}\narms: {{fp8: {arm}}}"
    server = make_plan(["+exp=mine"], conf(exp__mine=text)).works[1].server
    assert (server.precision, flags_of(server.argv)["seed"]) == ("mxfp8", "7")


@pytest.mark.parametrize(
    ("checkpoint", "precision"),
    [
        ("org/Model-FP8-dynamic", "fp8"),
        ("org/Model-AWQ", "int4"),
        ("org/Model-NVFP4", "nvfp4"),
        ("o/M", "bf16"),
    ],
)
def test_an_unknown_checkpoint_is_labelled_by_its_name_and_a_warning_says_so(checkpoint, precision):
    plan = make_plan([*SMALL, f"+arms.other.checkpoint={checkpoint}"])
    assert [work.server.precision for work in plan.works] == ["bf16", precision]
    assert f"labelled {precision}" in plan.notes[0] and "arms.other.precision" in plan.notes[0]


@pytest.mark.parametrize(("stored", "label"), [("bf16", "fp32"), ("fp8", "fp8")])
def test_weights_that_the_engine_converts_are_labelled_as_they_run(stored, label):
    plan = make_plan([*SMALL, f"+arms.other.precision={stored}", "+arms.other.args.dtype=float32"])
    assert [work.server.precision for work in plan.works] == ["bf16", label]


def test_an_arm_can_state_its_precision():
    plan = make_plan([*SMALL, "+arms.other.checkpoint=/models/quantised", "+arms.other.precision=FP8"])
    assert (plan.works[1].server.precision, plan.notes) == ("fp8", [])


@pytest.mark.parametrize(
    ("earlier", "later", "expected"),
    [
        ("{a-b.backend: X, a_b.c.d: 1}", "{a-b: null}", {}),
        ("{a-b.backend: X, a-b.c.d: 1}", "{a-b.c: null}", {"a-b.backend": "X"}),
        ("{a-b.backend: X}", "{a-b: {backend: Y}}", {"a-b": '{"backend":"Y"}'}),
        ("{}", "{a-b.backend: X, a-b: {c: 1}}", {"a-b": '{"c":1,"backend":"X"}'}),
    ],
)
def test_a_whole_json_flag_replaces_the_keys_that_were_set_earlier(conf, earlier, later, expected):
    folder = conf(exp__mine=ONE_ROW + f"recipe: {{one: {{args: {earlier}}}, two: {{args: {later}}}}}")
    flags = flags_of(make_plan(["+exp=mine"], folder).works[0].server.argv)
    assert flags == {"tensor-parallel-size": "1"} | expected


def test_closed_and_open_loops_are_two_curves_and_the_closed_one_keeps_its_id(conf):
    rows = "grid: {a: {concurrency: [1, 2]}, b: {request_rate: [1, 2]}}"
    folder = conf(exp__both=FILE + rows, exp__closed=ONE_ROW)
    closed, again, opened, also_open = (point.series_id for point in make_plan(["+exp=both"], folder).points)
    assert make_plan(["+exp=closed"], folder).points[0].series_id == closed == again != opened == also_open


@pytest.mark.parametrize("flag", ["config", "chat-template"])
@pytest.mark.parametrize("mounted", [False, True])
def test_editing_a_file_that_a_flag_names_changes_the_id(tmp_path, flag, mounted):
    container = ["runtime=docker", "server.image=i:1", f"server.mounts={tmp_path}:/in:ro"] if mounted else []

    def point_id(text):
        (tmp_path / "f.yaml").write_text(text)
        named = f"+server.args.{flag}={'/in' if mounted else tmp_path}/f.yaml"
        return make_plan([*SMALL, *container, named]).points[0].id

    first = point_id("max-num-seqs: 64\napi-key: made-up-1")
    assert point_id("max-num-seqs: 32\napi-key: made-up-1") != first
    assert (point_id("api-key: made-up-2  # new\nmax-num-seqs: 64") == first) == (flag == "config")


def test_a_config_file_is_warned_of_if_it_is_overridden(tmp_path):
    overrides = [*SMALL, f"+server.args.config={tmp_path}/f.yaml"]
    (tmp_path / "f.yaml").write_text("max_num_seqs: 2\nseed: 1")
    [note] = make_plan([*overrides, "+server.args.max-num-seqs=4"]).notes
    assert note.startswith("max-num-seqs in") and "does nothing" in note


def test_arms_that_differ_only_in_acceptance_length_share_their_eval():
    lengths = ["+arms.low.acceptance_length=2", "+arms.high.acceptance_length=3"]
    plan = make_plan(["+exp=minimax_m3_mtp", "hardware=b200", "+only.grid_row=tp4", "eval=eos", *lengths])
    for planned in plan.evals:
        assert planned.arms == ("low", "high")
    vouched = {recipe for each in plan.evals for recipe in (each.vouches_for, *each.also_vouches_for)}
    assert vouched == {point.server.recipe_id for point in plan.points}


@pytest.mark.parametrize(
    ("text", "overrides", "warning"),
    [
        ("recipe: {r: {args: {max-num-seqs: [64, 128, 256]}}}", [], "write +axes.args.max-num-seqs=[A,B]"),
        ("", ["+server.args.max-num-seqs=[64,128]"], "write +axes.args.max-num-seqs=[A,B]"),
        ("recipe: {r: {env: {MODE: [0, 1]}}}", [], "write +axes.env.MODE=[A,B]"),
        ("", ["runtime=[host,venv]"], "only runtime=venv is used"),
        ("cluster: [ray, local]", [], "only cluster=local is used"),
        (
            "arms: {b: {args: {seed: 1}}}",
            ["+server.args.seed=2"],
            "arms.b.args.seed does nothing, because server",
        ),
        ("arms: {b: {when: {tp: 2}, args: {seed: 1}}}", [], "arms.b does nothing, because its `when`"),
        ("arms: {b: {acceptance_length: 2}}", [], "no speculative decoding"),
        ("", ["+server.args.enforce-eagre=null"], "nothing to remove"),
        ("", ["+server.env.VLLM_SERVER_DEV_MODE=0"], "the cache reset between points overrides it"),
        ("isl: 64", ["grid.a.isl=32"], "grid.a.isl does nothing, because the top-level isl"),
        ("", ["server.mounts=/data"], "server.mounts does nothing, because it needs a container"),
        ("gpus: 8", [], "gpus does nothing"),
    ],
)
def test_a_warning_names_what_does_not_take_effect(conf, text, overrides, warning):
    assert warning in notes_of("+exp=mine", *overrides, config_dir=conf(exp__mine=ONE_ROW + text))


def test_ordinary_overrides_and_lists_get_no_warning(conf):
    text = """
recipe:
  mine: {image: "i:1", args: {seed: 1, max-num-seqs: 8, cudagraph-capture-sizes: [1, 2], a.b: [1, 2]}}
  other_engine: {when: {engine: sglang}, args: {cuda-graph-bs: [1, 2]}}
axes: {args: {max-num-seqs: [8, 16]}}
"""
    overrides = ["+exp=mine", "concurrency=4", "+server.args.seed=2"]
    assert notes_of(*overrides, config_dir=conf(exp__mine=ONE_ROW + text)) == ""


def test_a_json_flag_hides_secret_numbers_and_lists():
    [shown] = hide_argv(['{"apiToken":12345678,"api_keys": ["a]", 2],"use_key":1,"sizes":[1,2]}'])
    assert shown == '{"apiToken":"<hidden>","api_keys": "<hidden>","use_key":1,"sizes":[1,2]}'
