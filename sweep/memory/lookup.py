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
from urllib.parse import quote

from sweep.core.files import cache_dir, hub_cache, write_text
from sweep.memory.checkpoint import Checkpoint

_SWITCH = "SWEEP_PLAN_FROM_HUB"
_WAIT_S, _REQUEST_S = 5, 60
_CONFIG, _QUANTIZATION, _INDEX = "config.json", "hf_quant_config.json", "model.safetensors.index.json"
_ONE_FILE = ("model.safetensors", "pytorch_model.bin")
_SHARD = re.compile(r"model-\d+-of-(\d+)\.safetensors")
_POINTER_BYTES = 1024  # a clone without Git LFS has such a file in each shard's place
_ANSWER_KEPT_S, _SILENCE_KEPT_S = 24 * 3600, 600
_NO_ANSWER = "the hub did not answer in time"


class Checkpoints:
    """Looks each checkpoint up once. The hub has one allowance of time for them all."""

    def __init__(self, asks_hub: bool = True, wait_s: float = _WAIT_S) -> None:
        self._allowance_s = self._wait_s = wait_s if asks_hub else 0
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
        if not looks_up_names():
            return Checkpoint(name, unread=f"{_SWITCH} is 0")
        cached = _in_folder(name, _snapshot(name, revision))
        if cached.file_bytes:
            return cached
        began = time.monotonic()
        has_most_of_the_time = self._wait_s > self._allowance_s / 2
        asked = _on_hub(name, revision, token, self._wait_s, notes_silence=has_most_of_the_time)
        self._wait_s -= time.monotonic() - began
        return cached if asked.unread and not cached.unread else asked


def looks_up_names() -> bool:
    return os.environ.get(_SWITCH) != "0"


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


def _on_hub(
    name: str, revision: str | None, token: str | None, wait_s: float, notes_silence: bool
) -> Checkpoint:
    """Answers are saved, and so for a while is the hub's silence, so that planning stays quick."""
    from huggingface_hub import constants

    answer, silence = _saved(constants.ENDPOINT, name, revision), _saved(constants.ENDPOINT)
    found = Checkpoint(name, unread="it is not in the hub's cache, and the hub was not asked")
    if wait_s <= _WAIT_S and _age_s(silence) < _SILENCE_KEPT_S:
        found = Checkpoint(name, unread=_NO_ANSWER)
    elif wait_s > 0 and not constants.HF_HUB_OFFLINE and _age_s(answer) > _ANSWER_KEPT_S:
        try:
            found = _within(wait_s, lambda: _ask(name, revision, token))
        except TimeoutError:
            found = Checkpoint(name, unread=_NO_ANSWER)
            if notes_silence:
                _save(silence, {})
        if not found.unread:
            _save(answer, vars(found))
            return found
    with suppress(OSError, TypeError, ValueError):
        return Checkpoint(**json.loads(answer.read_bytes()))
    return found


def _saved(*key: str | None) -> Path:
    return cache_dir() / "checkpoints" / f"{sha256(repr(key).encode()).hexdigest()[:16]}.json"


def _save(path: Path, content: Mapping[str, Any]) -> None:
    with suppress(OSError):  # the cache may be read-only
        write_text(path, json.dumps(content), concurrent=True)


def _age_s(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except OSError:
        return float("inf")


def _within(wait_s: float, ask: Callable[[], Checkpoint]) -> Checkpoint:
    """A request's own timeout does not cover looking up the host, so a thread is left behind if need be."""
    answer = Future[Checkpoint]()
    Thread(target=lambda: answer.set_result(ask()), daemon=True).start()
    return answer.result(wait_s)


def _ask(name: str, revision: str | None, token: str | None) -> Checkpoint:
    """The library's own listing keeps trying with no network, and its download moves the cache's ref."""
    from huggingface_hub import constants, errors, hf_hub_url
    from huggingface_hub.utils import (  # type: ignore[attr-defined]
        build_hf_headers,
        get_session,
        hf_raise_for_status,
        validate_repo_id,
    )

    def get(url: str) -> bytes:
        headers = build_hf_headers(token=token)
        response = get_session().get(url, headers=headers, timeout=_REQUEST_S, follow_redirects=True)
        hf_raise_for_status(response)
        return bytes(response.content)

    try:
        validate_repo_id(name)
        tree = get(f"{constants.ENDPOINT}/api/models/{name}/tree/{quote(revision or 'main', safe='')}")
        sizes = {entry["path"]: int(entry["size"]) for entry in json.loads(tree) if entry["type"] == "file"}
        return _checkpoint(name, sizes, lambda file: get(hf_hub_url(name, file, revision=revision)))
    except errors.GatedRepoError:
        return Checkpoint(name, unread="it is gated, and needs HF_TOKEN")
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        return Checkpoint(name, unread="the hub does not have it, or needs HF_TOKEN to show it")
    except Exception:  # the hub's errors share no base class
        return Checkpoint(name, unread="it is not in the hub's cache, and the hub did not give its config")
