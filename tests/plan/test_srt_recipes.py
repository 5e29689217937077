"""Imports of srt-slurm's schema 2, through InferenceX's lines and alone. The recipes are made up."""

import json

import pytest
import yaml

from sweep.model.parts import example_wiring
from sweep.plan.plan import make_plan
from tests.plan.commands import flags_of, rows

KEPT = "benchmarks/single_node/srt-slurm-recipes"
EAGLE = {"speculative-algo": "EAGLE", "speculative-num-steps": 2}
DRAFT = {"method": "eagle3", "model": "org/Draft-GQA", "num_speculative_tokens": 3}
CURVE = "tiny: {thinking_on: {2: %s, 3: %s}, thinking_off: {2: 1.1, 3: 1.1}}"


def recipe(engine="sglang", args=(), **changes):
    roles = {"agg": {"nodes": 1, "args": {"tensor-parallel-size": 4, **dict(args)}}}
    return {"schema": 2, "engine": engine, "frontend": {"type": engine}, "roles": roles} | changes


def variant(args, **labels):
    return {"roles": {"agg": {"args": args}}, "benchmark": {"env": labels}}


def split(**decode):
    worker = {"nodes": 1, "workers": 1, "gpus": 2, "args": {"tensor-parallel-size": 2}}
    return {"prefill": worker, "decode": worker | decode}


@pytest.fixture
def checkout(tmp_path):
    def write(path, content):
        (file := tmp_path / "checkout" / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content if isinstance(content, str) else yaml.safe_dump(content))
        return file

    return write


@pytest.fixture
def imported(cli, checkout, tmp_path):
    """Imports one entry whose lines all name the recipe, and returns the status and all that was printed."""

    def run(content, *lines, agentic=False, **changes):
        checkout(f"{KEPT}/r.yaml", content)
        space = [{"srt-recipe": f"{KEPT}/r.yaml", "conc-list": [8]} | line for line in lines or [{"tp": 4}]]
        scenarios = {"fixed-seq-len": [{"isl": 1024, "osl": 1024, "search-space": space}]}
        if agentic:
            scenarios = {"agentic-coding": [{"dram-utilization": 0.5, "search-space": space}]}
        entry = {"image": "some/image:1", "model": "org/Tiny", "model-prefix": "tiny", "precision": "fp8"}
        entry |= {"runner": "cluster:h200-lab", "framework": "sglang", "scenarios": scenarios}
        master = checkout("configs/master.yaml", {"one": entry | changes})
        status, out, err = cli("import-inferencex", master, "one", "--out", tmp_path / "exp/imported.yaml")
        return status, out + err

    return run


@pytest.fixture
def planned(tmp_path):
    return lambda: rows("+exp=imported", config_dir=tmp_path)


def test_each_concurrency_gets_the_flags_of_its_own_variant(imported, planned):
    attention = {"data-parallel-size": 4, "enable-dp-attention": True, "expert-parallel-size": 4}
    content = {
        "base": recipe(args={"page-size": 64, "enable-metrics": False}, environment={"EVERYWHERE": "1"}),
        "zip_override_tp4": variant({"stream-interval": [10, 10, 30]}, CONC=["2", "4", "8"]),
        "zip_override_tp2": variant({"tensor-parallel-size": 2, "page-size": None}, CONC=["8"]),
        "override_attention": variant(attention),
    }
    doubling = {"tp": 4, "conc-list": None, "conc-start": 2, "conc-end": 8}
    assert imported(content, doubling, {"tp": 2}, {"tp": 4, "ep": 4, "dp-attn": True})[0] == 0
    found = planned()
    assert [(r["grid_row"], r["concurrency"], r["flags"].get("stream-interval")) for r in found] == [
        ("h200_1k1k_tp4_c2", 2, "10"),
        ("h200_1k1k_tp4_c2", 4, "10"),
        ("h200_1k1k_tp4_c8", 8, "30"),
        ("h200_1k1k_tp2", 8, None),
        ("h200_1k1k_tp4_ep4_dpa", 8, None),
    ]
    assert [row["flags"].get("page-size") for row in found] == ["64", "64", "64", None, "64"]
    assert {(row["env"]["EVERYWHERE"], row["chat_template"], row["router"]) for row in found} == {
        ("1", False, None)
    }


