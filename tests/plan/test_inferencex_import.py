import pytest
import yaml

from sweep.plan.plan import make_plan
from tests.plan.commands import flags_of, rows

MINIMAX = ["minimaxm3-fp8-b200-vllm-mtp", "minimaxm3-fp8-b300-vllm-mtp"]


def entry(spaces, **changes):
    scenarios = {"fixed-seq-len": [{"isl": 1024, "osl": 1024, "search-space": spaces}]}
    fields = {"image": "some/image:1", "model": "org/Other", "runner": "h200-lab", "precision": "fp8"}
    return fields | {"framework": "sglang", "scenarios": scenarios} | changes


@pytest.fixture
def imported(cli, tmp_path):
    def run(master, *keys):
        if isinstance(master, dict):
            (tmp_path / "master.yaml").write_text(yaml.safe_dump(master))
            master, keys = tmp_path / "master.yaml", keys or list(master)
        return cli("import-inferencex", master, *keys, "--out", tmp_path / "exp/imported.yaml")

    return run


def test_the_minimax_entries_give_the_shipped_grid(imported, shared_reference, tmp_path):
    assert imported(shared_reference / "inferencex_master_excerpt.yaml", *MINIMAX)[0] == 0
    ours = {row["point_id"]: row["evals"] for row in rows("+exp=minimax_m3_mtp")}
    assert {row["point_id"]: row["evals"] for row in rows("+exp=imported", config_dir=tmp_path)} == ours


def test_the_sglang_entry_plans_and_tensorrt_is_refused(imported, shared_reference, tmp_path):
    master = shared_reference / "inferencex_master_excerpt.yaml"
    status, _, err = imported(master, "dsr1-fp4-b200-trt")
    assert status == 2 and "dsr1-fp4-b200-trt" in err and "TensorRT-LLM" in err
    assert imported(master, "dsr1-fp4-b200-sglang")[0] == 0
    assert len(rows("+exp=imported", config_dir=tmp_path)) == 29


def test_an_unknown_model_gets_layout_flags_and_a_warning(imported, tmp_path):
    spaces = [{"tp": 2, "conc-start": 4, "conc-end": 12}, {"tp": 4, "ep": 4, "conc-list": [5]}]
    status, out, _ = imported({"other": entry(spaces)})
    planned = rows("+exp=imported", config_dir=tmp_path)
    assert status == 0 and "no recipe for org/Other" in out
    assert [(row["tp"], row["ep"], row["concurrency"]) for row in planned] == [
        (2, 1, 4),
        (2, 1, 8),
        (2, 1, 12),
        (4, 4, 5),
    ]
    assert (planned[0]["hardware"], planned[0]["precision"], planned[0]["image"]) == (
        "h200",
        "fp8",
        "some/image:1",
    )
    assert set(planned[0]["flags"]) == {"model-path", "tp", "enable-metrics"}
    assert "no recipe" in make_plan(["+exp=imported"], tmp_path).notes[0]


def test_a_recipe_reaches_only_its_own_rows(imported, tmp_path):
    space = {"tp": 8, "conc-list": [8]}
    minimax = {"model": "MiniMaxAI/MiniMax-M3-MXFP8", "framework": "vllm"}
    imported(
        {
            "plain": entry([space], **minimax),
            "mtp": entry([space | {"spec-decoding": "mtp"}], **minimax, image="other/image:2"),
            "other": entry([space], framework="vllm"),
        }
    )
    seen = {
        (
            row["precision"],
            row["image"],
            "block-size" in row["flags"],
            row["speculative"],
            row["chat_template"],
        )
        for row in rows("+exp=imported", config_dir=tmp_path)
    }
    assert seen == {
        ("mxfp8", "some/image:1", True, False, False),
        ("mxfp8", "other/image:2", True, True, True),
        ("fp8", "some/image:1", False, False, False),
    }


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"disagg": True}, "disaggregated"),
        ({"runner": "tpu7"}, "no GPU type 'tpu7'"),
        ({"model": None}, "model should be text, not null"),
    ],
)
def test_an_entry_that_cannot_run_is_named_beside_those_that_can(imported, changes, reason):
    spaces = [{"tp": 1, "conc-list": [1]}]
    status, out, _ = imported({"good": entry(spaces), "bad": entry(spaces, **changes)})
    assert status == 0 and "bad cannot be imported" in out and reason in out


def test_a_misspelt_key_and_an_existing_file_are_refused(imported):
    master = {"good-entry": entry([{"tp": 1, "conc-list": [1]}])}
    assert "Did you mean 'good-entry'" in imported(master, "good-entyr")[2]
    assert imported(master)[0] == 0
    assert "--force" in imported(master)[2]


