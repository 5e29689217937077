"""vLLM."""

import os
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from pathlib import Path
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
    as_mapping,
    describe_difference,
    size_of,
)

AUTO_NUMA_BIND = "auto-numa-bind"  # it binds each worker to its GPU's NUMA node without being asked

# These connectors keep no KV from one request to the next.
_TRANSFER_CONNECTOR = re.compile(r"(Nixl\w*|Mooncake(Pull)?|MoRIIO|P2pNccl|\w+Bench|HiSparse)Connector")
# These keep it in the server's own memory, and obey a reset. Each has its default budget in bytes.
_OFFLOAD_CONNECTORS = {"OffloadingConnector": 0, "SimpleCPUOffloadConnector": 8 * 2**30}

# It reads vLLM's files, as importing vLLM takes many seconds, and then makes vLLM's own checks of the node.
_DIALECT = f"""
import ctypes, importlib.util, os, pathlib, shutil
root = pathlib.Path(importlib.util.find_spec("vllm").submodule_search_locations[0])
def has_the_default_memory_policy():
    mode, libnuma = ctypes.c_int(), ctypes.CDLL("libnuma.so.1")
    return libnuma.get_mempolicy(ctypes.byref(mode), None, 0, None, 0) == 0 and mode.value == 0
binds = (
    "numa_bind: bool | None = None" in (root / "config/parallel.py").read_text("utf-8")
    and shutil.which("numactl")
    and len(os.sched_getaffinity(0)) == os.cpu_count()
    and has_the_default_memory_policy()
)
answer = [{AUTO_NUMA_BIND!r}] if binds else []
"""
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
    defaults: ClassVar = {
        "dtype": "auto",
        "kv-cache-dtype": "auto",
        "mamba-cache-dtype": "auto",
        "mamba-ssm-cache-dtype": "auto",
        "moe-backend": "auto",
        "linear-backend": "auto",
        "load-format": "auto",
        "enforce-eager": False,
        "enable-dbo": False,
        "enable-eplb": False,
        "disable-custom-all-reduce": False,
        "language-model-only": False,
        "scheduling-policy": "fcfs",
        "performance-mode": "balanced",
        "optimization-level": 2,
        "stream-interval": 1,
        "decode-context-parallel-size": 1,
        "long-prefill-token-threshold": 0,
        "cpu-offload-gb": 0,
    }
    batch_flag = "max-num-seqs"
    cache_size_flags = ("gpu-memory-utilization", "kv-cache-memory-bytes", "num-gpu-blocks-override")
    context_flag = "max-model-len"
    context_parallel_flag = "prefill-context-parallel-size"  # decode context parallelism reuses tp's GPUs
    tokenizer_flag = "tokenizer"
    cache_reset_path = "/reset_prefix_cache"
    cache_reset_env: ClassVar = {"VLLM_SERVER_DEV_MODE": "1"}
    offload_reset_query: ClassVar = {"reset_external": "true"}
    start_gauges: ClassVar = {"counters": "vllm:prompt_tokens_created"}
    compiled_sources = ("csrc/*", "cmake/*", "CMakeLists.txt", "rust/*")
    pin_files = ("requirements/common.txt", "requirements/{device}.txt")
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
        "transfer_s": "vllm:nixl_xfer_time_seconds_sum",
        "transfer_failures": "vllm:nixl_num_failed_transfers_total",
        # These move only with --enable-mfu-metrics. Each data-parallel rank counts for one of its GPUs.
        "flops": "vllm:estimated_flops_per_gpu_total",
        "read_bytes": "vllm:estimated_read_bytes_per_gpu_total",
        "written_bytes": "vllm:estimated_write_bytes_per_gpu_total",
    }
    gauges: ClassVar = {
        "running": "vllm:num_requests_running",
        "waiting": "vllm:num_requests_waiting",
        "kv_use": "vllm:kv_cache_usage_perc",
    }
    scheduler_label = "engine"
    capacity_metric = ("vllm:cache_config_info", "kv_cache_size_tokens")
    capacity_line = re.compile(r"KV cache size: (\d[\d,]*) tokens")
    boot_phases: ClassVar = {
        "weights_s": re.compile(r"Model loading took .* and (\d+\.\d+) seconds"),
        "compile_s": re.compile(r"init engine .*\(compilation: (\d+\.\d+) s"),
        "graphs_s": re.compile(r"Graph capturing finished in (\d+) secs"),
    }
    compile_caches: ClassVar = {"VLLM_CACHE_ROOT": "vllm"}
    parser_program = _PARSER
    dialect_program = _DIALECT

    @property
    def wheel_index(self) -> str:
        return os.environ.get("SWEEP_VLLM_WHEELS") or "https://wheels.vllm.ai"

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

    def sizes(self, flags: Flags) -> dict[str, Any]:
        tp, pp, dp = (size_of(flags, f"{kind}-parallel-size") for kind in ("tensor", "pipeline", "data"))
        ep = tp * dp if flags.get("enable-expert-parallel") else 1
        if tp == 1 and dp > 1:
            return {"tp": dp, "ep": ep, "pp": pp, "dp_attention": True}
        return {"tp": tp, "ep": ep, "pp": pp, "dp": dp}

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

    def profiler_settings(
        self, tool: ProfilerTool, folder: str, flags: Flags, env: Mapping[str, str]
    ) -> tuple[Flags, dict[str, str]]:
        wishes = as_mapping(flags.get("profiler-config")) or {}
        if tool == "nsys":  # Nsight Systems follows spawned workers better than forked ones
            required, added = {"profiler-config.profiler": "cuda"}, {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
        else:
            wishes = {"torch_profiler_with_stack": False} | wishes
            required = {"profiler-config.profiler": "torch", "profiler-config.torch_profiler_dir": folder}
            added = {}
        # vLLM drops a flag's JSON if the flag is also given with dots, so the recipe's is given again.
        dotted = {f"profiler-config.{name}": value for name, value in wishes.items()}
        return {name: flags.get(name, value) for name, value in dotted.items()} | required, added

    def client_command(self, dialect: Dialect) -> tuple[str, ...]:
        return ("vllm", "bench", "serve")

    def binds_cpus_itself(
        self, flags: Flags, env: Mapping[str, str], numa_nodes: int, dialect: Dialect
    ) -> bool:
        """vLLM binds each worker to its GPU's NUMA node, but only if it starts with every CPU.

        When it is pinned, it skips the automatic binding, and `--numa-bind` fails. On one NUMA
        node our own pinning has the same effect, and it also keeps neighbouring servers apart.
        """
        if flags.get("numa-bind") is False:
            return False
        if any(map(flags.get, ("numa-bind", "numa-bind-nodes", "numa-bind-cpus"))):
            return True
        spawns_its_workers = (
            env.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn") == "spawn"
            and flags.get("distributed-executor-backend", "mp") in ("mp", "uni")
            and flags.get("data-parallel-backend", "mp") == "mp"
        )
        return (
            numa_nodes > 1 and AUTO_NUMA_BIND in dialect and spawns_its_workers and "device-ids" not in flags
        )

    def has_prefix_cache(self, flags: Flags) -> bool:
        """A connector finds its offloaded KV even when the GPU's prefix cache is off."""
        return flags.get("enable-prefix-caching") is not False or self.offload(flags, Layout()) is not None

    def offload(self, flags: Flags, layout: Layout) -> Offload | None:
        gpus = layout.gpus // layout.dp_ranks  # each data-parallel rank takes the whole budget
        tiers = [
            _tier(name, settings, gpus)
            for name, settings in _connectors(_transfer_config(flags))
            if not _TRANSFER_CONNECTOR.fullmatch(name)
        ]
        if not tiers:
            return None
        return Offload(sum(tier.bytes_per_gpu for tier in tiers), any(tier.is_external for tier in tiers))

    def speculation(self, flags: Flags) -> Speculation | None:
        config = json_flag(flags, "speculative-config")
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


def json_flag(flags: Flags, flag: str) -> dict[str, Any]:
    """A JSON flag's value, with the keys that are given apart, as in `--flag.key.inner 1`."""
    whole = deepcopy(as_mapping(flags.get(flag))) or {}
    for name, value in flags.items():
        head, *keys = name.split(".")
        if head != flag or not keys:
            continue
        inner = whole
        for key in keys[:-1]:
            inner[key] = as_mapping(inner.get(key)) or {}
            inner = inner[key]
        inner[keys[-1]] = value
    return whole


def _transfer_config(flags: Flags) -> dict[str, Any]:
    """`--kv-offloading-size`, which is in GiB, replaces the connector."""
    config, gib = json_flag(flags, "kv-transfer-config"), flags.get("kv-offloading-size")
    if gib is None:
        return config
    if flags.get("kv-offloading-backend") == "lmcache":
        return {"kv_connector": "LMCacheMPConnector"}
    settings = as_mapping(config.get("kv_connector_extra_config")) or {}
    settings = settings | {"cpu_bytes_to_use": f"{gib}G"}
    return {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": settings}


def _connectors(config: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each connector's name and settings."""
    name, settings = config.get("kv_connector"), as_mapping(config.get("kv_connector_extra_config")) or {}
    if name == "MultiConnector":
        for inner in settings.get("connectors", ()):
            yield from _connectors(as_mapping(inner) or {})
    elif name:
        yield str(name), settings


def _tier(connector: str, settings: Mapping[str, Any], gpus: int) -> Offload:
    """Any connector but vLLM's own may use a store, and several answer a reset without making one."""
    if connector not in _OFFLOAD_CONNECTORS:
        return Offload(is_external=True)
    budget = as_count(settings.get("cpu_bytes_to_use")) or _OFFLOAD_CONNECTORS[connector]
    per_gpu = as_count(settings.get("cpu_bytes_to_use_per_rank")) or budget // gpus
    return Offload(per_gpu, is_external=bool(settings.get("secondary_tiers")))


ENGINE = Vllm()