def test_a_speculative_line_keeps_its_flags_and_uses_the_chat_template(imported, planned):
    content = {"base": recipe(), "override_plain": {}, "override_mtp": variant(EAGLE)}
    lines = [{"tp": 4, "spec-decoding": kind, "srt-recipe": "r.yaml"} for kind in ("none", "draft_model")]
    assert imported(content, *lines, **{"srt-recipe-dir": "."})[0] == 0
    assert [(row["speculative"], row["chat_template"]) for row in planned()] == [(False, False), (True, True)]


@pytest.mark.parametrize(
    ("content", "line", "reason"),
    [
        (recipe(), {"tp": 8}, "with tp 8 at concurrency 8, but none does"),
        (recipe(), {"tp": 4, "spec-decoding": "mtp"}, "but none does"),
        ({"base": recipe(), "override_a": {}, "override_b": {}}, {"tp": 4}, "override_a and override_b do"),
        (
            {"base": recipe(), "zip_override_a": variant({"a": [1, 2]}, CONC=[1, 2, 3])},
            {"tp": 4},
            "one length",
        ),
        (recipe(frontend={"type": "smg"}), {"tp": 4}, "its router is smg"),
        (recipe(), {"tp": 4, "srt-recipe": "gone.yaml", "spec-decoding": "mtp"}, "its speculative decoding"),
        (recipe(services=[{"type": "mooncake-master"}]), {"tp": 4}, "its KV offload to mooncake"),
        (
            recipe(services=[{"name": "pool", "command": "x"}]),
            {"tp": 4, "kv-offloading": "dram", "kv-offload-backend": {"name": "umbp"}},
            "its KV offload to umbp",
        ),
    ],
)
def test_a_line_that_would_get_another_server_is_refused(imported, content, line, reason):
    status, said = imported(content, line)
    assert status == 2 and reason in said and "format is unknown" not in said


@pytest.mark.parametrize(
    ("content", "line", "evidence"),
    [
        (recipe(schema=3), {}, "has schema 3"),
        ({"schema": 3, "base": {"workers": []}}, {}, "has schema 3"),
        (recipe(extends="other.yaml"), {}, "has the key extends"),
        (recipe(roles={"agg": {"shadows": 1}}), {}, "the role agg has the key shadows"),
        (recipe(roles=recipe()["roles"] | {"encode": {}}), {}, "has the role encode"),
        (recipe(engine={"type": "sglang", "failover": {}}), {}, "engine has the key failover"),
        (recipe(args={"hicache-size": "@nvme.total-gb"}), {}, "has the value @nvme.total-gb"),
        (recipe(), {"dwdp-size": 2}, "has the key dwdp-size"),
    ],
)
def test_an_unknown_format_is_called_unknown(imported, content, line, evidence):
    status, said = imported(content, {"tp": 4} | line)
    assert status == 2 and f"{evidence}, so its format is unknown" in said


def test_the_values_and_files_that_inferencex_supplies_at_launch(imported, planned, checkout):
    checkout("configs/runners.yaml", "clusters: {h200-lab: {available-cpu-dram-mib: 1000000}}")
    template = checkout("templates/chat.jinja", "{{ messages }}")
    args = {
        "kv-transfer-config": '{"kv_connector_extra_config":{"cpu_bytes_to_use":"@dram.total-bytes"}}',
        "kv-offloading-size": "@dram.per-gpu-gb",
        "chat-template": "/infmax-workspace/templates/chat.jinja",
    }
    content = recipe("vllm", args, environment={"NCCL_IB_HCA": "@fabric.nccl-ib-hca"})
    status, said = imported(content, {"tp": 4, "kv-offloading": "dram"}, agentic=True, framework="vllm")
    [row] = planned()
    extra = json.loads(row["flags"]["kv-transfer-config"])["kv_connector_extra_config"]
    # The node has 1,049 GB. Half is used, and the server has half of the GPUs.
    assert (extra["cpu_bytes_to_use"], row["flags"]["kv-offloading-size"]) == (262 * 10**9, "65")
    assert status == 0 and "NCCL_IB_HCA depends on the cluster" in said and "NCCL_IB_HCA" not in row["env"]
    [point] = make_plan(["+exp=imported"], template.parents[2]).points
    assert [file.path for file in point.server.files] == [str(template)]


