"""What the runner needs to know about an engine."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

Flags = Mapping[str, Any]
Fetch = Callable[[str], Any]  # a path on the server -> its JSON, or None
# The names of the ways in which an installed engine differs from the oldest that we support. Plans are
# written for one with none, and `Engine.translate` rewrites their flags at launch.
Dialect = frozenset[str]
# What a process does in a deployment. An aggregated worker does both prefill and decode.
Role = Literal["aggregated", "prefill", "decode", "router", "discovery"]
ProfilerTool = Literal["torch", "nsys"]
WORKER_ROLES = ("aggregated", "prefill", "decode")

# Libraries that both engines compile kernels with: each one's variable, and its subfolder.
_COMPILE_CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "torch_extensions",
    "TRITON_CACHE_DIR": "triton",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "DG_JIT_CACHE_DIR": "deep_gemm",
    "TILELANG_CACHE_DIR": "tilelang",
    "TVM_FFI_CACHE_DIR": "tvm_ffi",
    "CUTE_DSL_CACHE_DIR": "cute_dsl",
    "HUMMING_CACHE_DIR": "humming",
    "MINFER_FMHA_CACHE_DIR": "minimax/fmha",  # MiniMax's sparse attention for Blackwell
    "MM_SPARSE_ATTN_AOT_CACHE": "minimax/sparse_attention",
    "CUDA_CACHE_PATH": "cuda",
}


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    ep: int = 1
    dp_attention: bool = False
    pp: int = 1
    dp: int = 1

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def dp_ranks(self) -> int:
        return self.tp if self.dp_attention else self.dp

    @property
    def parallelism(self) -> str:
        return "dp_attention" if self.dp_attention else "tp_ep" if self.ep > 1 else "tp"


@dataclass(frozen=True)
class Speculation:
    draft_tokens: int
    draft_model: str | None


@dataclass(frozen=True)
class Offload:
    """Where a server keeps KV besides its GPUs."""

    bytes_per_gpu: int = 0  # of its node's memory; 0 if no flag states it
    is_external: bool = False  # in a store that may outlast the server, and that others may share


@dataclass(frozen=True)
class Rendezvous:
    """Where the ranks of a server that spans nodes meet."""

    rank: int
    nodes: int
    address: str
    port: int


@dataclass(frozen=True)
class Site:
    """Where one process of a deployment runs."""

    host: str  # where it listens for HTTP
    address: str  # its node's address, or loopback if the whole deployment is on that node
    port: int  # the first of the ports that are kept for it
    scratch: str  # a folder that lasts as long as it does

    @property
    def url(self) -> str:
        return f"http://{self.host}:{self.port}"

    @property
    def transfer_port(self) -> int:
        """Where prefill and decode workers agree on KV transfers. vLLM adds its data-parallel rank."""
        return self.port + 64

    @property
    def profile_folder(self) -> str:
        return f"{self.scratch}/profile"

    @property
    def import_mark(self) -> str:
        """The file that shows that a source checkout's snapshot was imported."""
        return f"{self.scratch}/imported"


