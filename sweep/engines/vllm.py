"""vLLM."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from sweep.engines.base import (
    Dialect,
    Engine,
    Fetch,
    Flags,
    Layout,
    ProfilerTool,
    Rendezvous,
    Role,
    Site,
    Speculation,
    as_mapping,
    describe_difference,
)

_PARSER = """
from vllm import platforms
if platforms.current_platform.is_unspecified():  # without a GPU, the parser cannot work out its defaults
    from vllm.platforms.cpu import CpuPlatform
    platforms.current_platform = CpuPlatform()
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = FlexibleArgumentParser()
ServeSubcommand().subparser_init(parser.add_subparsers())
def parse(words):
    parser.parse_args(["serve", *words])
"""


class Vllm(Engine):
    name = "vllm"
    command = ("vllm", "serve")
    aliases: ClassVar = {
        "tp": "tensor-parallel-size",
        "dp": "data-parallel-size",
        "pp": "pipeline-parallel-size",
        "ep": "enable-expert-parallel",
    }
    runner_flags = frozenset({"model", "host", "port", "nnodes", "node-rank", "master-addr", "master-port"})
    layout_flag_names = frozenset(aliases.values())
    list_flags = re.compile(
        r"served-model-name|api-key|allowed-.*|collect-detailed-traces|numa-bind-.*|kv-cache-dtype-skip-layers"
        r"|.*-(sizes|modules|patterns|processors|params|names|buckets|ids)"
    )
    file_flags = ("config", "chat-template", "tool-parser-plugin", "reasoning-parser-plugin")
    context_flag = "max-model-len"
    context_parallel_flag = "prefill-context-parallel-size"  # decode context parallelism reuses tp's GPUs
    tokenizer_flag = "tokenizer"
    cache_reset_path = "/reset_prefix_cache"
    cache_reset_env: ClassVar = {"VLLM_SERVER_DEV_MODE": "1"}
    start_gauges: ClassVar = {"counters": "vllm:prompt_tokens_created"}
    guard_folder = Path(__file__).with_name("vllm_guard")
    counters: ClassVar = {
        "input_tokens": "vllm:prompt_tokens_total",
        "output_tokens": "vllm:generation_tokens_total",
        "gpu_cached_tokens": 'vllm:prompt_tokens_by_source_total{source="local_cache_hit"}',
        "cpu_cached_tokens": 'vllm:prompt_tokens_by_source_total{source="external_kv_transfer"}',
        # Older releases have only these, which count a waiting request's hits at each attempt to schedule it.
        "looked_up_gpu_cached_tokens": "vllm:prefix_cache_hits_total",
        "looked_up_cpu_cached_tokens": "vllm:external_prefix_cache_hits_total",
        "preemptions": "vllm:num_preemptions_total",
        "drafts": "vllm:spec_decode_num_drafts_total",
        "accepted_tokens": "vllm:spec_decode_num_accepted_tokens_total",
    }
    worker_counters: ClassVar = {
        "requests": "vllm:request_success_total",
        "computed_tokens": 'vllm:prompt_tokens_by_source_total{source="local_compute"}',
        "transfers": "vllm:nixl_bytes_transferred_count",
        "transferred_bytes": "vllm:nixl_bytes_transferred_sum",
        "transfer_failures": "vllm:nixl_num_failed_transfers_total",
    }
    gauges: ClassVar = {
        "running": "vllm:num_requests_running",
        "waiting": "vllm:num_requests_waiting",
        "kv_use": "vllm:kv_cache_usage_perc",
    }
    compile_caches: ClassVar = {"VLLM_CACHE_ROOT": "vllm"}
    parser_program = _PARSER

    def canonical(self, name: str, value: Any) -> tuple[str, Any]:
        name, value = super().canonical(name, value)
        if name == "pcp":
            return self.context_parallel_flag, value
        if name.startswith("no-") and isinstance(value, bool | None):
            return name.removeprefix("no-"), None if value is None else not value
        return name, value

    def words(self, name: str, value: Any) -> list[str]:
        if isinstance(value, bool) and "." in name:
            return [f"--{name}", str(value).lower()]  # a key of a JSON flag always takes a value
        return [f"--no-{name}"] if value is False else super().words(name, value)

    def layout_flags(self, layout: Layout) -> Flags:
        if layout.ep not in (1, width := layout.tp * layout.dp):
            raise ValueError(f"vLLM spreads experts over all of a server's GPUs, so ep must be 1 or {width}")
        flags = {"tensor-parallel-size": 1 if layout.dp_attention else layout.tp}
        if layout.dp_attention or layout.dp > 1:
            flags["data-parallel-size"] = layout.dp_ranks
        if layout.pp > 1:
            flags["pipeline-parallel-size"] = layout.pp
        return flags | ({"enable-expert-parallel": True} if layout.ep > 1 else {})

    def role_flags(self, role: Role) -> Flags:
        kv_role = "kv_producer" if role == "prefill" else "kv_consumer"
        return {"kv-transfer-config": {"kv_connector": "NixlConnector", "kv_role": kv_role}}

    def transfer_settings(self, role: Role, site: Site, first_rank: Site) -> tuple[Flags, dict[str, str]]:
        channel = {"HOST": site.address, "PORT": str(site.transfer_port)} if role != "aggregated" else {}
        return {}, {f"VLLM_NIXL_SIDE_CHANNEL_{name}": value for name, value in channel.items()}

    def guard_settings(self, env: Mapping[str, str]) -> tuple[Flags, dict[str, str]]:
        if env.get("VLLM_USE_RUST_FRONTEND", "0") != "0":  # it takes no middleware, so the routes have to go
            return {}, {"VLLM_SERVER_DEV_MODE": "0"}
        return {"middleware": "sweep_guard.ControlFromThisNodeOnly"}, {}

    def profiler_settings(self, tool: ProfilerTool, folder: str) -> tuple[Flags, dict[str, str]]:
        if tool == "nsys":  # Nsight Systems follows spawned workers better than forked ones
            return {"profiler-config.profiler": "cuda"}, {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
        return {"profiler-config.profiler": "torch", "profiler-config.torch_profiler_dir": folder}, {}

    def client_command(self, dialect: Dialect) -> tuple[str, ...]:
        return ("vllm", "bench", "serve")

    def binds_cpus_itself(self, flags: Flags, env: Mapping[str, str], numa_nodes: int) -> bool:
        """vLLM binds each worker to its GPU's NUMA node, but only if it starts with every CPU.

        When it is pinned, it skips the automatic binding, and `--numa-bind` fails. On one NUMA
        node our own pinning has the same effect, and it also keeps neighbouring servers apart.
        """
        if flags.get("numa-bind") is False:
            return False
        return numa_nodes > 1 or any(map(flags.get, ("numa-bind", "numa-bind-nodes", "numa-bind-cpus")))

    def has_prefix_cache(self, flags: Flags) -> bool:
        return flags.get("enable-prefix-caching") is not False

    def cache_reset_query(self, flags: Flags) -> Mapping[str, str]:
        has_connector = any(name.startswith(("kv-transfer-config", "kv-offloading-size")) for name in flags)
        return {"reset_external": "true"} if has_connector else {}

    def speculation(self, flags: Flags) -> Speculation | None:
        config = as_mapping(flags.get("speculative-config")) or {}
        prefix = "speculative-config."
        config = config | {
            name.removeprefix(prefix): flags[name] for name in flags if name.startswith(prefix)
        }
        if not config:
            return None
        draft_model = config.get("model")
        return Speculation(
            int(config.get("num_speculative_tokens", 1)), None if draft_model == "ngram" else draft_model
        )

    def fixed_acceptance(self, length: float) -> tuple[Flags, Mapping[str, str]]:
        return {
            "speculative-config.rejection_sample_method": "synthetic",
            "speculative-config.synthetic_acceptance_length": length,
        }, {}

    def rank_flags(self, layout: Layout, meeting: Rendezvous) -> Flags:
        headless = {"headless": True} if meeting.rank else {}
        local, is_rank_split = divmod(layout.dp_ranks, meeting.nodes)
        if is_rank_split:  # vLLM then works the data-parallel ranks out from the node's rank
            return {
                "nnodes": meeting.nodes,
                "node-rank": meeting.rank,
                "master-addr": meeting.address,
                "master-port": meeting.port,
                **({"data-parallel-rpc-port": meeting.port + 1} if layout.dp_ranks > 1 else {}),
                **headless,
            }
        # On the first node, a start rank would switch vLLM to its hybrid load balancing.
        start = {"data-parallel-start-rank": meeting.rank * local} if meeting.rank else {}
        return {
            "data-parallel-size-local": local,
            "data-parallel-address": meeting.address,
            "data-parallel-rpc-port": meeting.port,
            **start,
            **headless,
        }

    def private_env(self, address: str, scratch: str | None) -> dict[str, str]:
        return {"VLLM_HOST_IP": address, "VLLM_NO_USAGE_STATS": "1"}

    def version(self, fetch: Fetch) -> str | None:
        return (fetch("/version") or {}).get("version")

    def layout_difference(self, planned: Layout, fetch: Fetch, log: str) -> str | None:
        # /server_info exists only in dev mode, but every boot logs its config.
        config = re.search(r"LLM engine .* tensor_parallel_size=(\d+), pipeline_parallel_size=(\d+)", log)
        if not config:
            return None
        return describe_difference(
            {
                "tensor_parallel_size": 1 if planned.dp_attention else planned.tp,
                "pipeline_parallel_size": planned.pp,
            },
            {"tensor_parallel_size": int(config[1]), "pipeline_parallel_size": int(config[2])},
        )


ENGINE = Vllm()
