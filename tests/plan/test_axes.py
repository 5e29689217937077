import json

import pytest

from sweep.core.errors import UsageError
from sweep.plan.diff import json_lines
from sweep.plan.plan import make_plan
from tests.plan.commands import flags_of, rows

QUICK = ("+exp=quickstart", "hardware=h100", "engine=vllm", "concurrency=[1,2]", "eval=[]")
SEQS = "+axes.args.max-num-seqs=[64,128]"


def test_axes_multiply_the_grid_and_each_combination_is_a_series():
    more = ("+axes.env.MODE=[1.10,off,null]", "+axes.image=[a/b:1,a/b@sha256:2]", "runtime=podman")
    plan = make_plan([*QUICK, SEQS, *more])
    lines = [json.loads(line) for line in json_lines(plan)]
    assert len(plan.works) == len({line["series_id"] for line in lines}) == 12
    assert len({line["cell_id"] for line in lines}) == 24
    for line in lines:
        seqs, mode = flags_of(line["argv"])["max-num-seqs"], line["env"].get("MODE", "null")
        assert line["axes"] == {"args.max-num-seqs": seqs, "env.MODE": mode, "image": line["image"]}
    assert plan.names.boot(lines[0]) == "TP1 · max-num-seqs=64 · MODE=1.10 · image=a/b:1"


def test_a_point_has_the_id_that_the_same_flag_gives_without_axes():
    plain = make_plan([*QUICK, "+server.args.max-num-seqs=128"]).points
    narrowed = make_plan([*QUICK, SEQS, "+only.axes.args.max-num-seqs=128"]).points
    assert [point.id for point in narrowed] == [point.id for point in plain]
    assert plain[0].columns()["axes"] == {}


def test_an_axis_can_be_a_key_inside_a_json_flag():
    whole = '+server.args.speculative-config={"method":"ngram","num_speculative_tokens":1}'
    axis = "+axes.args.speculative-config.num_speculative_tokens=[2,3]"
    found = {
        row["flags"]["speculative-config"] for row in rows(*QUICK, whole, axis, "load.chat_template=true")
    }
    assert found == {f'{{"method":"ngram","num_speculative_tokens":{n}}}' for n in (2, 3)}


def test_a_file_gives_its_values_as_written_and_null_drops_an_axis(conf):
    axes = "axes: {args: {a: [0.90, $(isl), [1, 2], {k: 1}], b: [1, 2]}}"
    found = rows(
        "+exp=one",
        *QUICK[1:],
        "axes.args.b=null",
        config_dir=conf(exp__one=f"defaults: [quickstart]\n{axes}"),
    )
    assert [row["axes"] for row in found[::2]] == [
        {"args.a": a} for a in ("0.90", "$(isl)", "[1,2]", '{"k":1}')
    ]
    assert [row["flags"]["a"] for row in found[::2]] == ["0.90", str(found[0]["isl"]), ["1", "2"], '{"k":1}']


def test_arms_pair_within_each_combination():
    cells = {}
    for row in rows(*QUICK, SEQS, "+arms.eager.args.some-flag=true"):
        cells.setdefault(row["cell_id"], []).append((row["arm"], row["flags"]["max-num-seqs"]))
    assert list(cells.values()) == [[("baseline", n), ("eager", n)] for n in ("64", "64", "128", "128")]


def test_a_refused_combination_is_left_out_unless_all_are():
    plan = make_plan([*QUICK, "+axes.args.moe-backend=[marlin,triton]", SEQS])
    assert {dict(point.axes)["args.moe-backend"] for point in plan.points} == {"triton"}
    [note] = [note for note in plan.notes if "left out" in note]
    assert "moe-backend=marlin" in note and "rules.marlin_on_vllm=null" in note
    with pytest.raises(UsageError, match="Marlin"):
        make_plan([*QUICK, "+server.args.moe-backend=marlin", SEQS])


def test_values_that_give_the_same_server_share_it():
    plan = make_plan([*QUICK, "engine=sglang", "+axes.args.some-flag=[false,null,true]"])
    assert [work.server.axes for work in plan.works] == [(("args.some-flag", v),) for v in ("false", "true")]
    assert any("some-flag=null gives the same server" in note for note in plan.notes)


def test_a_secret_axis_is_hidden():
    plan = make_plan([*QUICK, "+axes.env.HF_TOKEN=[made-up-1,made-up-2]"])
    assert "made-up" not in str([*json_lines(plan), plan.notes, plan.command, plan.config_yaml])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+axes.args.a=1,2"], r"axes.args.a=\[1,2\]"),
        (["+axes.args.a=[]"], "axes.args.a: should be given a value"),
        (["+axes.args.a=[1,"], "Cannot read the values of axes.args.a"),
        (["+axes.args.tp=[1,2]"], "axes.args.tp: the layout sets"),
        (["+axes.image=[a,b]"], "axes.image has no effect with runtime="),
        ([SEQS, "+only.axes.args.max-num-seqs=3"], "Choose from: 128, 64"),
        ([f"+axes.args.a{n}=[1,2,3,4]" for n in range(20)], "more than 100,000 points"),
    ],
)
def test_a_wrong_axis_is_refused(overrides, message):
    with pytest.raises(UsageError, match=message):
        make_plan([*QUICK, *overrides])
