"""A server as it is planned: its command, its environment, and where its engine comes from."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, Literal

from sweep.core.command_line import split_at_flags
from sweep.core.redact import hide_argv, hide_text, hide_values
from sweep.core.words import commit_label, short_hash
from sweep.engines import get_engine
from sweep.engines.base import WORKER_ROLES, Flags, Layout, Offload, ProfilerTool, Role
from sweep.engines.routers import get_router
from sweep.engines.routers.base import Router
from sweep.memory.fit import Fit
from sweep.model.ids import digest, set_fields

RuntimeKind = Literal["host", "venv", "container", "docker", "podman", "enroot"]
Spread = Literal["by_worker", "by_role"]
_LAYOUT_COLUMNS = ("tp", "ep", "pp", "dp", "dp_attention")


@dataclass(frozen=True)
class Commit:
    """A commit of an engine's repository."""

    hash: str
    subject: str
    dirty: bool = False  # it is checked out, and the checkout has uncommitted changes

    @property
    def short(self) -> str:
        return short_hash(self.hash)

    def columns(self) -> dict[str, Any]:
        return {"engine_commit": self.hash, "engine_subject": self.subject, "engine_dirty": self.dirty}

    def __str__(self) -> str:
        return commit_label(self.hash, self.subject, self.dirty)


@dataclass(frozen=True)
class Runtime:
    """Where an engine comes from: the node itself, a Python environment, or a container image."""

    kind: RuntimeKind = "host"
    image: str | None = None
    requirements: tuple[str, ...] = ()
    bare_requirements: tuple[str, ...] = ()
    skip_packages: tuple[str, ...] = ()
    source: str | None = None
    mounts: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()  # laid over any kind of runtime, without their dependencies
    ref: str | None = field(default=None, compare=False)  # of `source`, as it was written
    commit: Commit | None = None  # what `ref` stands for in this run

    @property
    def in_container(self) -> bool:
        return self.kind not in ("host", "venv")

    @property
    def pins(self) -> tuple[str, ...]:
        """All that is installed from a package index. `packages` come first, as they hide the others."""
        return *self.packages, *self.bare_requirements, *self.requirements

    @cached_property
    def content(self) -> dict[str, Any]:
        """The settings that count towards an id.

        The image counts, but not the tool that runs it. A commit counts, but not the ref that named it.
        """
        counted = set_fields(replace(self, kind="host", options=(), ref=None))
        return dict(hide_values(counted | {"commit": self.commit.hash} if self.commit else counted))


@dataclass(frozen=True)
class EngineFile:
    """A file that a flag names, as it was when the run was planned."""

    flag: str
    path: str
    digest: str
    changed_at: float


