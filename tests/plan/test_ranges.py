"""Ranges stand wherever a list of numbers does, and the case of a name's letters does not matter."""

import re

import hydra
import pytest

from sweep.core.errors import UsageError
from sweep.plan.plan import make_plan
from tests.plan.commands import first, rows

SMALL = ("model=smollm2_135m", "hardware=h100", "concurrency=1")
FILE = "model: smollm2_135m\nhardware: h100\nconcurrency: 1\n"
MTP = "+exp=minimax_m3_mtp"
RANGES = {
    "range(64,256,64)": [64, 128, 192],
    "range(2, 5)": [2, 3, 4],
    "[16,64..256]": [16, 64, 128, 256],
    "[range(1,3), 8, range(20,10,-5)]": [1, 2, 8, 20, 15],
    "3..20": [3, 6, 12, 20],
}


def seqs_of(planned):
    return [int(row["flags"]["max-num-seqs"]) for row in planned]


@pytest.mark.parametrize("text", RANGES)
def test_an_axis_takes_a_range(conf, text):
    folder = conf(
        exp__block=FILE + f"axes:\n  args:\n    max-num-seqs: {text}\n",
        exp__flow=FILE + f"axes: {{args: {{max-num-seqs: {text}, seed: 1}}}}",
    )
    typed = rows(*SMALL, f"+axes.args.max-num-seqs={text}")
    assert seqs_of(typed) == seqs_of(rows("+exp=flow", config_dir=folder)) == RANGES[text]
    assert [row["point_id"] for row in rows("+exp=block", config_dir=folder)] == [
        row["point_id"] for row in typed
    ]
    assert typed[0]["point_id"] == first(*SMALL, f"+server.args.max-num-seqs={RANGES[text][0]}")["point_id"]


@pytest.mark.parametrize("key", ["concurrency", "isl", "osl", "request_rate"])
def test_a_rows_lists_take_ranges(conf, key):
    text, expected = "[1, 4..16, range(20,40,10)]", [1, 4, 8, 16, 20, 30]
    settings = {"concurrency": 1} | {key: text}
    row = ", ".join(f"{name}: {value}" for name, value in settings.items())
    folder = conf(exp__mine=f"model: smollm2_135m\nhardware: h100\ngrid: {{a: {{{row}}}}}")
    for overrides in ([], [f"{key}={text}"], [f"grid.a.{key}={text}"]):
        assert [each[key] for each in rows("+exp=mine", *overrides, config_dir=folder)] == expected


def test_a_range_may_have_fractions():
    assert [row["request_rate"] for row in rows(*SMALL, "request_rate=0.5..3")] == [0.5, 1, 2, 3]
    planned = rows(*SMALL, "+axes.args.gpu-memory-utilization=range(0.7,0.95,0.1)")
    assert [row["flags"]["gpu-memory-utilization"] for row in planned] == ["0.7", "0.8", "0.9"]


def test_sizes_conditions_and_filters_take_ranges():
    split = ("+grid.a.prefill.tp=1", "+grid.a.decode.tp=1", "+axes.decode.tp=[1,4..8]")
    assert [row["decode_gpus"] for row in rows(*SMALL, *split)] == [1, 4, 8]
    when = ("+recipe.r.when.isl=64..128", "+recipe.r.args.seed=1", "isl=32..256")
    assert [row["isl"] for row in rows(*SMALL, *when) if "seed" in row["flags"]] == [64, 128]
    kept = rows(*SMALL, "+axes.args.max-num-seqs=1..64", "+only.axes.args.max-num-seqs=[1,16..32]")
    assert seqs_of(kept) == [1, 16, 32]


@pytest.mark.parametrize(
    "override",
    [
        "+server.args.cudagraph-capture-sizes[]=range(1,3),4..8",
        "+server.args.cudagraph-capture-sizes=[1,2,4..8]",
        "+server.args.cudagraph-capture-sizes=1..8",
        "+recipe.r.args.cudagraph-capture-sizes=[1,2..8]",
    ],
)
def test_a_flag_that_takes_several_numbers_takes_a_range(override):
    assert first(*SMALL, override)["flags"]["cudagraph-capture-sizes"] == ["1", "2", "4", "8"]


