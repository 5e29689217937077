"""Checkpoints and tokenizers: a folder of the user's, or a download into the Hugging Face cache."""

import json
from collections.abc import Generator
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Any

from sweep.errors import Failure
from sweep.load.tokenizer import FILES as TOKENIZER_FILES
from sweep.paths import cache_dir
from sweep.plan.values import digest

_OTHER_FORMATS = [
    "onnx/*",
    "original/*",
    "runs/*",
    "*.onnx",
    "*.gguf",
    "*.h5",
    "*.msgpack",
    "*.ot",
    "*.tflite",
]
_PROGRESS_S = 5


def stage_checkpoint(
    name: str, revision: str | None = None, *, tokenizer_only: bool = False, token: str | None = None
) -> Generator[str, None, Path]:
    """Yields lines of progress, and returns the folder. One that is already whole needs no network."""
    if name.startswith("/"):
        if not Path(name).exists():
            raise Failure("setup_failed", f"There is no folder {name}.")
        return Path(name).parent if Path(name).is_file() else Path(name)
    from huggingface_hub import constants

    receipt = cache_dir() / "downloads" / digest(name, revision, tokenizer_only, constants.HF_HUB_CACHE)
    if receipt.exists():
        folder, *files = json.loads(receipt.read_text())
        if all(Path(folder, file).exists() for file in files):
            return Path(folder)
    try:
        folder = yield from _download({"repo_id": name, "revision": revision, "token": token}, tokenizer_only)
    except Exception as error:  # the hub's errors share no base class
        what = "the tokenizer of " if tokenizer_only else ""
        raise Failure(
            "setup_failed", f"Cannot get {what}{name}: {' '.join(str(error).split())[:400]}"
        ) from None
    receipt.parent.mkdir(parents=True, exist_ok=True)
    files = [str(path.relative_to(folder)) for path in Path(folder).rglob("*")]
    partial = receipt.with_suffix(f".{id(files)}")
    partial.write_text(json.dumps([str(folder), *files]))
    partial.replace(receipt)
    return Path(folder)


def _download(request: dict[str, Any], tokenizer_only: bool) -> Generator[str, None, str]:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import DryRunError
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    disable_progress_bars()
    if tokenizer_only:
        return str(snapshot_download(**request, allow_patterns=list(TOKENIZER_FILES)))
    try:
        files = snapshot_download(**request, ignore_patterns=_OTHER_FORMATS, dry_run=True)
    except DryRunError:  # offline: what the user put in the cache will do
        return str(snapshot_download(**request, local_files_only=True, allow_patterns=["config.json"]))
    if any(file.filename.endswith(".safetensors") for file in files):
        files = [file for file in files if not file.filename.endswith((".bin", ".pth"))]
    missing = [file for file in files if file.will_download]
    done: Future[str] = Future()

    def download() -> None:
        try:
            done.set_result(snapshot_download(**request, allow_patterns=[file.filename for file in files]))
        except Exception as error:
            done.set_exception(error)

    Thread(target=download, daemon=True).start()
    total_gb = sum(file.file_size or 0 for file in missing) / 1e9
    if missing:
        yield f"Downloading {request['repo_id']}: {total_gb:.2f} GB in {len(missing)} files."
    while True:
        try:
            return done.result(timeout=_PROGRESS_S)
        except TimeoutError:
            if done.done():
                raise
            arrived = sum(file.file_size or 0 for file in missing if Path(file.local_path).exists())
            yield f"  {request['repo_id']}: {arrived / 1e9:.2f} of {total_gb:.2f} GB"