@dataclass(frozen=True)
class Server:
    """One server to boot or, if `url` is set, one that is already running.

    Its command is `program`, then `checkpoint`, then `flags`. Flags are keyed by the engine's canonical name,
    without dashes. `spellings` says how to write those that have to keep the user's own spelling.

    Behind a router it is a deployment of several `members`, each a server itself: the workers, then the
    router, then any discovery service. Its `gpus` and `nodes` count them all, and its command is the last
    worker's, which makes output tokens. A server without a router is its own only member.

    `flags`, `argv`, `env` and `api_key` can hold secrets. Print and store only the `shown_` properties.
    Ids leave secrets out, so servers of one plan that differ only in a secret are numbered by `twin`.
    """

    model: str
    tokenizer: str
    served_name: str | None = None
    engine: str | None = None
    precision: str | None = None
    hardware: str | None = None
    cpu_architecture: str | None = None  # of the GPU type's nodes, if its file says; no part of any id
    layout: Layout | None = None
    gpus: int | None = None
    nodes: int = 1
    gpus_per_node: int = 0  # of the GPU type; no part of any id
    spread: Spread | None = None  # which of its workers may not share a node
    role: Role = "aggregated"
    router: str | None = None
    own_members: tuple["Server", ...] = field(default=(), repr=False)
    program: tuple[str, ...] = field(default=(), repr=False)
    checkpoint: str | None = None  # a hub name or a folder, as is `draft_checkpoint`
    flags: Flags = field(default_factory=dict, repr=False)
    spellings: dict[str, str] = field(default_factory=dict, repr=False)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    runtime: Runtime = Runtime()
    repeat: int = 0
    simulated: bool = False
    draft_checkpoint: str | None = None
    revision: str | None = None
    context: int | None = None
    prefix_cache: bool = False
    speculative: bool = False
    fixed_acceptance_length: float | None = None
    url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    api_key_env: str | None = None  # the variable that `api_key` was read from
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # which a gateway may need
    axes: tuple[tuple[str, str], ...] = ()  # (axis, value) labels; no part of any id
    files: tuple[EngineFile, ...] = ()
    twin: int = 0
    profiler: ProfilerTool | None = None
    fit: Fit = field(default=Fit(), compare=False, repr=False)  # a deployment has its last worker's

    @property
    def members(self) -> tuple["Server", ...]:
        return self.own_members or (self,)

    @property
    def workers(self) -> list["Server"]:
        return [member for member in self.members if member.is_worker]

    @property
    def is_worker(self) -> bool:
        return self.role in WORKER_ROLES

    @property
    def decoders(self) -> list["Server"]:
        """The workers that write the replies."""
        return [worker for worker in self.workers if worker.role != "prefill"]

    @property
    def routed_by(self) -> Router | None:
        return get_router(self.router, str(self.engine)) if self.router else None

    @cached_property
    def offload(self) -> Offload | None:
        """Where this worker keeps KV besides its GPUs. An endpoint's is not known."""
        if self.url or not (self.is_worker and self.engine and self.layout):
            return None
        return get_engine(self.engine).offload(self.flags, self.layout)

    @property
    def shares_its_cache(self) -> bool:
        """Whether its cache may hold prompts that this boot was never sent."""
        return bool(self.url) or any(worker.offload and worker.offload.is_external for worker in self.workers)

    def at_commit(self, commit: Commit) -> "Server":
        """The same server at another commit of its source. It must have been planned with a ref."""
        members = tuple(member.at_commit(commit) for member in self.own_members)
        runtime = replace(self.runtime, ref=commit.hash, commit=commit) if self.runtime.ref else self.runtime
        return replace(self, runtime=runtime, own_members=members)

    def without_commit(self) -> "Server":
        """One process, on the installed engine over which its commit is laid."""
        runtime = replace(self.runtime, source=None, ref=None, commit=None)
        return replace(self, runtime=runtime, own_members=())

    def command(self, extra_flags: Flags) -> tuple[str, ...]:
        """The command with more flags, such as the port. One that is already there is replaced."""
        words = [self._words(name, value) for name, value in {**self.flags, **extra_flags}.items()]
        return (*self.program, *self.checkpoints[:1], *chain(*words))

    def _words(self, flag: str, value: Any) -> list[str]:
        return get_engine(str(self.engine)).words(self.spellings.get(flag, flag), value)

    @cached_property
    def argv(self) -> tuple[str, ...]:
        """The command as planned. It lacks the flags that are chosen at launch."""
        return self.command({})

    @property
    def checkpoints(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.checkpoint, self.draft_checkpoint)))

    @cached_property
    def shown_argv(self) -> list[str]:
        return hide_argv(self.argv)

    @property
    def shown_flags(self) -> dict[str, list[str]]:
        """The words that each flag adds to the command. A flag that is switched off may add none."""
        return {name: hide_argv(self._words(name, value)) for name, value in self.flags.items()}

    @cached_property
    def shown_env(self) -> dict[str, str]:
        return dict(hide_values(self.env))

    @property
    def file_digests(self) -> dict[str, str]:
        return {file.flag: file.digest for file in self.files}

    @cached_property
    def recipe_id(self) -> str:
        """Identifies the server's command, environment, runtime and GPU type. All repeats share it.

        It hashes the command's words, not `flags`, because `8` and `"8"` give the same command, and because
        `program` can hold flags too. The order of the flags makes no difference.
        """
        flags = sorted("\0".join(words).removeprefix("--") for words in split_at_flags(self.shown_argv))
        endpoint = self.url and (hide_text(self.url), self.served_name, self.tokenizer, self.gpus)
        usual = (flags, self.shown_env, self.runtime.content, self.hardware, self.simulated, endpoint)
        members = [(member.role, member.recipe_id) for member in self.own_members]
        unusual = (self.file_digests, self.twin, members, self.profiler, self.spread)
        return digest(*usual, *filter(None, unusual))

    def has_the_values_of(self, other: "Server") -> bool:
        """Unlike `recipe_id`, this compares their secrets too."""
        ours, theirs = (
            [(sorted(split_at_flags(member.argv)), member.env, member.runtime) for member in server.members]
            for server in (self, other)
        )
        return ours == theirs

    @cached_property
    def id(self) -> str:
        return digest(self.recipe_id, self.repeat)

    def columns(self) -> dict[str, Any]:
        return {
            "server_id": self.id,
            "recipe_id": self.recipe_id,
            "repeat": self.repeat,
            "model": self.model,
            "precision": self.precision,
            "hardware": self.hardware,
            "engine": self.engine,
            **self._deployment_columns,
            "axes": dict(self.axes),
            "gpus": self.gpus,
            "nodes": self.nodes,
            "spread_workers": self.spread,
            "speculative": self.speculative,
            "fixed_acceptance_length": self.fixed_acceptance_length,
            "argv": self.shown_argv,
            "env": self.shown_env,
            "files": self.file_digests,
            "image": self.runtime.image,
            "requirements": hide_argv(self.runtime.requirements),
            "source": self.runtime.source,
            **({"ref": self.runtime.ref, **self.runtime.commit.columns()} if self.runtime.commit else {}),
            "simulated": self.simulated,
        }

    @cached_property
    def _deployment_columns(self) -> dict[str, Any]:
        """Prefill and decode workers have no one layout, so theirs are only in `workers`."""
        workers, is_split = [] if self.url else self.workers, self.role != "aggregated"
        router = next((member for member in self.members if member.role == "router"), None)
        return {
            **_layout_columns(None if is_split else self.layout),
            "replicas": None if is_split else len(workers) or None,
            **{
                f"{role}_gpus": sum(w.gpus or 0 for w in workers if w.role == role) if is_split else None
                for role in ("prefill", "decode")
            },
            "workers": [
                {"role": w.role, "gpus": w.gpus, "nodes": w.nodes, **_layout_columns(w.layout)}
                | {"argv": w.shown_argv, "env": w.shown_env, "image": w.runtime.image}
                for w in workers
            ],
            "router": self.router,
            "router_argv": router and router.shown_argv,
            "router_env": router and router.shown_env,
        }


def _layout_columns(layout: Layout | None) -> dict[str, Any]:
    return {name: getattr(layout, name, None) for name in _LAYOUT_COLUMNS}
