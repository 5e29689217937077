"""Finds a checkpoint's config and the size of its weights, in a folder, the hub's cache or the hub."""

import json
import os
import re
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from threading import Thread
from typing import Any

from sweep.core.files import cache_dir, hub_cache, write_text
from sweep.memory.checkpoint import Checkpoint

_SWITCH = "SWEEP_PLAN_FROM_HUB"
_WAIT_S = 5
_CONFIG, _QUANTIZATION, _INDEX = "config.json", "hf_quant_config.json", "model.safetensors.index.json"
_ONE_FILE = ("model.safetensors", "pytorch_model.bin")
_SHARD = re.compile(r"model-\d+-of-(\d+)\.safetensors")
_POINTER_BYTES = 1024  # a clone without Git LFS has such a file in each shard's place
_ANSWER_KEPT_S, _REFUSAL_KEPT_S = 24 * 3600, 600


class Checkpoints:
    """Looks each checkpoint up once. The hub has one allowance of time for them all."""

    def __init__(self, asks_hub: bool = True, wait_s: float = _WAIT_S) -> None:
        self._wait_s = wait_s if asks_hub else 0
        self._found: dict[tuple[str, str | None, float | None], Checkpoint] = {}

    def find(
        self,
        name: str,
        revision: str | None = None,
        token: str | None = None,
        weights_gb: float | None = None,
    ) -> Checkpoint:
        """`name` is a hub name or a folder's whole path. If nothing is found, `unread` says why.

        No weights are downloaded. `weights_gb` is taken for their size if the checkpoint does not give it.
        """
        key = (name, revision, weights_gb)
        if key not in self._found:
            found = (
                _in_folder(name, Path(name)) if name.startswith("/") else self._named(name, revision, token)
            )
            if weights_gb and not (found.file_bytes or found.index_bytes):
                found = replace(found, index_bytes=round(weights_gb * 1e9))
            self._found[key] = found
        return self._found[key]

    def _named(self, name: str, revision: str | None, token: str | None) -> Checkpoint:
        if os.environ.get(_SWITCH) == "0":
            return Checkpoint(name, unread=f"{_SWITCH} is 0")
        cached = _in_folder(name, _snapshot(name, revision))
        if cached.file_bytes:
            return cached
        began = time.monotonic()
        asked = _on_hub(name, revision, token, self._wait_s)
        self._wait_s -= time.monotonic() - began
        return cached if asked.unread and not cached.unread else asked


def _snapshot(name: str, revision: str | None) -> Path:
    repository, commit = hub_cache(os.environ) / f"models--{name.replace('/', '--')}", revision or "main"
    with suppress(OSError, ValueError):
        commit = (repository / "refs" / str(commit)).read_text().strip()
    return repository / "snapshots" / str(commit)


def _in_folder(name: str, folder: Path) -> Checkpoint:
    try:
        sizes = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
    except (OSError, ValueError):
        return Checkpoint(name, unread="this machine cannot read its folder")
    try:
        return _checkpoint(name, sizes, lambda file: (folder / file).read_bytes())
    except OSError as error:
        return Checkpoint(name, unread=f"its files cannot be read ({error.strerror})")


def _checkpoint(name: str, sizes: Mapping[str, int], read: Callable[[str], bytes]) -> Checkpoint:
    def content(file: str) -> dict[str, Any]:
        with suppress(ValueError, RecursionError):
            if file in sizes and isinstance(value := json.loads(read(file)), dict):
                return value
        return {}

    if not (config := content(_CONFIG)):
        return Checkpoint(name, unread=f"it has no {_CONFIG} that can be read")
    if "quantization_config" not in config and (settings := content(_QUANTIZATION).get("quantization")):
        config["quantization_config"] = settings
    # An index can be tens of MB, and is not needed if the names show that all the shards are there.
    numbered = {file: int(found[1]) for file in sizes if (found := _SHARD.fullmatch(file))}
    if set(numbered.values()) == {len(numbered)} and (file_bytes := _bytes_of(numbered, sizes)):
        return Checkpoint(name, config, file_bytes)
    index, shards, stated = content(_INDEX), [file for file in _ONE_FILE if file in sizes][:1], None
    with suppress(AttributeError, LookupError, TypeError):
        shards = list(set(index["weight_map"].values()))
    with suppress(LookupError, OverflowError, TypeError, ValueError):
        stated = max(int(index["metadata"]["total_size"]), 0)
    return Checkpoint(name, config, _bytes_of(shards, sizes) or None, stated or None)


def _bytes_of(shards: Collection[str], sizes: Mapping[str, int]) -> int:
    """0 unless every one of them is there."""
    is_whole = all(sizes.get(shard, 0) > _POINTER_BYTES for shard in shards)
    return sum(sizes[shard] for shard in shards) if is_whole else 0


def _on_hub(name: str, revision: str | None, token: str | None, wait_s: float) -> Checkpoint:
    """Answers are saved, and so for a while is the lack of one, so that planning stays quick."""
    from huggingface_hub import constants

    key = sha256(repr((constants.ENDPOINT, name, revision)).encode()).hexdigest()[:16]
    answer = cache_dir() / "checkpoints" / f"{key}.json"
    refusal = answer.with_suffix(".refused" if token or os.environ.get("HF_TOKEN") else ".anonymous")
    is_due = _age_s(answer) > _ANSWER_KEPT_S and _age_s(refusal) > _REFUSAL_KEPT_S
    if is_due and wait_s > 0 and not constants.HF_HUB_OFFLINE:
        found = _within(wait_s, name, lambda: _ask(name, revision, token, wait_s))
        with suppress(OSError):  # the cache may be read-only
            write_text(refusal if found.unread else answer, json.dumps(vars(found)), concurrent=True)
        if not found.unread or not answer.exists():
            return found
    for path in (answer, refusal):
        with suppress(OSError, TypeError, ValueError):
            return Checkpoint(**json.loads(path.read_bytes()))
    return Checkpoint(name, unread="it is not in the hub's cache, and the hub was not asked")


def _age_s(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except OSError:
        return float("inf")


def _within(wait_s: float, name: str, ask: Callable[[], Checkpoint]) -> Checkpoint:
    """A request's own timeout does not cover looking up the host, so a thread is left behind if need be."""
    answer = Future[Checkpoint]()
    Thread(target=lambda: answer.set_result(ask()), daemon=True).start()
    try:
        return answer.result(wait_s)
    except TimeoutError:
        return Checkpoint(name, unread="the hub did not answer in time")


def _ask(name: str, revision: str | None, token: str | None, wait_s: float) -> Checkpoint:
    from huggingface_hub import HfApi, RepoFile, errors, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    def read(file: str) -> bytes:
        # A download would put a snapshot with no weights in the hub's cache, and move its ref there.
        url, headers = hf_hub_url(name, file, revision=revision), build_hf_headers(token=token)
        response = get_session().get(url, headers=headers, timeout=wait_s, follow_redirects=True)
        hf_raise_for_status(response)
        return bytes(response.content)

    try:
        entries = HfApi(token=token).list_repo_tree(name, revision=revision)
        return _checkpoint(
            name, {each.path: each.size for each in entries if isinstance(each, RepoFile)}, read
        )
    except errors.GatedRepoError:
        return Checkpoint(name, unread="it is gated, and needs HF_TOKEN")
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        return Checkpoint(name, unread="the hub does not have it, or needs HF_TOKEN to show it")
    except Exception:  # the hub's errors share no base class
        return Checkpoint(name, unread="it is not in the hub's cache, and the hub did not give its config")