def test_a_cluster_runner_is_imported_and_a_new_image_is_warned_of(imported, tmp_path):
    minimax = {"model": "MiniMaxAI/MiniMax-M3-MXFP8", "framework": "vllm", "runner": "cluster:b200-lab"}
    images = {"same": "vllm/vllm-openai:minimax-m3", "newer": "vllm/vllm-openai:v9"}
    spaces = [{"tp": 8, "conc-list": [8]}]
    assert imported({key: entry(spaces, **minimax, image=image) for key, image in images.items()})[0] == 0
    plan = make_plan(["+exp=imported"], tmp_path)
    [note] = plan.config.notes
    assert note.startswith("newer: its image is vllm/vllm-openai:v9") and images["same"] in note
    assert {point.server.hardware for point in plan.points} == {"b200"}


@pytest.mark.parametrize(
    ("framework", "sizes", "flag", "gpus"),
    [
        ("vllm", {"pp": 2}, "pipeline-parallel-size", 8),
        ("vllm", {"dcp-size": 2}, "decode-context-parallel-size", 4),
        ("vllm", {"pcp-size": 2}, "prefill-context-parallel-size", 8),
        ("sglang", {"dcp-size": 2}, "dcp-size", 4),
    ],
)
def test_pipeline_and_context_parallel_lines(imported, tmp_path, framework, sizes, flag, gpus):
    imported({"one": entry([{"tp": 4, "conc-list": [1]} | sizes], framework=framework)})
    [row] = rows("+exp=imported", config_dir=tmp_path)
    assert (row["flags"][flag], row["gpus"]) == ("2", gpus)


def multinode(*recipes, decode_workers=1, **changes):
    lines = [
        {
            "conc-list": [8],
            "prefill": {"num-worker": 2, "tp": 16, "additional-settings": [f"CONFIG_FILE=recipes/{recipe}"]},
            "decode": {"num-worker": decode_workers, "tp": 8},
        }
        for recipe in recipes
    ]
    return entry(lines, **{"framework": "dynamo-sglang", "multinode": True} | changes)


RECIPE = """
base:
  resources: {prefill_workers: 3, decode_workers: 1}
  dynamo: {hash: abc}
  setup_script: patch.sh
  frontend: {args: {router-mode: kv, http-port: 8000}}
  benchmark: {req_rate: "300", use_chat_template: false, num_prompts_mult: 20}
  backend:
    decode_environment: {KEPT: "1", SGLANG_DG_CACHE_DIR: /configs/cache, DYN_REQUEST_PLANE: nats}
    sglang_config:
      prefill: {tp-size: 4, model-path: /model, disaggregation-bootstrap-port: 1, page-size: 64, seed: 1}
      decode: {tp: 16, data_parallel_size: 16, enable-dp-attention: true, moe-a2a-backend: deepep}
override_unseeded: {backend: {sglang_config: {prefill: {seed: null}}}}
override_half: {backend: {sglang_config: {decode: {data_parallel_size: 8}}}}
zip_override_pages:
  resources: {decode_workers: [2]}
  backend: {sglang_config: {prefill: {page-size: [1, 2]}}}
"""


@pytest.fixture
def srt_slurm(tmp_path):
    (tmp_path / "srt/recipes").mkdir(parents=True)
    (tmp_path / "srt/recipes/r.yaml").write_text(RECIPE)
    return tmp_path / "srt"


def test_workers_flags_and_load_come_from_the_recipes_variant(imported, srt_slurm, tmp_path):
    master = {"split": multinode("r.yaml:override_unseeded", "r.yaml:zip_override_pages[1]")}
    status, out, _ = imported(master, "split", "--recipes", srt_slurm)
    assert status == 0 and "patch.sh" in out and "names no release of Dynamo" in out
    first, second = rows("+exp=imported", config_dir=tmp_path)
    assert [(row["prefill_gpus"], row["decode_gpus"]) for row in (first, second)] == [(12, 16), (12, 32)]
    prefills = [flags_of(row["workers"][0]["argv"]) for row in (first, second)]
    assert [(flags["page-size"], flags.get("seed")) for flags in prefills] == [("64", None), ("2", "1")]
    decode = first["workers"][-1]
    assert (decode["tp"], decode["ep"], decode["dp_attention"], decode["env"]) == (
        16,
        16,
        True,
        {"KEPT": "1"},
    )
    assert flags_of(first["router_argv"]) == {"migration-limit": "0", "router-mode": "kv"}
    assert (first["request_rate"], first["num_requests"], first["chat_template"]) == (300, 160, False)


@pytest.mark.parametrize(
    ("recipe", "framework", "reason"),
    [
        ("r.yaml", "dynamo-sglang", "does not name one variant"),
        ("r.yaml:zip_override_pages[2]", "dynamo-sglang", "no variant number 2"),
        ("r.yaml:override_half", "dynamo-sglang", "8 attention ranks on 16 GPUs"),
        ("r.yaml:base", "dynamo-vllm", "its recipe is for sglang"),
        ("r.yaml:base", "dynamo-trt", "TensorRT-LLM"),
    ],
)
def test_a_recipe_that_cannot_be_followed_is_refused(imported, srt_slurm, recipe, framework, reason):
    status, _, err = imported({"bad": multinode(recipe, framework=framework)}, "bad", "--recipes", srt_slurm)
    assert status == 2 and reason in err


