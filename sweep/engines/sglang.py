"""SGLang."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from sweep.engines.base import (
    Dialect,
    Engine,
    Fetch,
    Flags,
    Layout,
    Offload,
    ProfilerTool,
    Rendezvous,
    Role,
    Site,
    Speculation,
    as_count,
    describe_difference,
    size_of,
)

# SGLang 1.0 made both of these changes.
ATTN_DP_SIZE = "attn-dp-size"  # `--attn-dp-size N` replaces `--enable-dp-attention --dp-size N`
MOVED_CLIENT = "moved-client"  # `sglang.benchmark.serving` replaces `sglang.bench_serving`

_EXTERNAL_STORES = ("hicache-storage-backend", "enable-lmcache", "enable-flexkv")

# It reads SGLang's files, because importing SGLang takes many seconds and a nightly build calls
# itself 0.0.0.dev. The version number decides only when the files declare neither setting.
_DIALECT = f"""
import importlib.metadata, importlib.util, pathlib, re
root = pathlib.Path(importlib.util.find_spec("sglang").submodule_search_locations[0])
files = [*root.glob("srt/server_args.py"), *root.glob("srt/arg_groups/fields/*.py")]
source = "".join(file.read_text("utf-8") for file in files)
settings = set(re.findall(r"^    (enable_dp_attention|attn_dp_size): ", source, re.MULTILINE))
if settings:
    is_new = "enable_dp_attention" not in settings
else:
    is_new = not importlib.metadata.version("sglang").startswith("0.")
answer = [{ATTN_DP_SIZE!r}] if is_new else []
if not (root / "bench_serving.py").exists():
    answer.append({MOVED_CLIENT!r})
"""
_PARSER = """
import argparse
from sglang.srt.server_args import ServerArgs
parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)
def parse(words):
    parser.parse_args(["--model-path", *words])
