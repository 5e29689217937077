"""What a server's session reports as it goes. These are all that crosses from a node to the driver."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa


@dataclass(frozen=True)
class Logged:
    text: str


@dataclass(frozen=True)
class Described:
    """Columns that hold for every row of this boot from here on."""

    columns: dict[str, Any]


@dataclass(frozen=True)
class Measured:
    row: dict[str, Any]
    requests: pa.Table | None = None


@dataclass(frozen=True)
class Graded:
    row: dict[str, Any]
    answers: pa.Table | None = None


@dataclass(frozen=True)
class Failed:
    """The boot is over, and nothing that was left on it can be done."""

    status: str
    error: str


Event = Logged | Described | Measured | Graded | Failed


def now() -> datetime:
    return datetime.now(UTC)
