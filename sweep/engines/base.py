"""What the runner needs to know about an engine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    ep: int = 1
    dp_attention: bool = False
