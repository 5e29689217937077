"""The keys that the user wrote, on the command line or in an experiment file of their own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sweep.config.compose import Library
from sweep.config.library import read_yaml
from sweep.core.paths import BUNDLED_CONF


@dataclass(frozen=True)
class Written:
    """Each dotted key with its value. Bundled files are left out, as they are made to be overridden."""

    typed: dict[str, Any] = field(default_factory=dict)
    in_file: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def find(cls, overrides: Sequence[str], library: Library, experiment: str | None) -> "Written":
        pairs = (override.lstrip("+").partition("=") for override in overrides)
        typed = {key.removesuffix("[]"): value for key, _, value in pairs}
        path = library.find(f"exp/{experiment}")
        if path is None or path.resolve().is_relative_to(BUNDLED_CONF.resolve()):
            return cls(typed)
        return cls(typed, dict(leaves(read_yaml(path))))

    def is_typed(self, key: str) -> bool:
        return _overlaps(key, self.typed)

    def __contains__(self, key: str) -> bool:
        return self.is_typed(key) or _overlaps(key, self.in_file)


def leaves(block: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in block.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{name}.")
        elif value != {}:
            yield f"{prefix}{name}", value


def _overlaps(key: str, written: Mapping[str, Any]) -> bool:
    """Whether the key was written, or a part of it, or a whole mapping that may hold it."""
    return any(
        f"{other}.".startswith(f"{key}.") or (key.startswith(f"{other}.") and str(value).startswith("{"))
        for other, value in written.items()
    )
