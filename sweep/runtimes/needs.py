"""What a server needs on a node, and the versions of it that one run uses everywhere."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from sweep.engines import get_engine
from sweep.model import Server, digest
from sweep.runtimes.hub import Repository, Snapshot, hub_cache, look_up

ImageKey = tuple[str, str | None]  # an image's name, and the CPU architecture that it is for
SourceKey = tuple[str, str | None, str | None]  # a checkout's path, its engine, and the CPU architecture


@dataclass(frozen=True)
class Pins:
    """What each moving name stands for in one run. The first node to look a name up decides."""

    images: Mapping[ImageKey, str] = field(default_factory=dict)  # -> digest
    revisions: Mapping[str, str] = field(default_factory=dict)  # repository -> commit
    sources: Mapping[SourceKey, str] = field(default_factory=dict)  # -> snapshot
    checked_at: Mapping[ImageKey, float] = field(default_factory=dict)  # when each tag was looked up

    def __or__(self, newer: "Pins") -> "Pins":
        return Pins(**{name: {**ours, **getattr(newer, name)} for name, ours in vars(self).items()})

    def image_of(self, server: Server) -> str | None:
        return self.images.get(image_key(server))

    def snapshot_of(self, repository: Repository, environ: Mapping[str, str]) -> Snapshot:
        """Asks the hub about the pinned commit or, if there is none yet, about the recipe's revision."""
        return look_up(repository, hub_cache(environ), self.revisions.get(str(repository)))


def image_key(server: Server) -> ImageKey:
    return str(server.runtime.image), server.cpu_architecture


def source_key(server: Server) -> SourceKey:
    return str(server.runtime.source), server.engine, server.cpu_architecture


def staging_key(server: Server) -> str:
    """Equal for servers that need the same things."""
    if server.simulated:
        return "stand-in"
    file_flags = get_engine(server.engine).file_flags if server.engine else ()
    files = [*map(server.flags.get, file_flags), server.env.get("PYTHONPATH")]
    needs = (server.runtime.content, server.engine, server.program, server.checkpoints, server.revision)
    return digest(needs, files, server.tokenizer, server.cpu_architecture)


def distinct_needs(servers: Iterable[Server]) -> dict[str, Server]:
    """One worker, router or discovery service for each staging key that these deployments have."""
    return {staging_key(member): member for server in servers for member in server.members}


def repositories(server: Server) -> list[Repository]:
    """The checkpoint, draft model and tokenizer that come from the Hugging Face hub."""
    return [
        Repository(
            name,
            server.revision if name in server.checkpoints[:1] else None,
            tokenizer_only=name not in server.checkpoints,
            token=server.env.get("HF_TOKEN"),
        )
        for name in _names(server)
        if not name.startswith("/")
    ]


def own_paths(server: Server) -> list[str]:
    """The checkpoint, draft model and tokenizer that the user keeps on the nodes."""
    return [name for name in _names(server) if name.startswith("/")]


def _names(server: Server) -> list[str]:
    return (
        [] if server.simulated else list(filter(None, dict.fromkeys([*server.checkpoints, server.tokenizer])))
    )
