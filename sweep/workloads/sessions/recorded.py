"""Recorded sessions, as they are planned.

A session is one user's work with an agent. It is made of streams: the main agent's, and one for each
sub-agent. A stream sends its calls one after another, and a call's place in its stream is its turn.
"""

from collections.abc import Sequence
from enum import IntEnum

import msgspec
from msgspec import Struct

Place = tuple[int, int]  # a call: the number of its stream, and its turn


class Role(IntEnum):
    SYSTEM = 0
    USER = 1
    ASSISTANT = 2


class Change(Struct, array_like=True, gc=False):
    """How a conversation's call differs from the one before it, where it does more than add messages."""

    messages: bytes
    repeated_share: float | None = None  # if set, `messages` is a whole prompt with this much of the last one
    follows_unrecorded_reply: bool = False  # a made-up one goes before `messages`
    fields: bytes | None = None  # in place of the session's


class Call(Struct, array_like=True, gc=False):
    """A prompt is stored as what it adds to the one before it, which is a small part of the whole."""

    at_s: float  # when it was recorded
    pause_s: float = 0  # after the stream's previous reply or, for turn 0, after the stream was spawned
    awaits: tuple[Place, ...] = ()  # calls of other streams that must have ended

    # A trace gives the lengths, and says which blocks of tokens are equal.
    input_tokens: int = 0
    output_tokens: int = 0
    kept_blocks: int = 0  # the leading blocks of the previous prompt
    new_blocks: tuple[tuple[Role, int, int], ...] = ()  # ranges of block numbers, each with its role
    ideal_hit_blocks: int = 0  # the leading blocks that some earlier call of the session had

    # A conversation gives the text.
    new_messages: bytes | Change = b""  # JSON, without the brackets of the list
    reply: str = ""  # as it was recorded; it gives the length if `output_tokens` is 0

    @property
    def change(self) -> Change:
        return Change(self.new_messages) if isinstance(self.new_messages, bytes) else self.new_messages

    @property
    def repeated_share(self) -> float:
        """How much of a conversation's previous prompt this one starts with."""
        share = self.change.repeated_share
        return 1 if share is None else share

    @property
    def blocks(self) -> int:
        return self.kept_blocks + sum(stop - first for _, first, stop in self.new_blocks)


class Stream(Struct, array_like=True, gc=False):
    calls: list[Call]
    subagent: str | None = None  # None for the main agent
    spawned_by: Place | None = None
    overlaps: bool = False  # it is spawned when that call is sent, not when it ends


class Session(Struct, array_like=True, gc=False):
    id: str
    streams: list[Stream]  # the main agent's is the first
    block_tokens: int = 0  # 0 for a conversation
    fields: bytes = b"{}"  # a conversation's own request fields, such as `tools`, as JSON

    def text_up_to(self, turn: int) -> bytes:
        """What a conversation has said by this call. A trace has no text."""
        if self.block_tokens:
            return b""
        return self.fields + b"".join(call.change.messages for call in self.streams[0].calls[: turn + 1])


class PackedSessions(Struct, frozen=True):
    """Sessions are unpacked only while they are played, so a whole data set takes a few megabytes."""

    packed: Sequence[bytes]
    calls: int

    def __len__(self) -> int:
        return len(self.packed)

    def __getitem__(self, index: int) -> Session:
        return msgspec.msgpack.decode(self.packed[index], type=Session)
