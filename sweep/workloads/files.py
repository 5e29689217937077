"""What the workloads that read `load.file` share: its requests, their digest, and how many there are."""

import hashlib
import json
import pickle
from abc import abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sweep.core import json_records
from sweep.core.errors import UsageError
from sweep.core.files import absolute
from sweep.core.json_records import check_size, read_records, refusing_at
from sweep.core.words import counted
from sweep.model.ids import set_fields
from sweep.model.load import Counts
from sweep.workloads.base import DataFile, Run, UserLimit, Workload
from sweep.workloads.lines import AS_IF_ABSENT, BOOKKEEPING, LeftOut

Turns = tuple[tuple[str, str], ...]  # each is a role and its text

_FIRST_FIELDS = ("text", "messages", "output_tokens", "input_tokens", "hash_ids", "at_ms")


class FileWorkload(Workload):
    """Sends each record of `load.file` once at most."""

    @abstractmethod
    def read_file(self, path: Path, run: Run) -> DataFile: ...

    def read(self, run: Run) -> None:
        if not self.file:
            raise UsageError(f"workload={run.workload_name} needs load.file=PATH.")
        with reading(self.file) as path:
            self._data = self.read_file(path, run)

    @property
    def data(self) -> DataFile:
        assert self._data
        return self._data

    @property
    def records(self) -> Any:
        return self.data.records

    def request_counts(self, usual: Counts, exactly: int | None) -> Counts:
        return replace(usual, available=len(self.records))

    def user_limit(self) -> UserLimit | None:
        users = len(self.records)
        return UserLimit(users, f"{self.data.path} holds only {counted(users, 'request')}.")


@dataclass(frozen=True)
class Prompt:
    """One request from a user's file.

    A prompt file gives `text`, or `messages` if they are no more than roles and text. The rest of the request
    is in `fields`, as it was written, and a `prompt` or `messages` there is the one to send. A trace gives no
    text, only the lengths, the ids of the prompt's blocks and the time of arrival.
    """

    text: str | None = None
    messages: Turns = ()
    output_tokens: int | None = None
    input_tokens: int | None = None
    hash_ids: tuple[int, ...] = ()
    at_ms: float | None = None
    fields: dict[str, Any] | None = None

    @property
    def is_chat(self) -> bool:
        return bool(self.messages) or "messages" in (self.fields or ())


class PackedPrompts:
    """Prompts in one buffer of about the file's size. As Python objects they take several times as much."""

    def __init__(self, prompts: Iterable[Prompt]) -> None:
        self._buffer, self._offsets = bytearray(), array("Q", [0])
        for prompt in prompts:
            self._buffer += pickle.dumps(tuple(vars(prompt).values()))
            self._offsets.append(len(self._buffer))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Prompt:
        return Prompt(*pickle.loads(self._buffer[self._offsets[index] : self._offsets[index + 1]]))

    def __iter__(self) -> Iterator[Prompt]:
        return map(self.__getitem__, range(len(self)))


@contextmanager
def reading(name: str) -> Iterator[Path]:
    path = absolute(name)
    try:
        yield path
    except OSError as error:
        raise UsageError(f"Cannot read load.file {error.filename or path}: {error.strerror}.") from None


def read_requests(
    path: Path, read_line: Callable[[Any], tuple[Prompt | None, list[str]]]
) -> tuple[PackedPrompts, list[str]]:
    """Returns the file's requests, and notes on what was left out. `read_line` names the unused keys."""
    check_size(path, [path], json_records.MAX_BYTES)
    left_out = LeftOut()

    def requests() -> Iterator[Prompt]:
        for place, record in read_records(path, json_records.MAX_BYTES):
            with refusing_at(path, place):
                prompt, unused = read_line(record)
                if prompt is None:
                    left_out.count_empty_record()
                    continue
            left_out.keys.update(unused)
            yield prompt

    prompts = PackedPrompts(requests())
    if not prompts:
        raise UsageError(f"{path} holds no requests.")
    return prompts, left_out.notes(str(path))


def digest_of(prompts: Iterable[Prompt]) -> str:
    """Gives what `digest` would give for a list of all the prompts' rows, without making that list."""
    hasher, separator = hashlib.sha256(b"[["), b""
    for prompt in prompts:
        hasher.update(separator + json.dumps(_row(prompt)).encode())
        separator = b", "
    hasher.update(b"]]")
    return hasher.hexdigest()[:16]


def text_turns(messages: list[dict[str, Any]]) -> Turns | None:
    """Returns the roles and their text, or None if the messages hold more than that."""
    turns = []
    for message in messages:
        content = message.get("content")
        if isinstance(content, list) and all(isinstance(part.get("text"), str) for part in content):
            content = "".join(part["text"] for part in content)
        others = [value for key, value in message.items() if key not in ("role", "content")]
        if any(others) or not isinstance(content, str):
            return None
        turns.append((message["role"], content))
    return tuple(turns)


def _row(prompt: Prompt) -> list[Any]:
    """The released ids hash six fields by position. Any later field counts only where it is set."""
    values = dict(vars(prompt))
    if fields := {key: item for key, item in (prompt.fields or {}).items() if key not in BOOKKEEPING}:
        if turns := text_turns(fields.get("messages", [])):
            values["messages"] = turns
            del fields["messages"]
        if all(key in AS_IF_ABSENT and AS_IF_ABSENT[key] == item for key, item in fields.items()):
            fields = {}
    later = set_fields(prompt) | {"fields": sorted(fields.items())}
    kept = [(name, item) for name, item in later.items() if name not in _FIRST_FIELDS and item != []]
    return [*(values[name] for name in _FIRST_FIELDS), *sorted(kept)]
