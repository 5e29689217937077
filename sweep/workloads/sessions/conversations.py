"""Turns a user's own conversations into sessions, with one call for each of the assistant's replies."""

from os.path import commonprefix
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from sweep.core.json_records import convert
from sweep.workloads.lines import BOOKKEEPING, Line, Tokens
from sweep.workloads.messages import INSTRUCTING_ROLES, Message
from sweep.workloads.sessions.recorded import Call, Change, Session, Stream
from sweep.workloads.sessions.streams import MAX_CALLS

_Milliseconds = Annotated[float, Meta(ge=0, le=1e15)]
_LENGTH_FIELDS = ("max_completion_tokens", "max_tokens")


class Conversation:
    """One session. It is one line that is played turn by turn, or several lines that share a `session_id`.

    Adding a line takes the keys that it uses out of the line's `rest`, and raises ValueError if one is wrong.
    """

    def __init__(self, name: str, first: Line) -> None:
        self._name, self._fields = name, _fields_of(first)
        self._calls: list[Call] = []
        self._prompt = bytearray()  # the last call's messages
        pause_s, length = _take_pause(first), _length_of(first)
        *answered, (messages, reply) = _exchanges(first)
        for earlier, recorded in answered:
            self._add(earlier, reply=_text_of(recorded))
        self._add(messages, reply=_text_of(reply), output_tokens=0 if reply else length)
        self._calls[0].pause_s = pause_s
        self._first_length = length
        self._is_turn_by_turn = True
        is_one_request = "session_id" in first.rest and (pause_s or "max_tokens" in first.fields)
        if is_one_request or first.later or first.fields.get("continue_final_message"):
            self._join_the_first_line()
        elif reply and length:
            first.rest["the limit on a reply that was recorded"] = None
        for line in first.later:
            self._add_request(line, follows_on=True)

    def add(self, line: Line) -> None:
        """A later line is a whole request, unless it is in one of AIPerf's forms that hold no history."""
        self._join_the_first_line()
        self._add_request(line, follows_on=line.source in ("turns", "text_input"))
        for later in line.later:
            self._add_request(later, follows_on=True)

    def session(self) -> Session:
        return Session(self._name, [Stream(self._calls)], fields=self._fields)

    def _join_the_first_line(self) -> None:
        """The line turns out to be one request, so the replies in it are its history."""
        if self._is_turn_by_turn:
            self._is_turn_by_turn, pause_s = False, self._calls[0].pause_s
            whole = replace(self._calls[-1], at_s=0, pause_s=pause_s, new_messages=bytes(self._prompt))
            self._calls = [replace(whole, output_tokens=self._first_length)]

    def _add_request(self, line: Line, follows_on: bool) -> None:
        exchanges, fields = _exchanges(line), _fields_of(line)
        messages = b",".join(added for added, _ in exchanges)
        change = Change(messages, fields=None if fields == self._fields else fields)
        if follows_on:
            change.follows_unrecorded_reply = True
        elif messages.startswith(self._prompt + b","):
            change.messages = messages[len(self._prompt) + 1 :]
        else:
            shared = len(commonprefix([messages, bytes(self._prompt)]))  # noqa: RUF071 - these are no paths
            change.repeated_share, self._prompt = shared / len(self._prompt), bytearray()
        reply = _text_of(exchanges[-1][1])
        self._add(change, pause_s=_take_pause(line), reply=reply, output_tokens=_length_of(line))

    def _add(self, new_messages: bytes | Change, **known: Any) -> None:
        if len(self._calls) == MAX_CALLS:
            raise ValueError(f"a session may have at most {MAX_CALLS:,} calls")
        self._calls.append(call := Call(at_s=len(self._calls), new_messages=new_messages, **known))
        self._prompt += b"," + call.change.messages if self._prompt else call.change.messages


def is_asked(line: Line) -> bool:
    """Whether anybody says something that the assistant should answer."""
    return bool(line.prompt) or any(map(_asks, line.messages))


def _asks(message: Message) -> bool:
    return message["role"] not in ("assistant", *INSTRUCTING_ROLES)


def _exchanges(line: Line) -> list[tuple[bytes, Message]]:
    """For each reply, the messages since the last request. A question that has no reply gets an empty one."""
    if isinstance(line.prompt, list):
        raise ValueError("a session is sent as messages, so its prompt cannot be token ids")
    messages = line.messages or [{"role": "user", "content": line.prompt}]
    exchanges: list[tuple[list[Message], Message]] = []
    start, awaits_reply = 0, False
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and awaits_reply:
            exchanges.append((messages[start:index], message))
            start, awaits_reply = index, False
        awaits_reply |= _asks(message)
    if awaits_reply or line.fields.get("continue_final_message"):
        exchanges.append((messages[start:], {}))
    return [(msgspec.json.encode(added)[1:-1], reply) for added, reply in exchanges]


def _text_of(reply: Message) -> str:
    """What the model wrote, to count its tokens."""
    content = reply.get("content")
    if isinstance(content, list):
        content = "".join(str(part.get("text") or part.get("thinking") or "") for part in content)
    reasoning = reply.get("reasoning_content") or reply.get("reasoning")
    parts = filter(None, (reasoning, content, reply.get("tool_calls"), reply.get("function_call")))
    return "".join(part if isinstance(part, str) else msgspec.json.encode(part).decode() for part in parts)


def _fields_of(line: Line) -> bytes:
    line.rest |= dict.fromkeys(key for key in line.fields if key in BOOKKEEPING)
    unsent = (*BOOKKEEPING, *_LENGTH_FIELDS)
    return msgspec.json.encode({key: value for key, value in line.fields.items() if key not in unsent})


def _length_of(line: Line) -> int:
    """The limit on the reply, or 0 if the line has none."""
    length = next(filter(None, map(line.fields.get, _LENGTH_FIELDS)), line.max_tokens)
    return convert(length, Tokens, "max_tokens") if length else 0


def _take_pause(line: Line) -> float:
    delay = convert(line.rest.pop("delay", 0), _Milliseconds, "delay")
    return delay / 1000 if delay else 0
