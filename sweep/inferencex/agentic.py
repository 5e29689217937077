"""What an agentic entry of InferenceX leaves to its launch scripts: the traces, and the KV offload."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sweep.config.library import read_yaml
from sweep.inferencex.entries import Line, MasterEntry

_TRACES = "hf://datasets/semianalysisai/cc-traces-weka-"
_USUAL_TRACES = "062126"
_FULL_CONTEXT_MODELS = ("dsv4", "glm5.2", "minimaxm3", "kimik3")  # the others replay a cut of 256k tokens
_MAX_DRAM_MIB = 2_861_022  # 3 TB


def session_load(entry: MasterEntry, environment: dict[str, Any]) -> dict[str, Any]:
    """The load settings that differ from the agentx workload's. `environment` is that of their client."""
    is_cut = not (entry.model_prefix or "").startswith(_FULL_CONTEXT_MODELS)
    loader = str(environment.get("WEKA_LOADER_OVERRIDE", _USUAL_TRACES + "_256k" * is_cut))
    traces = loader.removeprefix("semianalysis_cc_traces_weka_").replace("_", "-")
    load: dict[str, Any] = {} if traces == _USUAL_TRACES else {"file": _TRACES + traces}
    if str(environment.get("AIPERF_HTTP_X_DYNAMO_SESSION_ID_FROM_CORRELATION_ID")).lower() == "true":
        load["session_headers"] = ["X-Correlation-ID", "X-Dynamo-Session-ID"]
    if failures := environment.get("AIPERF_LIVE_FAILED_REQUEST_THRESHOLD"):
        load["max_failed_fraction"] = float(failures)
    return load


def dram_budget(entry: MasterEntry, line: Line, folders: Sequence[Path]) -> tuple[dict[str, int], str]:
    """The first worker's share of a node's DRAM, under the names that recipes use for it, and a note."""
    [workers, *_] = line.space.roles.values()
    node = _node(entry.runner, folders)
    note = "" if node else f"configs/runners.yaml does not list {entry.runner}, so it is taken to have 3 TB."
    gpus_per_node = node.get("gpus-per-node", 8)
    gpus = min(workers.tp * workers.pp * workers.pcp_size, gpus_per_node)
    node_bytes = min(node.get("available-cpu-dram-mib", _MAX_DRAM_MIB), _MAX_DRAM_MIB) * 2**20
    total = int(node_bytes * line.dram_utilization * gpus / gpus_per_node / 1e9)
    in_gb = {"total-gb": total, "per-gpu-gb": total // gpus}
    return in_gb | {"total-bytes": total * 10**9, "per-gpu-bytes": total * 10**9 // gpus}, note


def offload_settings(entry: MasterEntry, line: Line, folders: Sequence[Path]) -> tuple[dict[str, Any], str]:
    """The `args` and `env` that give a server its share of the node's DRAM if known, and a note."""
    backend = line.space.kv_offload_backend.name if line.space.kv_offload_backend else None
    shares, note = dram_budget(entry, line, folders)
    budget = shares["total-gb"]
    match entry.engine, backend:
        case "vllm", "vllm-simple":
            extra = {"lazy_offload": True, "cpu_bytes_to_use": budget * 2**30}  # GiB, as in their launcher
            connector = {"kv_connector": "SimpleCPUOffloadConnector", "kv_role": "kv_both"}
            args: dict[str, Any] = {"kv-transfer-config": connector | {"kv_connector_extra_config": extra}}
            return {"args": args, "env": {"VLLM_USE_SIMPLE_KV_OFFLOAD": 1}}, note
        case "vllm", "native":
            return {"args": {"kv-offloading-backend": "native", "kv-offloading-size": budget}}, note
        case "sglang", "hicache":
            note += " Each GPU gets an equal share of the DRAM. A model with several KV pools needs less."
            args = {"enable-hierarchical-cache": True, "hicache-size": shares["per-gpu-gb"]}
            return {"args": args}, note.strip()
    return {}, ""


def _node(runner: str, folders: Sequence[Path]) -> dict[str, int]:
    files = [file for folder in folders if (file := folder / "runners.yaml").is_file()]
    runners = read_yaml(files[0]) if files else {}
    cluster = runners.get("clusters", {}).get(runner.removeprefix("cluster:"))
    node = cluster or runners.get("hardware", {}).get(runner, {})
    return {name: int(node[name]) for name in ("available-cpu-dram-mib", "gpus-per-node") if name in node}
