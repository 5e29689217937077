import json

import pytest

from sweep.plan.plan import make_plan
from tests.plan.commands import first, rows

MTP = "+exp=minimax_m3_mtp"


@pytest.mark.parametrize(
    "value",
    [
        "0,1",
        "a=b",
        "1_0",
        "1234e56",
        "1.10",
        "off",
        "12:30",
        "café",
        "a b",
        "${HOME}",
        "$(id)",
        '{"a": [1]}',
        "[x",
    ],
)
def test_values_are_taken_as_typed(value):
    row = first(MTP, f"+server.args.some-flag={value}", f"+server.env.SOME_NAME={value}")
    assert row["flags"]["some-flag"] == row["env"]["SOME_NAME"] == value


def test_null_removes_and_false_is_the_engines_negative():
    changes = ("+server.args.stream-interval=null", "+server.args.trust-remote-code=false")
    vllm = first(MTP, *changes, "+server.env.VLLM_ENGINE_READY_TIMEOUT_S=null", "+server.env.X=false")
    sglang = first(MTP, *changes, "engine=sglang")
    assert {"stream-interval", "trust-remote-code"}.isdisjoint(vllm["flags"] | sglang["flags"])
    assert "no-trust-remote-code" in vllm["flags"] and "no-trust-remote-code" not in sglang["flags"]
    assert vllm["env"] == {"VLLM_FLOAT32_MATMUL_PRECISION": "high", "X": "false"}


@pytest.mark.parametrize("override", ["enable_prefix_caching=true", "no-enable-prefix-caching=false"])
def test_another_spelling_replaces_the_flag(override):
    row = first(MTP, f"+server.args.{override}")
    assert "enable-prefix-caching" in row["flags"] and "no-enable-prefix-caching" not in row["flags"]
    assert row["env"]["VLLM_SERVER_DEV_MODE"] == "1"  # a cache that is on has to be reset


def test_a_dotted_flag_passes_through_or_edits_the_recipes_json():
    flags = first(
        MTP,
        "+server.args.attention_config.backend=X",
        "+server.args.speculative-config.num_speculative_tokens=5",
    )["flags"]
    assert flags["attention_config.backend"] == "X"
    assert (
        json.loads(flags["speculative-config"]).items()
        >= {"method": "eagle3", "num_speculative_tokens": 5}.items()
    )


def test_a_flag_can_take_several_words():
    assert first(MTP, "+server.args.cudagraph-capture-sizes[]=1,2")["flags"]["cudagraph-capture-sizes"] == [
        "1",
        "2",
    ]


def test_row_values_are_replaced_everywhere_and_flags_follow():
    planned = rows(
        MTP, "hardware=b200", "concurrency=[1,8]", "isl=512", "osl=64", "num_requests=7", "repeats=2"
    )
    assert len(planned) == 6 * 2 * 2  # rows that differed only in length are now one
    assert {(r["isl"], r["osl"], r["num_requests"], r["flags"]["max-model-len"]) for r in planned} == {
        (512, 64, 7, "832")
    }
    assert len({row["server_id"] for row in planned}) == 12


def test_a_range_doubles_and_includes_its_end():
    assert [row["concurrency"] for row in rows("+exp=quickstart", "concurrency=3..20")] == [3, 6, 12, 20]


def test_options_multiply_and_scoped_rows_drop_out():
    planned = rows("+exp=minimax_m3", "hardware=[b200,h200]", "engine=[vllm,sglang]")
    assert len({(row["hardware"], row["engine"]) for row in planned}) == 4
    assert not [row for row in planned if row["hardware"] == "h200" and row["grid_row"].startswith("b")]


def test_a_filter_keeps_ids_and_evals():
    whole = {row["point_id"]: row["evals"] for row in rows(MTP)}
    narrowed = rows(MTP, "+only.tp=4", "+only.isl=[8192]", "+only.dp_attention=false")
    assert len(narrowed) == 20
    assert all(whole[row["point_id"]] == row["evals"] for row in narrowed)


def test_evals_can_be_switched_off():
    assert not make_plan([MTP, "eval=[]"]).evals


def test_ids_go_by_content():
    def ids(*overrides):
        return {row["point_id"] for row in rows("+exp=quickstart", *overrides)}

    one, other = "+server.args.a=1", "+server.args.b=2"
    assert ids(one, other, "concurrency=[1,2]") == ids(
        other, one, "concurrency=[2,1]", "results_dir=elsewhere"
    )
    for change in (one, "+server.env.A=1", "server.requirements=sglang==0.5.0", "osl=5", "simulate=true"):
        assert ids().isdisjoint(ids(change))