@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize(
    ("engine", "args", "length"),
    [
        ("sglang", EAGLE, 2.1),
        ("vllm", {"speculative-config": json.dumps(DRAFT)}, 3.3),
        ("vllm", {"speculative-config": json.dumps(DRAFT | {"model": "org/Draft"})}, 3.2),
        ("vllm", {"speculative-config": json.dumps(DRAFT | {"enable_adaptive_verification": True})}, None),
    ],
)
def test_an_agentic_point_gets_its_golden_acceptance(
    imported, planned, checkout, is_listed, engine, args, length
):
    curves = {
        "tiny_mtp": ({"method": "mtp"}, CURVE % (2.1, 3.1)),
        "tiny_eagle3": ({"method": "eagle3"}, CURVE % (2.2, 3.2)),
        "tiny_eagle3_gqa": ({"method": "eagle3", "draft_family": "gqa"}, CURVE % (2.3, 3.3)),
    }
    identities = {}
    for name, (conditions, curve) in curves.items():
        name = name[::-1] if is_listed else name
        identities[name] = {"select": {"model_prefixes": ["tiny"], **conditions}}
        checkout(f"infx/golden_al_distribution/{name}.yaml", curve)
    if is_listed:
        checkout("infx/golden_al_distribution/identities.yaml", identities)
    line = {"tp": 4, "spec-decoding": "mtp"}
    assert imported(recipe(engine, args), line, agentic=True, framework=engine)[0] == 0
    assert planned()[0]["fixed_acceptance_length"] == length


def test_an_agentic_point_with_no_golden_length_is_refused(imported, checkout):
    checkout("infx/golden_al_distribution/other_mtp.yaml", CURVE % (2.1, 3.1))
    status, said = imported(recipe(args=EAGLE), {"tp": 4, "spec-decoding": "mtp"}, agentic=True)
    assert status == 2 and "its fixed acceptance length" in said


def test_one_worker_keeps_the_router_that_chooses_its_rank(imported, planned):
    frontend = {"type": "vllm-router", "args": {"policy": "consistent_hash", "prometheus-port": 1}}
    content = recipe("vllm", {"tensor-parallel-size": 1, "data-parallel-size": 4}, frontend=frontend)
    # An entry's framework is a label, and some say Dynamo where their recipes have none.
    assert imported(content, {"tp": 4, "dp-attn": True}, framework="dynamo-vllm")[0] == 0
    [row] = planned()
    flags = flags_of(row["router_argv"])
    assert (flags["policy"], flags["intra-node-data-parallel-size"]) == ("consistent_hash", "4")
    assert (row["router"], row["replicas"], row["gpus"]) == ("native", 1, 4)


@pytest.mark.parametrize(
    ("changes", "nodes"),
    [
        ({"roles": split(workers=2)}, 2),
        ({"roles": split(workers=2, nodes="colocate")}, 1),
        ({"roles": split(workers=2), "engine": {"type": "vllm", "allow_prefill_decode_colocation": True}}, 1),
        ({"roles": split(workers=2), "resources": {"spread_workers": True}}, 3),
    ],
)
def test_workers_take_the_nodes_that_srt_slurm_gives_them(imported, planned, changes, nodes):
    content = recipe("vllm", frontend={"type": "dynamo"}) | changes
    line = {"prefill": {"tp": 2}, "decode": {"tp": 2}, "power": True}
    assert imported(content, line, framework="dynamo-vllm")[0] == 0
    [row] = planned()
    assert (row["nodes"], row["chat_template"]) == (nodes, True)


def test_a_data_parallel_worker_on_two_nodes_has_a_process_on_each(imported, tmp_path):
    args = {"tensor-parallel-size": 1, "data-parallel-size": 16, "data-parallel-hybrid-lb": True}
    content = recipe("vllm", args, frontend={"type": "dynamo"})
    assert imported(content, {"worker": {"tp": 16}, "num-nodes": 2}, framework="dynamo-vllm")[0] == 0
    [point] = make_plan(["+exp=imported"], tmp_path).points
    workers = [each.command(frozenset()) for each in example_wiring(point.server)]
    workers = [command for command in workers if "dynamo.vllm" in command]
    assert [command.count("--data-parallel-hybrid-lb") for command in workers] == [1, 1]
    assert not any("--headless" in command for command in workers)


@pytest.mark.parametrize(
    ("version", "status", "words"),
    [("1.3.0.dev20260710", 0, "ai-dynamo==1.3.1, the tested"), ("0.7.0", 2, "has been tested")],
)
def test_dynamo_is_a_tested_release(imported, version, status, words):
    content = recipe(frontend={"type": "dynamo"}, dynamo={"source": {"pypi": version}})
    result = imported(content, {"worker": {"tp": 4}}, framework="dynamo-sglang")
    assert result[0] == status and words in result[1]


