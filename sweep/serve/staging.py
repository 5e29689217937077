"""Everything that a server needs on a node, made ready before any GPU is taken."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from pathlib import Path

from sweep.errors import Failure
from sweep.load.tokenizer import Tokenizer
from sweep.plan.values import Server, digest
from sweep.serve.runtimes import stage_runtime
from sweep.serve.runtimes.base import Installed
from sweep.serve.weights import stage_checkpoint


@dataclass(frozen=True)
class Staged:
    installed: Installed
    tokenizer: Path | None = None  # None for the stand-in's toy one
    folders: tuple[str, ...] = ()  # what a container has to see
    hub_cache: str | None = None


def staging_key(server: Server) -> str:
    """Equal for servers that need the same things."""
    needs = (server.runtime.content, server.engine, server.argv[:3], server.checkpoints, server.revision)
    return "stand-in" if server.simulated else digest(needs, server.tokenizer)


def stage(server: Server, environ: Mapping[str, str]) -> Generator[str, None, Staged]:
    """Yields lines of progress."""
    try:
        installed = yield from stage_runtime(server, environ)
        if server.simulated:
            return Staged(installed)
        token = server.env.get("HF_TOKEN")
        folders: dict[str, Path] = {}
        for name in (*server.checkpoints, server.tokenizer):
            revision = server.revision if name == server.checkpoints[0] else None
            only = name not in server.checkpoints
            if name not in folders:
                folders[name] = yield from stage_checkpoint(name, revision, tokenizer_only=only, token=token)
    except OSError as error:
        raise Failure("setup_failed", str(error)) from None
    Tokenizer.from_folder(folders[server.tokenizer])  # better to learn now that it does not load
    # A snapshot is CACHE/models--NAME/snapshots/COMMIT, and its files are links out of it.
    hub_cache = next(
        (str(folder.parents[2]) for name, folder in folders.items() if not name.startswith("/")), None
    )
    own = [str(folder) for name, folder in folders.items() if name.startswith("/")]
    return Staged(
        installed, folders[server.tokenizer], (*own, *([hub_cache] if hub_cache else [])), hub_cache
    )
