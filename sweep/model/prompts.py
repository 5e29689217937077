"""The requests of a user's file, as they are planned."""

import pickle
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, overload

from sweep.model.sessions import PackedSessions

Turns = tuple[tuple[str, str], ...]  # each is a role and its text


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


class PackedPrompts(Sequence[Prompt]):
    """Prompts in one buffer of about the file's size. As Python objects they take several times as much."""

    def __init__(self, prompts: Iterable[Prompt]) -> None:
        self._buffer, self._offsets = bytearray(), array("Q", [0])
        for prompt in prompts:
            self._buffer += pickle.dumps(tuple(vars(prompt).values()))
            self._offsets.append(len(self._buffer))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> list[Prompt]: ...
    def __getitem__(self, index: int | slice) -> Prompt | list[Prompt]:
        place = range(len(self))[index]
        if isinstance(place, range):
            return [self[each] for each in place]
        return Prompt(*pickle.loads(self._buffer[self._offsets[place] : self._offsets[place + 1]]))


@dataclass(frozen=True)
class PromptFile:
    """A user's file, read while planning. It travels inside the plan, so nodes need no shared disk."""

    kind: Literal["prompts", "trace", "sessions"]
    path: str
    digest: str
    prompts: Sequence[Prompt] = field(repr=False, compare=False)
    former_digest: str | None = None  # the first release's, if it left out a part of some request
    models: tuple[str, ...] = ()  # those that its requests name
    digest_without_models: str | None = None
    chats: int = 0  # how many of its requests have messages
    needs_chat_api: bool = False  # some have tools or images, say, which only the server can turn into tokens
    has_timestamps: bool = False
    notes: tuple[str, ...] = ()  # what is in the file and is not used
    sessions: PackedSessions | None = field(default=None, repr=False, compare=False)  # in place of `prompts`

    def digest_on(self, served_name: str | None) -> str:
        """A request that names the served model is the same request as one that names none."""
        return (self.models == (served_name,) and self.digest_without_models) or self.digest
