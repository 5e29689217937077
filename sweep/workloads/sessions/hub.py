"""Sessions that are a data set on the Hugging Face hub, named as hf://datasets/OWNER/NAME[@REVISION]."""

import re
from pathlib import Path

from sweep.core.errors import UsageError

SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")

_NAME = re.compile(r"hf://datasets/(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w.-]*))?/?", re.ASCII)


def is_on_hub(name: str) -> bool:
    return name.startswith("hf://")


def folder_of(name: str, cache: Path) -> Path:
    """Where the data set is kept. The folder exists only once the download is whole."""
    repository, revision = _parts(name)
    return cache / "sessions" / repository / revision


def download(name: str, cache: Path) -> None:
    from filelock import FileLock
    from huggingface_hub import HfApi, hf_hub_download

    (repository, revision), folder = _parts(name), folder_of(name, cache)
    partial = folder.with_name(f".{folder.name}.partial")  # a second attempt goes on from it
    try:
        with FileLock(f"{partial}.lock"):
            if folder.exists():
                return
            info = HfApi().dataset_info(repository, revision=revision, timeout=30)
            names = [each.rfilename for each in info.siblings or ()]
            files = [file for file in names if file.lower().endswith(SUFFIXES)]
            # Beside JSON Lines, a plain JSON file only describes the data set.
            for file in [file for file in files if ".jsonl" in file.lower()] or files:
                hf_hub_download(repository, file, repo_type="dataset", revision=info.sha, local_dir=partial)
            if files:
                partial.rename(folder)
    except Exception as error:  # the hub's errors share no base class
        reason = " ".join(str(error).split()) or type(error).__name__
        raise UsageError(f"Cannot download {name}: {reason}") from None
    if not files:
        raise UsageError(f"{name} has no JSON or JSON Lines file.")


def _parts(name: str) -> tuple[str, str]:
    if not (parts := _NAME.fullmatch(name)):
        raise UsageError(f"load.file={name} should look like hf://datasets/OWNER/NAME or NAME@REVISION.")
    return parts[1], parts[2] or "main"
