"""What the runner needs to know about a router."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from sweep.engines.base import Engine, Fetch, Flags, Layout, Rendezvous, Role, Site

Workers = Sequence[tuple[Role, Site]]


@dataclass(frozen=True)
class Additions:
    """What a planned command gets at launch. `words` is for flags that are given more than once."""

    flags: Flags = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    words: tuple[str, ...] = ()


class Router(ABC):
    name: ClassVar[str]
    command: ClassVar[tuple[str, ...]]
    package: ClassVar[str | None] = None  # None if it runs beside the engine
    no_retries: ClassVar[Flags]  # a retry would hide a failed request inside a slow one
    runner_flags: ClassVar[frozenset[str]]  # chosen when the router starts
    takes_token_ids: ClassVar[bool] = True
    discovery_command: ClassVar[tuple[str, ...]] = ()  # the service through which it finds its workers
    calls_workers_by_http: ClassVar[bool] = True
    late_route: ClassVar[str | None] = None  # one that may still answer 404 when the model is listed
    parser_program: ClassVar[str]  # Python source that defines `parse(words)`, as an engine's does

    @abstractmethod
    def launch(self, site: Site, workers: Workers, discovery: Site | None) -> Additions: ...

    @abstractmethod
    def has_registered(self, roles: Sequence[Role], fetch: Fetch) -> bool:
        """Whether it would send requests to all of its workers. Its /health does not tell."""

    def launch_discovery(self, site: Site) -> Additions:
        return Additions()

    def key_settings(self, role: Role, everyones_flags: Sequence[Flags], key: str) -> Additions:
        """What a process needs in a deployment that spans nodes, where `key` keeps strangers out."""
        return Additions()

    def discovery_lock(self, key: str) -> list[tuple[str, dict[str, Any]]]:
        """The paths and bodies to post to a new discovery service, after which it asks for the key."""
        return []

    # `pins` are the requirements and the packages that a process is installed from.

    def release_problem(self, pins: Sequence[str]) -> str | None:
        """Why these releases should not be given GPUs, and the remedy. An image counts as a pin here."""
        return None

    def release_env(self, pins: Sequence[str], site: Site) -> dict[str, str]:
        """The variables that only some releases read as we mean them."""
        return {}

    # By default a worker is the engine's own server, just as it would be without a router.

    def worker_command(self, engine: Engine) -> tuple[str, ...]:
        return engine.command

    def worker_flags(self, engine: Engine, role: Role) -> Flags:
        return {}

    def worker_parser_program(self, engine: Engine) -> str:
        return engine.parser_program

    def launch_worker(self, engine: Engine, site: Site, discovery: Site | None) -> Additions:
        return Additions({"host": site.host, "port": site.port})

    def reaches_every_node(self, engine: Engine, layout: Layout, nodes: int) -> bool:
        """Whether it sends requests to each node of a worker that spans several, and not just the first."""
        return False

    def rank_flags(self, engine: Engine, layout: Layout, meeting: Rendezvous) -> Flags:
        return engine.rank_flags(layout, meeting)

    def cache_reset_path(self, engine: Engine) -> str:
        return engine.cache_reset_path

    def resets_offloaded_kv(self, engine: Engine) -> bool:
        return True


class NativeRouter(Router):
    """vLLM's router began as a fork of SGLang's, so they share most of their flags."""

    disaggregation_flag: ClassVar[str]
    no_retries: ClassVar = {"disable-retries": True, "disable-circuit-breaker": True}
    runner_flags = frozenset(
        {"host", "port", "prometheus-host", "prometheus-port", "worker-urls", "prefill", "decode"}
    )

    def launch(self, site: Site, workers: Workers, discovery: Site | None) -> Additions:
        flags: Flags = {"host": site.host, "port": site.port}
        flags = {**flags, "prometheus-host": site.host, "prometheus-port": site.port + 1}
        if all(role == "aggregated" for role, _ in workers):
            return Additions({**flags, "worker-urls": [worker.url for _, worker in workers]})
        words = (word for role, worker in workers for word in self.naming(role, worker))
        return Additions({**flags, self.disaggregation_flag: True}, words=tuple(words))

    def naming(self, role: Role, worker: Site) -> tuple[str, ...]:
        """The words that tell it of a prefill or a decode worker."""
        return f"--{role}", worker.url

    def has_registered(self, roles: Sequence[Role], fetch: Fetch) -> bool:
        listed = (fetch("/workers") or {}).get("workers", [])
        return sum(bool(worker.get("is_healthy")) for worker in listed) >= len(roles)