class Engine(ABC):
    name: ClassVar[str]
    command: ClassVar[tuple[str, ...]]  # the checkpoint follows it
    aliases: ClassVar[Mapping[str, str]] = {}
    runner_flags: ClassVar[frozenset[str]]  # chosen when the server starts
    layout_flag_names: ClassVar[frozenset[str]]
    list_flags: ClassVar[re.Pattern[str]] = re.compile(".*")  # the flags that take several words
    file_flags: ClassVar[tuple[str, ...]] = ()  # those that name a file which changes what the server does
    defaults: ClassVar[Mapping[str, Any]] = {}  # only those that no model, GPU or supported version changes
    batch_flag: ClassVar[str] = ""  # it caps the requests that run at once
    cache_size_flags: ClassVar[tuple[str, ...]] = ()  # those that do nothing but size the KV cache
    context_flag: ClassVar[str]
    context_parallel_flag: ClassVar[str] = ""  # one whose value multiplies the server's GPUs
    tokenizer_flag: ClassVar[str]
    cache_reset_path: ClassVar[str]
    cache_reset_env: ClassVar[Mapping[str, str]] = {}
    offload_reset_query: ClassVar[Mapping[str, str]] = {}  # makes a reset reach the offloaded KV too
    guard_folder: ClassVar[Path | None] = None  # holds the Python modules that `guard_settings` names
    counters: ClassVar[Mapping[str, str]]  # our name -> its name in /metrics, with at most one label
    worker_counters: ClassVar[Mapping[str, str]] = {}  # likewise, for shares, KV transfers and estimates
    gauges: ClassVar[Mapping[str, str]] = {}  # likewise, for `running`, `waiting` and `kv_use`
    start_gauges: ClassVar[Mapping[str, str]] = {}  # likewise, for those that hold the time of its start
    # Our names of those that every rank of one scheduler reports, and the label that tells schedulers apart.
    repeated_metrics: ClassVar[frozenset[str]] = frozenset()
    scheduler_label: ClassVar[str] = ""
    # The tokens in one scheduler's KV cache: a metric, its label if that has the number, and a log's line.
    capacity_metric: ClassVar[tuple[str, str | None] | None] = None
    capacity_line: ClassVar[re.Pattern[str] | None] = None
    # A boot's column -> finds its seconds in the log. `log_rank` finds the rank of such a line.
    boot_phases: ClassVar[Mapping[str, re.Pattern[str]]] = {}
    log_rank: ClassVar[re.Pattern[str]] = re.compile(r"pid=(\d+)")
    compile_caches: ClassVar[Mapping[str, str]]  # the engine's own cache variables -> their subfolders
    # These two are about running a commit. The paths are from the root of the engine's repository.
    compiled_sources: ClassVar[tuple[str, ...]] = ()  # patterns for the files that its build compiles
    pin_files: ClassVar[
        tuple[str, ...]
    ] = ()  # those that pin its dependencies; {device} is cuda, rocm or cpu
    # The two programs below are Python source, which runs inside the engine's runtime.
    parser_program: ClassVar[str]  # defines `parse(words)` for the words that follow `command`
    dialect_program: ClassVar[str | None] = None  # defines `answer`, the list of the dialect's changes

    @property
    def wheel_index(self) -> str | None:
        """Where each commit of its main branch has a wheel."""
        return None

    def canonical(self, name: str, value: Any) -> tuple[str, Any]:
        """One spelling for each flag, so that a later setting replaces an earlier one."""
        head, dot, rest = name.lstrip("-").partition(".")
        head = head.replace("_", "-")
        return self.aliases.get(head, head) + dot + rest, value

    def words(self, name: str, value: Any) -> list[str]:
        if isinstance(value, bool):
            return [f"--{name}"] if value else []
        return [f"--{name}", *map(as_word, value if isinstance(value, list) else [value])]

    def flag_words(self, flags: Flags) -> list[str]:
        return [word for name, value in flags.items() for word in self.words(name, value)]

    def translate(self, flags: Flags, dialect: Dialect) -> Flags:
        """The flags that have the same effect in a version of the engine that speaks `dialect`."""
        return flags

    def compile_cache_env(self, folder: str) -> dict[str, str]:
        """The variables that keep all of the engine's compiled kernels under `folder`."""
        return {name: f"{folder}/{part}" for name, part in {**_COMPILE_CACHES, **self.compile_caches}.items()}

    def offload(self, flags: Flags, layout: Layout) -> Offload | None:
        """None if all of the server's KV stays on its GPUs."""
        return None

    def without_defaults(self, flags: Flags) -> Flags:
        """The flags that change anything. Beside a config file, even a default may."""
        if "config" in flags:
            return flags
        usual = {name: as_word(value) for name, value in self.defaults.items()}
        return {name: value for name, value in flags.items() if as_word(value) != usual.get(name)}

    def batch_limit(self, flags: Flags, layout: Layout) -> int | None:
        """The most requests that each data-parallel rank runs at once, if a flag says."""
        return as_count(flags.get(self.batch_flag))

    def context(self, flags: Flags) -> int | None:
        return as_count(flags.get(self.context_flag))

    def sizes(self, flags: Flags) -> dict[str, Any]:
        """The layout that someone else's flags give, in the keys of a grid row. Raises ValueError if none."""
        raise ValueError(f"the layout cannot be read from {self.name}'s flags")

    def role_flags(self, role: Role) -> Flags:
        """The flags that make a server a prefill or a decode worker."""
        raise ValueError(f"{self.name} cannot run prefill and decode apart")

    def transfer_settings(self, role: Role, site: Site, first_rank: Site) -> tuple[Flags, dict[str, str]]:
        """The flags and variables that say where a worker is reached for KV transfers."""
        return {}, {}

    def guard_settings(self, env: Mapping[str, str]) -> tuple[Flags, dict[str, str]]:
        """The flags and variables with which other nodes reach only the routes that a router needs."""
        return {}, {}

    def profiler_settings(
        self, tool: ProfilerTool, folder: str, flags: Flags, env: Mapping[str, str]
    ) -> tuple[Flags, dict[str, str]]:
        """The flags and variables with which /start_profile works, and writes into `folder`.

        It records no Python calls unless the recipe's `flags` or `env` ask for them. They slow the CPU so
        much that the GPU waits where it otherwise would not.
        """
        return {}, {}

    def admin_key(
        self, flags: Flags, env: Mapping[str, str], spare: str
    ) -> tuple[str | None, dict[str, str]]:
        """The key that /start_profile asks for, if any, and the variables that make it so.

        It is `spare` unless the user has chosen one.
        """
        return None, {}

    def profile_request(self, tool: ProfilerTool) -> dict[str, Any]:
        """The body of /start_profile."""
        return {}

    @abstractmethod
    def layout_flags(self, layout: Layout) -> Flags:
        """Raises ValueError for a layout that the engine does not have."""

    @abstractmethod
    def client_command(self, dialect: Dialect) -> tuple[str, ...]:
        """Starts the engine's own load generator."""

    @abstractmethod
    def binds_cpus_itself(
        self, flags: Flags, env: Mapping[str, str], numa_nodes: int, dialect: Dialect
    ) -> bool:
        """Whether the server must start unpinned, because the engine chooses its workers' CPUs.

        `numa_nodes` is the number of NUMA nodes that the server's GPUs are attached to.
        """

    @abstractmethod
    def has_prefix_cache(self, flags: Flags) -> bool: ...

    @abstractmethod
    def speculation(self, flags: Flags) -> Speculation | None: ...

    @abstractmethod
    def fixed_acceptance(self, length: float) -> tuple[Flags, Mapping[str, str]]:
        """The flags and environment that prescribe an acceptance length."""

    @abstractmethod
    def rank_flags(self, layout: Layout, meeting: Rendezvous) -> Flags:
        """Raises ValueError for a layout that cannot span nodes."""

    @abstractmethod
    def private_env(self, address: str, scratch: str | None) -> dict[str, str]:
        """Keeps the engine on `address` and its telemetry off. One-node servers get a `scratch` folder."""

    @abstractmethod
    def version(self, fetch: Fetch) -> str | None: ...

    def start_settings(self, fetch: Fetch) -> dict[str, Any]:
        """Settings of the running server that are chosen anew each time it starts."""
        return {}

    @abstractmethod
    def layout_difference(self, planned: Layout, fetch: Fetch, log: str) -> str | None:
        """How the running server's layout differs from the plan, if it says so anywhere."""


def as_word(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def as_mapping(value: Any) -> dict[str, Any] | None:
    """A JSON flag's value, whether it was written as YAML or typed as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = json.loads(value)
    return value if isinstance(value, dict) else None


def as_count(value: Any) -> int | None:
    """Both engines read `8k` as 8,000 and `8K` as 8,192. None if the value is no count."""
    size = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d+)?)([kKmMgGtT]?)", str(value))
    if not size:
        return None
    number, suffix = size.groups()
    power = ["", "k", "m", "g", "t"].index(suffix.lower())
    return int(float(number) * (1024 if suffix.isupper() else 1000) ** power)


def size_of(flags: Flags, name: str) -> int:
    if not (text := str(flags.get(name, 1))).isdecimal() or not int(text):
        raise ValueError(f"its recipe's {name} should be a whole number above 0, not {text}")
    return int(text)


def describe_difference(planned: Mapping[str, int], running: Mapping[str, int]) -> str | None:
    wrong = [
        f"{name} is {value}, not {planned[name]}" for name, value in running.items() if value != planned[name]
    ]
    return "; ".join(wrong) or None
