"""Turns each `ref` of a run into a commit, once, and keeps it when the run is resumed or repeated."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import yaml

from sweep.config.run import Config
from sweep.core.errors import UsageError
from sweep.core.files import CACHE_VARIABLE, cache_dir
from sweep.core.redact import hide_text
from sweep.model import Commit, Server
from sweep.plan.repository import FULL_HASH, Repository

# As in `git checkout`, `A...B` is the merge base of two refs. Without B, it is with the main branch.
MERGE_BASE = "..."
_Key = tuple[str, str]  # a ref, and its source without any login


class Refs:
    """A pin is written `HASH:REF:SOURCE`, as the key `commits` takes it."""

    def __init__(self, config: Config, results_dir: Path) -> None:
        self._config, self._results_dir = config, results_dir
        self._given = _read_pins(config.commits)
        self._repositories: dict[str, Repository] = {}
        self._resolved: dict[_Key, Commit] = {}
        self._kept: list[str] = []

    @property
    def repositories(self) -> list[Repository]:
        return list(self._repositories.values())

    @property
    def notes(self) -> list[str]:
        return [*self._kept, *(note for repository in self.repositories for note in repository.notes)]

    def repository(self, source: str) -> Repository:
        if (name := hide_text(source)) not in self._repositories:
            environ = {CACHE_VARIABLE: self._config.cache_dir} if self._config.cache_dir else os.environ
            self._repositories[name] = Repository(source, cache_dir(environ))
        return self._repositories[name]

    def resolve(self, source: str, ref: str) -> Commit:
        repository = self.repository(source)
        if (key := (ref, repository.name)) not in self._resolved:
            pin = None if self._config.refresh_refs else self._given.get(key) or self._stored.get(key)
            if MERGE_BASE in ref:
                commit = self._merge_base(repository, ref, pin)
            else:
                commit = repository.resolve(ref, pin)
                if pin and key not in self._given and not pin.startswith(ref):
                    self._kept.append(
                        f"This resumed run keeps {ref} at {commit}. "
                        "Add refresh_refs=true to look the ref up again."
                    )
            self._resolved[key] = commit
        return self._resolved[key]

    def pinned(self, server: Server) -> Server:
        """The server with its ref's commit. Its source loses any login, which no node needs."""
        source, ref, engine = server.runtime.source, server.runtime.ref, str(server.engine)
        if not (source and ref):
            return server
        commit, repository = self.resolve(source, ref), self.repository(source)
        if repository.import_root(commit, engine) is None:
            raise UsageError(
                f"{repository.name} has no package {engine} at {commit}, at its root or in python/. "
                f"Set source to a repository of {engine}, or choose its own engine with engine=NAME."
            )
        return replace(server, runtime=replace(server.runtime, source=repository.name, commit=commit))

    def pins(self, *, with_stored: bool = False) -> list[str]:
        """`with_stored` adds those of the folder's earlier runs, which a narrower run must not lose."""
        hashes = {key: commit.hash for key, commit in self._resolved.items()}
        if with_stored and hashes:
            hashes = self._stored | hashes
        return [f"{pin}:{ref}:{source}" for (ref, source), pin in hashes.items() if pin != ref]

    def _merge_base(self, repository: Repository, ref: str, pin: str | None) -> Commit:
        first, _, second = ref.partition(MERGE_BASE)
        commit = self.resolve(repository.name, first)
        target = self.resolve(repository.name, second) if second else None
        # A branch that is given another commit may have been rebased.
        is_moved = self._stored.get((first, repository.name), commit.hash) != commit.hash
        if pin and ((ref, repository.name) in self._given or not is_moved):
            return repository.resolve(pin)
        if base := repository.merge_base(commit, target):
            return base
        raise UsageError(
            f"{first} has no merge base with {second or 'the main branch'} in {repository.name}. "
            "Name the baseline before the other arm, as in +arms.baseline.ref=REF."
        )

    @cached_property
    def _stored(self) -> dict[_Key, str]:
        """What the last run in the results folder used. A rehearsal binds no real run."""
        with suppress(OSError, ValueError, yaml.YAMLError):
            saved = yaml.load((self._results_dir / "config.yaml").read_bytes(), yaml.CSafeLoader)
            if isinstance(saved, dict) and isinstance(saved.get("commits"), list):
                was_simulated = saved["simulate"] or saved["cluster"]["kind"] == "rehearsal"
                if self._config.simulated or not was_simulated:
                    return _read_pins(saved["commits"])
        return {}


def _read_pins(words: tuple[str, ...]) -> dict[_Key, str]:
    pins = {}
    for word in words:
        parts = word.split(":", 2)
        if len(parts) != 3 or not FULL_HASH.fullmatch(parts[0]):
            raise UsageError(f"commits: '{hide_text(word)}' should be HASH:REF:SOURCE, with a full hash.")
        pins[parts[1], hide_text(parts[2])] = parts[0]
    return pins
