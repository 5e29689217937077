"""InferenceX and srt-slurm change their formats often, so a key that we do not know is no fault of a file."""

from collections.abc import Collection
from typing import Any

from msgspec import Struct


def unknown_format(evidence: str) -> ValueError:
    return ValueError(f"{evidence}, so its format is unknown to this version of the importer")


def require_known_keys(content: Any, kind: type[Struct], where: str, harmless: Collection[str] = ()) -> None:
    """An unknown key may change the server, so it is refused. `harmless` keys are known, and not read."""
    for key in content if isinstance(content, dict) else ():
        if key not in kind.__struct_encode_fields__ and key not in harmless:
            raise unknown_format(f"{where} has the key {key}")