"""


class Sglang(Engine):
    name = "sglang"
    command = ("python3", "-m", "sglang.launch_server", "--model-path")
    aliases: ClassVar = {
        "model": "model-path",
        "tp-size": "tp",
        "tensor-parallel-size": "tp",
        "ep": "ep-size",
        "expert-parallel-size": "ep-size",
        "dp": "dp-size",
        "data-parallel-size": "dp-size",
        "pipeline-parallel-size": "pp-size",
        "enable-hicache": "enable-hierarchical-cache",
        "speculative-draft-model": "speculative-draft-model-path",
    }
    runner_flags = frozenset({"model-path", "host", "port", "nnodes", "node-rank", "dist-init-addr"})
    layout_flag_names = frozenset(
        {"tp", "ep-size", "dp-size", "pp-size", "attn-dp-size", "enable-dp-attention"}
    )
    list_flags = re.compile(
        r"cuda-graph-bs.*|bucket-.*|numa-node|log-requests-target|gc-threshold|custom-weight-loader"
        r"|.*-(graph-tokens|paths|modules|dump-layers|buckets|labels|domains|urls|ops|ids|prefixes)"
    )
    file_flags = ("config", "chat-template", "completion-template")
    defaults: ClassVar = {
        "dtype": "auto",
        "kv-cache-dtype": "auto",
        "moe-runner-backend": "auto",
        "load-format": "auto",
        "schedule-policy": "fcfs",
        "schedule-conservativeness": 1.0,
        "stream-interval": 1,
        "scheduler-recv-interval": 1,
        "tokenizer-worker-num": 1,
    }
    batch_flag = "max-running-requests"
    cache_size_flags = ("mem-fraction-static", "max-total-tokens")
    context_flag = "context-length"
    tokenizer_flag = "tokenizer-path"
    # Its other CUDA files are compiled as it runs, so they come with the commit.
    compiled_sources = ("sgl-kernel/*", "python/sglang/kernels/aot/*", "rust/*", "python/*.rs")
    pin_files = ("python/pyproject.toml",)
    cache_reset_path = "/flush_cache"
    counters: ClassVar = {
        "input_tokens": "sglang:prompt_tokens_total",
        "output_tokens": "sglang:generation_tokens_total",
        "cached_tokens": "sglang:cached_tokens_total",
        "gpu_cached_tokens": 'sglang:cached_tokens_total{cache_source="device"}',
        "cpu_cached_tokens": 'sglang:cached_tokens_total{cache_source="host"}',
        # Older releases add the backend's name, as in `storage_file`.
        "storage_cached_tokens": 'sglang:cached_tokens_total{cache_source="storage*"}',
        "preemptions": "sglang:num_retracted_requests_total",
        "drafts": "sglang:spec_verify_calls_total",
    }
    # Its estimates of FLOPs and bytes are not read. They ignore experts, and charge each token of a batch
    # for all the weights.
    worker_counters: ClassVar = {
        "requests": "sglang:num_requests_total",
        "transfers": "sglang:kv_transfer_total_mb_count",
        "transferred_mib": "sglang:kv_transfer_total_mb_sum",
        "transfer_ms": "sglang:kv_transfer_latency_ms_sum",
        "transfer_failures": "sglang:num_transfer_failed_reqs_total",
        "bootstrap_failures": "sglang:num_bootstrap_failed_reqs_total",
    }
    gauges: ClassVar = {
        "running": "sglang:num_running_reqs",
        "waiting": "sglang:num_queue_reqs",
        "kv_use": "sglang:token_usage",
    }
    # Each rank sends its own part of the KV, so the transfers' sizes and times are not among these.
    repeated_metrics = frozenset(
        {"preemptions", "transfers", "transfer_failures", "bootstrap_failures", "running", "waiting"}
    )
    scheduler_label = "dp_rank"
    capacity_metric = ("sglang:max_total_num_tokens", None)
    capacity_line = re.compile(r"max_total_num_tokens=(\d+)")
    boot_phases: ClassVar = {
        "weights_s": re.compile(r"Load weight end\. elapsed=(\d+\.\d+) s"),
        "graphs_s": re.compile(r"Capture .* end\. .*elapsed=(\d+\.\d+) s"),
    }
    log_rank = re.compile(r"\d\d:\d\d:\d\d[.\d]*( [^\]]*)\]")  # as in `[2026-01-01 12:00:00 DP1 TP1]`
    compile_caches: ClassVar = {
        "SGLANG_CACHE_DIR": "sglang",
        "SGLANG_JIT_CACHE_DIR": "sglang/jit",
        "SGLANG_DG_CACHE_DIR": "deep_gemm",  # SGLang overwrites DeepGEMM's own variable with this one
    }
    parser_program = _PARSER
    dialect_program = _DIALECT

    def translate(self, flags: Flags, dialect: Dialect) -> Flags:
        if ATTN_DP_SIZE not in dialect or not flags.get("enable-dp-attention"):
            return flags
        return {
            "attn-dp-size" if name == "dp-size" else name: value
            for name, value in flags.items()
            if name != "enable-dp-attention"
        }

    def profiler_settings(
        self, tool: ProfilerTool, folder: str, flags: Flags, env: Mapping[str, str]
    ) -> tuple[Flags, dict[str, str]]:
        costly = ("SGLANG_PROFILE_WITH_STACK", "SGLANG_PROFILE_RECORD_SHAPES")
        return {}, {"SGLANG_TORCH_PROFILER_DIR": folder} | {name: env.get(name, "false") for name in costly}

    def admin_key(
        self, flags: Flags, env: Mapping[str, str], spare: str
    ) -> tuple[str | None, dict[str, str]]:
        """SGLang 1.0 lets nobody profile a server that has none. Earlier releases ignore the variable."""
        key = str(flags.get("admin-api-key") or env.get("SGLANG_ADMIN_API_KEY") or spare)
        return key, {"SGLANG_ADMIN_API_KEY": key}

    def profile_request(self, tool: ProfilerTool) -> dict[str, Any]:
        return {"activities": ["CUDA_PROFILER"]} if tool == "nsys" else {}

    def client_command(self, dialect: Dialect) -> tuple[str, ...]:
        module = "sglang.benchmark.serving" if MOVED_CLIENT in dialect else "sglang.bench_serving"
        return ("python3", "-m", module)

    def binds_cpus_itself(
        self, flags: Flags, env: Mapping[str, str], numa_nodes: int, dialect: Dialect
    ) -> bool:
        """SGLang's automatic NUMA binding stays within the CPUs that it is given, so it can be pinned.

        The exceptions are the two settings that name CPUs or NUMA nodes of the whole node.
        """
        by_gpu_index = env.get("SGLANG_SET_CPU_AFFINITY", "").lower() in ("1", "true", "yes", "y", "on")
        return by_gpu_index or flags.get("numa-node") is not None

    def layout_flags(self, layout: Layout) -> Flags:
        if layout.tp % layout.ep:
            raise ValueError(f"SGLang spreads experts within one dp rank, so ep must divide tp ({layout.tp})")
        sizes = {name: size for name, size in (("pp-size", layout.pp), ("dp-size", layout.dp)) if size > 1}
        experts = {"ep-size": layout.ep} if layout.ep > 1 else {}
        attention = {"enable-dp-attention": True, "dp-size": layout.tp} if layout.dp_attention else {}
        return {"tp": layout.tp} | sizes | experts | attention

    def sizes(self, flags: Flags) -> dict[str, Any]:
        tp, ep, pp, dp = (size_of(flags, name) for name in ("tp", "ep-size", "pp-size", "dp-size"))
        if flags.get("moe-a2a-backend", "none") != "none":  # SGLang then raises ep-size to tp
            ep = tp
        ranks = size_of(flags, "attn-dp-size") * (dp if flags.get("enable-dp-attention") else 1)
        if ranks == 1:
            return {"tp": tp, "ep": ep, "pp": pp, "dp": dp}
        if ranks != tp:
            raise ValueError(
                f"its recipe has {ranks} attention ranks on {tp} GPUs, and dp_attention gives {tp}"
            )
        return {"tp": tp, "ep": ep, "pp": pp, "dp_attention": True}

    def batch_limit(self, flags: Flags, layout: Layout) -> int | None:
        """The ranks of DP attention share the flag's value."""
        limit = super().batch_limit(flags, layout)
        return max(limit // layout.tp, 1) if limit and layout.dp_attention else limit

    def role_flags(self, role: Role) -> Flags:
        return {"disaggregation-mode": role}

    def transfer_settings(self, role: Role, site: Site, first_rank: Site) -> tuple[Flags, dict[str, str]]:
        return {"disaggregation-bootstrap-port": first_rank.transfer_port} if role == "prefill" else {}, {}

    def has_prefix_cache(self, flags: Flags) -> bool:
        return not flags.get("disable-radix-cache")

    def offload(self, flags: Flags, layout: Layout) -> Offload | None:
        is_external = any(map(flags.get, _EXTERNAL_STORES)) or flags.get("radix-cache-backend") == "flexkv"
        if not (is_external or flags.get("enable-hierarchical-cache")):
            return None
        # Without a size, SGLang takes a multiple of the GPU's cache, which is not known before the boot.
        return Offload((as_count(flags.get("hicache-size")) or 0) * 10**9, is_external)

    def speculation(self, flags: Flags) -> Speculation | None:
        if not flags.get("speculative-algorithm"):
            return None
        return Speculation(
            int(flags.get("speculative-num-steps", 3)), flags.get("speculative-draft-model-path")
        )

    def fixed_acceptance(self, length: float) -> tuple[Flags, Mapping[str, str]]:
        return {}, {
            "SGLANG_SIMULATE_ACC_LEN": str(length),
            "SGLANG_SIMULATE_ACC_METHOD": "match-expected",
            "SGLANG_SIMULATE_ACC_TOKEN_MODE": "real-draft-token",
        }

    def rank_flags(self, layout: Layout, meeting: Rendezvous) -> Flags:
        if layout.dp > 1:
            raise ValueError("SGLang's dp cannot span nodes. Use replicas or dp_attention")
        address = f"{meeting.address}:{meeting.port}"
        return {"nnodes": meeting.nodes, "node-rank": meeting.rank, "dist-init-addr": address}

    def private_env(self, address: str, scratch: str | None) -> dict[str, str]:
        # By default /health generates a token, which takes a second and moves the server's counters.
        env = {"SGLANG_HOST_IP": address, "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
        # It takes being stopped for a crash, and would hold the GPUs for 5 s more to make these dumps.
        env |= {"SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0", "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0"}
        if scratch:  # torch's TCP store listens on every interface, whatever address it is given
            env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/rendezvous"
        return env

    def version(self, fetch: Fetch) -> str | None:
        return (fetch("/server_info") or {}).get("version")

    def start_settings(self, fetch: Fetch) -> dict[str, Any]:
        info = fetch("/server_info") or {}
        return {
            name: info[name] for name in ("random_seed", "startup_time", "launch_command") if name in info
        }

    def layout_difference(self, planned: Layout, fetch: Fetch, log: str) -> str | None:
        info = fetch("/server_info") or {}
        running = {name: info[name] for name in ("tp_size", "ep_size", "pp_size") if name in info}
        if "dp_size" in info:  # 0.5.23 moves --dp-size into attn_dp_size
            running["dp_size"] = max(info["dp_size"], info.get("attn_dp_size") or 1)
        sizes = {"tp_size": planned.tp, "ep_size": planned.ep, "pp_size": planned.pp}
        return describe_difference(sizes | {"dp_size": planned.dp_ranks}, running)


ENGINE = Sglang()