@pytest.mark.parametrize(
    ("override", "values"),
    [
        ("+axes.args.max-num-seqs=16,64..256", [16, 64, 128, 256]),
        ("+axes.args.max-num-seqs=range(1,3),8", [1, 2, 8]),
        ("+server.args.max-num-seqs=range(1,3)", [1, 2]),
    ],
)
def test_the_form_that_an_error_advises_works(override, values):
    with pytest.raises(UsageError) as refusal:
        make_plan([*SMALL, override])
    advised = re.search(r"axes\.\S+[\])]", str(refusal.value))[0]
    assert seqs_of(rows(*SMALL, advised)) == values


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("[8,64..16]", "must not go down"),
        ("range(8,4)", "has no values"),
        ("range(1,4,0)", "has no values"),
        ("1...8", "cannot read 1...8"),
        ("1k..8k", "cannot read 1k..8k"),
        ("choice(1,2)", r"cannot read choice\(1,2\). Write a list as \[1,8\]"),
        ("range(1,1000000000000)", "more than 100,000 values"),
    ],
)
def test_a_wrong_range_is_refused_and_never_planned_as_a_word(text, why):
    with pytest.raises(UsageError, match=f"axes.args.max-num-seqs: .*{why}"):
        make_plan([*SMALL, f"+axes.args.max-num-seqs={text}"])


@pytest.mark.parametrize(
    "overrides",
    [
        "+exp=MiniMax_M3_MTP hardware=[B200,B300] model=MINIMAX_M3_MXFP8 engine=vLLM workload=InferenceX",
        f"{MTP} hardware=B200 eval=EOS eval.EOS.questions=2 runtime=Docker router=Native cluster=Local",
        f"{MTP} hardware=b200 +only.hardware=B200 grid.TP8.concurrency=2 gpu_hour_price.B200=4",
        f"{MTP} +arms.other.engine=SGLang +server.when.hardware=[B200] +server.args.seed=1 load.api=Chat",
    ],
)
def test_the_case_of_a_name_does_not_matter(overrides):
    typed, lower = (make_plan(words.split()) for words in (overrides, overrides.lower()))
    assert typed.config.gpu_hour_price == lower.config.gpu_hour_price
    assert [point.columns() for point in typed.points] == [point.columns() for point in lower.points]


def test_a_file_is_found_in_any_case_and_keeps_its_own_name(conf):
    folder = conf(hardware__L40S="gpus_per_node: 2", exp__other="")
    recipe = "recipe: {r: {when: {hardware: l40s, engine: VLLM}, args: {seed: 1}}}"
    (folder / "exp/Mine.YAML").write_text(f"defaults: [Other]\n{FILE.replace('h100', 'l40s')}{recipe}")
    plan = make_plan(["+exp=mine"], folder)
    server = plan.works[0].server
    assert (plan.experiment, server.hardware, server.flags["seed"]) == ("Mine", "L40S", "1")


@pytest.mark.parametrize("value", ["1.10", "1_0", "0,1", "café", "a=b", "a b"])
def test_a_flag_keeps_its_value_in_every_layer(value):
    layers = ("recipe.r", "grid.a", "model.smollm2_135m.recipe.r", "server")
    flags = first(*SMALL, *(f"+{layer}.args.f{n}={value}" for n, layer in enumerate(layers)))["flags"]
    assert [flags[f"f{n}"] for n in range(len(layers))] == [value] * len(layers)


@pytest.mark.parametrize(
    "override",
    [
        "+server={args:{ratio:1.10,url:http://a:1}}",
        '+server={"args": {"ratio": "1.10", "url": "http://a:1"}}',
        "+server.args={ratio: 1.10, url: 'http://a:1'}",
    ],
)
def test_a_mapping_may_be_written_as_hydra_json_or_yaml_does(override):
    flags = first(*SMALL, "+server.args.kept=1", override)["flags"]
    assert (flags["kept"], flags["ratio"], flags["url"]) == ("1", "1.10", "http://a:1")


def test_a_file_that_refers_to_a_key_sees_its_override(conf):
    folder = conf(exp__mine=FILE + "osl: 8\nnum_requests: ${osl}\ngrid: {a: {}, b: {tp: 2}}")
    [row] = rows("+exp=mine", "osl=5", "~grid.b", config_dir=folder)
    assert row["num_requests"] == 5


def test_a_plan_can_be_made_inside_a_hydra_application(tmp_path):
    (tmp_path / "app.yaml").write_text("own: 1")
    with hydra.initialize_config_dir(str(tmp_path), version_base=None):
        assert len(make_plan(SMALL, tmp_path).points) == 1
        assert hydra.compose("app") == {"own": 1}