def test_ids_are_stable_between_releases():
    row = first(MTP)
    assert (row["server_id"], row["point_id"], row["cell_id"]) == (
        "07f89b94d0adaacc",
        "32c600daaa96e87e",
        "78e28cf8edaad373",
    )


def test_one_arm_on_the_command_line_is_compared_with_the_recipe():
    planned = rows("+exp=quickstart", "concurrency=1", "+arms.chunked.args.chunked-prefill-size=512")
    assert [(row["arm"], row["flags"].get("chunked-prefill-size")) for row in planned] == [
        ("baseline", None),
        ("chunked", "512"),
    ]
    assert planned[0]["cell_id"] == planned[1]["cell_id"]


def test_arms_may_differ_in_engine_checkpoint_image_and_source():
    planned = rows(
        "+exp=minimax_m3",
        "hardware=b200",
        "+only.grid_row=tp8",
        "isl=1024",
        "concurrency=1",
        "+arms.a={}",
        "+arms.engine.engine=sglang",
        "+arms.weights.checkpoint=nvidia/MiniMax-M3-NVFP4",
        "+arms.image.image=mine:1",
        "+arms.source.source=/src/vllm",
    )
    a, engine, weights, image, source = planned
    assert (a["engine"], engine["engine"], engine["flags"]["tp"]) == ("vllm", "sglang", "8")
    assert (weights["model"], weights["precision"]) == ("nvidia/MiniMax-M3-NVFP4", "nvfp4")
    assert (image["image"], source["source"]) == ("mine:1", "/src/vllm")
    assert len({row["cell_id"] for row in planned}) == 1
    assert len({row["server_id"] for row in planned}) == 5


def test_a_local_folder_stands_in_for_a_hub_name():
    row = first(
        MTP, "+weights.MiniMaxAI/MiniMax-M3-MXFP8=/raid/m3", "+weights.Inferact/MiniMax-M3-EAGLE3=/raid/e"
    )
    assert (row["model"], row["argv"][2]) == ("MiniMaxAI/MiniMax-M3-MXFP8", "/raid/m3")
    assert json.loads(row["flags"]["speculative-config"])["model"] == "/raid/e"


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_fixed_acceptance_length_gives_evals_a_boot_of_their_own(engine):
    plan = make_plan([MTP, f"engine={engine}", "hardware=b200", "server.acceptance_length=2.83"])
    measured, checked = plan.points[0].server, plan.evals[0].server
    if engine == "vllm":
        assert '"rejection_sample_method":"synthetic","synthetic_acceptance_length":2.83' in measured.argv[-1]
    else:
        assert measured.env["SGLANG_SIMULATE_ACC_LEN"] == "2.83"
    assert (measured.fixed_acceptance_length, checked.fixed_acceptance_length) == (2.83, None)
    assert "2.83" not in str([checked.argv, checked.env])
    assert not any(work.points and work.evals for work in plan.works)
    assert {check.vouches_for for check in plan.evals} <= {point.server.recipe_id for point in plan.points}


@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/"])
def test_an_endpoints_url_may_end_in_several_ways(tail):
    server = (
        make_plan(["+exp=endpoint", f"url=http://127.0.0.1:8000{tail}", "model=org/name"]).works[0].server
    )
    assert (server.url, server.served_name) == ("http://127.0.0.1:8000", "org/name")


def test_secrets_reach_the_server_and_nothing_that_is_shown():
    secrets = [
        "+server.args.api-key=sk-1234567",
        "+server.env.HF_TOKEN=hf_abcdefg",
        "+server.env.P=http://u:pw12345@h",
    ]
    plan = make_plan([MTP, *secrets, '+server.args.loader={"secret":"in-json-1"}'])
    server = plan.points[0].server
    assert server.api_key == "sk-1234567" and server.env["HF_TOKEN"] == "hf_abcdefg"
    shown = json.dumps([plan.points[0].columns(), plan.config_yaml, plan.command, repr(server)])
    assert not [value for value in ("sk-1234567", "hf_abcdefg", "pw12345", "in-json-1") if value in shown]
    assert "--max-num-batched-tokens" in shown and "2048" in shown