@pytest.mark.parametrize(("tag", "expires"), [("nightly-" + "5e35a6f4f9" * 4, True), ("v0.27.0", False)])
def test_an_image_that_expires_is_named(imported, tag, expires):
    status, said = imported(recipe(), image=f"vllm/vllm-openai:{tag}")
    assert status == 0 and ("may delete" in said) == expires


ALONE = {
    "schema": 2,
    "base": recipe(
        args={"served-model-name": "org/Tiny"},
        model={"path": "tiny", "container": "sglang", "precision": "bf16"},
        resources={"gpu_type": "h100"},
        benchmark={"type": "sa-bench", "isl": 128, "osl": 64, "concurrencies": "4x8"},
    ),
    "override_named": {"model": {"path": "hf:org/Other", "container": "lmsysorg/sglang:v0.5.23"}},
    "zip_override_pairs": {
        "frontend": {"type": "sglang-router"},
        "roles": {"agg": {"workers": [2, 3]}},
        "benchmark": {"concurrencies": [["16"]]},
    },
}


@pytest.mark.parametrize(
    ("variants", "expected"),
    [
        (["base"], [("org/Tiny", None, 1, 4), ("org/Tiny", None, 1, 8)]),
        (["override_named"], [("org/Other", "lmsysorg/sglang:v0.5.23", 1, n) for n in (4, 8)]),
        (["zip_override_pairs"], [("org/Tiny", None, 2, 16), ("org/Tiny", None, 3, 16)]),
    ],
)
def test_a_recipe_is_imported_with_no_master_config(cli, checkout, planned, tmp_path, variants, expected):
    file = checkout("alone.yaml", ALONE)
    assert cli("import-inferencex", file, *variants, "--out", tmp_path / "exp/imported.yaml")[0] == 0
    found = planned()
    assert [(row["model"], row["image"], row["replicas"], row["concurrency"]) for row in found] == expected
    assert {(row["isl"], row["osl"], row["tp"], row["hardware"]) for row in found} == {(128, 64, 4, "h100")}
    assert not any("--policy" in (row["router_argv"] or ()) for row in found)


def test_with_no_image_dynamo_gets_the_vllm_that_it_is_made_for(cli, checkout, tmp_path):
    behind_dynamo = {"frontend": {"type": "dynamo"}, "dynamo": {"source": {"pypi": "1.3.1"}}}
    rest = {key: ALONE["base"][key] for key in ("model", "resources", "benchmark")}
    file = checkout("alone.yaml", recipe("vllm", {"served-model-name": "org/Tiny"}, **rest, **behind_dynamo))
    assert cli("import-inferencex", file, "--out", tmp_path / "exp/imported.yaml")[0] == 0
    [worker] = make_plan(["+exp=imported"], tmp_path).works[0].server.workers
    assert (worker.runtime.packages[0], worker.runtime.requirements[0]) == (
        "ai-dynamo==1.3.1",
        "vllm==0.23.0",
    )


def test_variants_with_and_without_an_image_do_not_share_a_file(cli, checkout, planned, tmp_path):
    status, out, _ = cli(
        "import-inferencex", checkout("a.yaml", ALONE), "--out", tmp_path / "exp/imported.yaml"
    )
    assert status == 0 and "zip_override_pairs[0] cannot be imported: an experiment has one runtime" in out
    assert {row["model"] for row in planned()} == {"org/Other"}


@pytest.mark.parametrize(
    ("content", "reason"),
    [(recipe(), "import its entry there"), ({"some-entry": {}}, "such as some-entry")],
)
def test_a_file_that_says_too_little_alone_is_refused(cli, checkout, tmp_path, content, reason):
    status, _, err = cli("import-inferencex", checkout("a.yaml", content), "--out", tmp_path / "exp/a.yaml")
    assert status == 2 and reason in err


def test_the_reference_entry_has_its_own_flags_at_each_concurrency(cli, planned, shared_reference, tmp_path):
    master = shared_reference.parent / "inputs/inferencex/configs/master.yaml"
    if not master.exists():
        pytest.skip("needs the sample inputs beside SWEEP_REFERENCE")
    assert cli("import-inferencex", master, "tiny", "--out", tmp_path / "exp/imported.yaml")[0] == 0
    flags = [(row["concurrency"], row["flags"]["cuda-graph-max-bs"]) for row in planned()]
    assert flags == [(4, "4"), (8, "8")]
