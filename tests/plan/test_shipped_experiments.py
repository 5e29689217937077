import json
from collections import defaultdict
from pathlib import Path

import pytest

from sweep.config.compose import Library
from sweep.plan.plan import make_plan
from tests.plan.commands import first, rows

DATA = Path(__file__).parents[1] / "data"
SIZES = {  # points, servers, evals
    "minimax_m3_mtp": (122, 24, 18),
    "minimax_m3": (127, 63, 14),
    "minimax_m3_marlin": (90, 30, 22),
    "minimax_m3_disagg": (9, 6, 2),
    "minimax_m3_prefill_graph": (40, 16, 20),
    "minimax_m3_agentic": (23, 14, 7),
    "quickstart": (3, 1, 0),
    "endpoint": (3, 1, 0),
}
PLACE = ("hardware", "model", "tp", "ep", "dp_attention", "isl", "osl", "chat_template")


@pytest.mark.parametrize("name", Library().options("exp"))
def test_every_shipped_experiment_plans(name):
    plan = make_plan([f"+exp={name}", *(["url=http://127.0.0.1:1"] if name == "endpoint" else [])])
    assert (len(plan.points), len(plan.works), len(plan.evals)) == SIZES[name]
    assert len({point.id for point in plan.points}) == len(plan.points)


@pytest.mark.parametrize("name", ["minimax_m3_mtp", "minimax_m3"])
def test_servers_are_exactly_inferencexs(name):
    by_server = defaultdict(list)
    for row in rows(f"+exp={name}"):
        by_server[row["server_id"]].append(row)
    planned = [
        {key: points[0][key] for key in (*PLACE, "env")}
        | {
            "flags": {flag: v if v is True else json.loads(v) for flag, v in points[0]["flags"].items()},
            "concurrency": [point["concurrency"] for point in points],
            "eval_concurrency": [point["concurrency"] for point in points if point["evals"]],
        }
        for points in by_server.values()
    ]
    expected = [json.loads(line) for line in (DATA / f"{name}.jsonl").read_text().splitlines()]

    def order(server):
        return [server[key] for key in (*PLACE, "concurrency")]

    assert sorted(planned, key=order) == sorted(expected, key=order)


def test_the_inferencex_workload_has_their_lengths_and_request_counts():
    point = make_plan(["+exp=minimax_m3_mtp", "+only.isl=8192", "+only.concurrency=16"]).points[0]
    load = point.load
    assert (load.input_tokens, load.output_tokens) == ((6553, 8192), (819, 1024))
    assert (load.num_requests, load.warmup_requests) == (160, 32)
    assert (load.settings.api, load.settings.prompt_format, load.settings.ignore_eos) == (
        "completions",
        "text",
        True,
    )


def test_marlin_reaches_only_mxfp8_on_blackwell_at_plain_tp():
    planned = rows("+exp=minimax_m3_marlin")
    reached = {
        (r["hardware"], r["precision"], r["ep"], r["arm"]) for r in planned if "moe-backend" in r["flags"]
    }
    assert reached == {("b200", "mxfp8", 1, "marlin"), ("b300", "mxfp8", 1, "marlin")}
    assert len({(row["hardware"], row["precision"], row["ep"]) for row in planned}) == 16
    for row in planned:
        differs = row["precision"] == "mxfp8" and row["hardware"] in ("b200", "b300") and row["ep"] == 1
        assert len(row["arms"]) == (1 if differs else 2)


def test_amd_gets_its_own_image_flag_and_environment():
    amd, hopper = (first("+exp=minimax_m3_marlin", f"hardware={gpu_type}") for gpu_type in ("mi355x", "h200"))
    assert amd["image"] == "vllm/vllm-openai-rocm:minimax-m3"
    assert amd["flags"]["attention-backend"] == "TRITON_ATTN"
    assert amd["env"]["VLLM_USE_BREAKABLE_CUDAGRAPH"] == "0"
    assert hopper["image"] == "vllm/vllm-openai:minimax-m3"
    assert "attention-backend" not in hopper["flags"]


def test_prefill_graph_is_the_five_published_rows_in_two_arms():
    planned = rows("+exp=minimax_m3_prefill_graph", "repeats=1")
    for arm, backend in (("baseline", "disabled"), ("breakable", "breakable")):
        own = [row for row in planned if row["arm"] == arm]
        grid = [(row["dp_attention"], row["concurrency"], row["num_requests"]) for row in own]
        assert grid == [(False, 1, 12), (False, 16, 64), (False, 64, 256), (True, 1, 12), (True, 64, 256)]
        assert own[-1]["evals"] == ["drift", "gsm8k_sglang", "canary", "eos", "image"]
        assert own[-1]["env"] == {"SGLANG_DISABLE_MSA": "1"}
        assert own[-1]["flags"] == {
            "model-path": "nvidia/MiniMax-M3-NVFP4",
            "tp": "4",
            "ep-size": "4",
            "enable-dp-attention": True,
            "dp-size": "4",
            "enable-metrics": True,
            "trust-remote-code": True,
            "context-length": "1048576",
            "reasoning-parser": "auto",
            "tool-call-parser": "auto",
            "cuda-graph-backend-prefill": backend,
        }


def test_floors_follow_the_model_and_the_protocol():
    sglang = make_plan(["+exp=minimax_m3_prefill_graph", "eval=gsm8k_sglang"]).evals[0].eval
    inferencex = make_plan(["+exp=minimax_m3_mtp"]).evals[0].eval
    assert (sglang.floor, sglang.concurrency, inferencex.floor, inferencex.concurrency) == (
        0.84,
        128,
        0.9,
        64,
    )


@pytest.mark.parametrize(
    ("gpu_type", "nodes"),
    [("b200", 1), ("b300", 1), ("gb200", 2), ("gb300", 2), ("h100", 1), ("h200", 1), ("mi355x", 1)],
)
def test_every_gpu_type_takes_tp8(gpu_type, nodes):
    row = first("+exp=minimax_m3_marlin", "model=minimax_m3_mxfp8", f"hardware={gpu_type}")
    assert (row["hardware"], row["gpus"], row["nodes"]) == (gpu_type, 8, nodes)


def test_quickstart_uses_the_cpu_where_no_gpu_is_visible(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    row = first("+exp=quickstart")
    assert (row["hardware"], row["gpus"], row["flags"]["device"]) == ("cpu", 0, "cpu")


def test_a_server_knows_its_nodes_cpu_architecture_where_the_gpu_type_gives_one():
    plan = make_plan(["+exp=minimax_m3_mtp", "hardware=[b200,gb200]"])
    found = {work.server.hardware: work.server.cpu_architecture for work in plan.works}
    assert found == {"b200": None, "gb200": "aarch64"}
