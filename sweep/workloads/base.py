"""What planning and measuring ask of a workload.

Planning imports every kind, so these modules leave numpy, pyarrow and tokenizers to `requests` and `sender`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, cast

from pydantic import PrivateAttr

from sweep.core.errors import UsageError
from sweep.model import Point
from sweep.model.load import Counts, Lengths, Load, LoadSettings

if TYPE_CHECKING:
    from sweep.core.tokenizer import Tokenizer
    from sweep.load.sources import RequestSpec
    from sweep.workloads.requests import RequestMaker
    from sweep.workloads.sender import Clients, Sender

Row = dict[str, Any]

_REHEARSAL_ISL, _REHEARSAL_OSL, _REHEARSAL_S = 32, 8, 5.0


@dataclass(frozen=True)
class DataFile:
    """What was read from `load.file`. It travels inside the plan, so nodes need no shared disk."""

    path: str
    digest: str  # by which it counts in an id, so that it can be moved
    records: Any = field(repr=False, compare=False)  # each kind has its own sequence
    notes: tuple[str, ...] = ()  # what is in the file and is not used
    models: tuple[str, ...] = ()  # those that its requests name
    download: Callable[[], None] | None = field(default=None, compare=False)  # set while it is not here


class Run(NamedTuple):
    """What a workload may know of the run that it is read for."""

    workload_name: str
    cache_dir: Path


class UserLimit(NamedTuple):
    """The highest concurrency that a workload can reach."""

    users: int
    reason: str


class Workload(LoadSettings, ABC):
    """A kind of workload. Its fields are its settings, and each is a key under `load`."""

    has_own_text: ClassVar[bool] = False  # in place of random tokens, which a salt could simply replace
    _data: DataFile | None = PrivateAttr(None)
    _is_rehearsed: bool = PrivateAttr(False)

    @abstractmethod
    def requests(self, maker: "RequestMaker") -> Iterator["RequestSpec"]:
        """A point's timed requests. An open-ended point takes as many as it needs."""

    # Planning

    def read(self, run: Run) -> None:
        """Reads `load.file` into `_data`. Planning calls it before anything below."""
        if self.file:
            raise UsageError("load.file needs workload=prompts, workload=trace or workload=sessions.")

    @property
    def data(self) -> DataFile | None:
        return self._data

    def rehearsed(self) -> Self:
        """The same workload, made small enough for a rehearsal."""
        small: dict[str, Any] = {"isl": min(self.isl, _REHEARSAL_ISL), "osl": min(self.osl, _REHEARSAL_OSL)}
        if self.duration_s or self.measure == "steady":
            small["duration_s"] = min(self.duration_s or _REHEARSAL_S, _REHEARSAL_S)
        rehearsed = self.model_copy(update=small)
        rehearsed._is_rehearsed = True
        return rehearsed

    def lengths(self) -> tuple[Lengths | None, Lengths | None]:
        """Those of the prompts and of the replies, or None where `isl` or `osl` does not give them."""
        return None, lengths_of(self.osl, self.output_bounds)

    def cached_tokens(self, load: Load) -> float | None:
        """What an average request adds to the KV cache by its end, if planning can tell."""
        return None

    def request_counts(self, usual: Counts, exactly: int | None) -> Counts:
        """`usual` is what the settings ask for, and `exactly` is the user's own `num_requests`."""
        return usual

    def user_limit(self) -> UserLimit | None:
        return None

    def due_s(self, index: int) -> float | None:
        """When this request is due, if the workload sets its own pace."""
        return None

    @property
    def routes(self) -> set[str]:
        """Whether its requests go to "chat", to "completions" or to both, unless they are token ids."""
        return {self.api}

    def content(self, load: Load, served_name: str | None) -> dict[str, Any]:
        """What the kind adds to a point's id. A setting that is at its default must add nothing."""
        return {"file": self.data.digest} if self.data else {}

    def unused_settings(self) -> dict[str, str]:
        """The keys that do nothing for this workload, each with the reason."""
        return dict.fromkeys(("isl", "input_bounds"), "the file gives the prompts")

    def problems(self, load: Load) -> Iterator[str]:
        """Why this load cannot be measured."""
        yield from ()

    def notes(self) -> Sequence[str]:
        return self.data.notes if self.data else ()

    # Measuring

    def sender(self, point: Point, model: str, tokenizer: "Tokenizer", clients: "Clients") -> "Sender":
        from sweep.workloads.sender import RequestSender

        return RequestSender(point, model, tokenizer, clients)

    def new_tokens(self, point: Point, answered: Sequence[Row], template_tokens: int) -> float:
        """At least so many of these requests' prompt tokens were in no earlier one, so cannot be cache hits.

        `answered` are rows of the request table, and `template_tokens` is what the template adds to each.
        """
        return 0

    # For every kind

    @classmethod
    def like(cls, other: LoadSettings, **changes: Any) -> Self:
        """A workload of this kind, with the common settings of another."""
        common = {name: getattr(other, name) for name in LoadSettings.model_fields}
        return cls.model_construct(**common | changes)

    @classmethod
    def users_settings(cls) -> list[str]:
        """The settings that a user's class adds to those of the bundled class that it extends."""
        bundled = next(base for base in cls.__mro__ if base.__module__.startswith("sweep.workloads."))
        return [name for name in cls.model_fields if name not in cast(type[Workload], bundled).model_fields]


def workload_of(load: Load) -> Workload:
    """The model lies below the kinds, and so knows a load's workload only by its common settings."""
    return cast(Workload, load.settings)


def lengths_of(length: int, multiples: tuple[float, float]) -> Lengths:
    return max(1, int(length * multiples[0])), max(1, int(length * multiples[1]))