def test_a_missing_recipe_leaves_the_lines_layout_and_a_warning(imported, tmp_path):
    plain = entry([{"tp": 1, "conc-list": [1]}])
    _, out, _ = imported({"a": multinode("gone.yaml", decode_workers=0), "b": plain})
    assert "recipes/gone.yaml was not found" in out and "b cannot be imported: an experiment has one" in out
    [row] = rows("+exp=imported", config_dir=tmp_path)
    assert (row["router"], row["replicas"], row["tp"], row["nodes"]) == ("dynamo", 2, 16, 4)


def agentic(*lines, utilization=1.0, **changes):
    scenarios = {"agentic-coding": [{"dram-utilization": utilization, "search-space": list(lines)}]}
    return entry([], **{"scenarios": scenarios} | changes)


def offloading(backend, **line):
    return {"kv-offloading": "dram", "kv-offload-backend": {"name": backend}, "conc-list": [30]} | line


def test_an_agentic_entry_gives_the_shipped_points(imported, tmp_path):
    shipped = rows("+exp=minimax_m3_agentic", "hardware=b300")
    minimax = {"model": "nvidia/MiniMax-M3-NVFP4", "model-prefix": "minimaxm3", "framework": "vllm"}
    lines = [
        {"tp": 8, "conc-list": [1]},
        {"tp": 4, "conc-list": [1, 5, 10, 15, 20]},
        offloading("vllm-simple", tp=4),
    ]
    lines = [line | {"spec-decoding": "mtp"} for line in lines]
    imported({"one": agentic(*lines, utilization=0.683, runner="b300", image=shipped[0]["image"], **minimax)})
    ids = {row["point_id"] for row in rows("+exp=imported", config_dir=tmp_path)}
    assert ids == {row["point_id"] for row in shipped if row["tp"] != 2}


def test_offload_gets_its_share_of_the_runners_memory_beside_fixed_lengths(imported, tmp_path):
    (tmp_path / "runners.yaml").write_text("hardware: {h200-lab: {available-cpu-dram-mib: 1_000_000}}")
    master = {
        "hicache": agentic(offloading("hicache", tp=4), utilization=0.5),
        "mooncake": agentic(offloading("mooncake", tp=2), framework="vllm"),
        "fixed": entry([{"tp": 1, "conc-list": [1]}]),
    }
    assert imported(master, *master, "--allow-incomplete")[0] == 0
    planned = {row["tp"]: row for row in rows("+exp=imported", config_dir=tmp_path)}
    assert planned[4]["flags"]["hicache-size"] == "65"  # 1,049 GB x 0.5 / 8 GPUs
    assert {tp: row["workload"] for tp, row in planned.items()} == {4: "agentx", 2: "agentx", 1: "inferencex"}
    assert (planned[4]["grid_row"], planned[2]["grid_row"]) == ("h200_agentic_tp4_dram", "h200_agentic_tp2")
    assert "062126-256k" in (tmp_path / "exp/imported.yaml").read_text()


MTP_LINE = {"tp": 8, "conc-list": [8], "spec-decoding": "mtp"}
[UNFOUND] = multinode("gone.yaml")["scenarios"]["fixed-seq-len"][0]["search-space"]


@pytest.mark.parametrize(
    ("changed", "missing"),
    [
        (entry([MTP_LINE]), "speculative decoding"),
        (agentic(MTP_LINE, model="nvidia/MiniMax-M3-NVFP4"), "speculative decoding"),  # ours is for vLLM
        (entry([UNFOUND | {"spec-decoding": "mtp"}]), "speculative decoding"),
        (agentic(offloading("mooncake", tp=2), framework="vllm"), "KV offload to mooncake"),
        (agentic(UNFOUND | offloading("hicache")), "KV offload to hicache"),
    ],
)
def test_an_entry_that_would_lose_its_speculation_or_offload_is_refused(imported, tmp_path, changed, missing):
    status, _, err = imported({"one": changed})
    assert status == 2 and f"no flags are known for its {missing}" in err
    assert not (tmp_path / "exp/imported.yaml").exists()


def test_the_case_of_a_runner_a_framework_or_a_key_does_not_matter(imported, tmp_path):
    imported({"one": entry([{"tp": 1, "conc-list": [1]}], runner="H200-lab", framework="SGLang")}, "ONE")
    [row] = rows("+exp=imported", config_dir=tmp_path)
    assert (row["hardware"], row["engine"]) == ("h200", "sglang")
