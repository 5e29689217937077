"""Turns a user's own conversation into a session with one call for each of the assistant's replies."""

from typing import Any

import msgspec
from msgspec import Struct

from sweep.plan.records import convert
from sweep.plan.request_fields import BOOKKEEPING, REQUEST_FIELDS
from sweep.plan.sessions.trace_format import MAX_CALLS
from sweep.plan.values.sessions import Call, Session, Stream

CONVERSATION_KEYS = ("messages", "conversations", "conversation")

_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")
_SENT_FIELDS = set(REQUEST_FIELDS) - {*BOOKKEEPING, "model", "n", "max_tokens", "max_completion_tokens"}


class _Message(Struct, rename={"speaker": "from"}):
    role: str | None = None
    content: str | list[dict[str, Any]] | None = None
    speaker: str | None = None
    value: str | None = None


def conversation_of(record: dict[str, Any], name: str) -> Session | None:
    """Returns None if no user speaks in it. Raises ValueError if it is not a conversation."""
    key = next((key for key in CONVERSATION_KEYS if record.get(key)), None)
    written = convert(record[key], list[dict[str, Any]], key) if key else []
    calls: list[Call] = []
    unsent: list[dict[str, Any]] = []
    is_asked = False
    for index, (turn, raw) in enumerate(
        zip(convert(written, list[_Message], str(key)), written, strict=True)
    ):
        if not (role := turn.role or turn.speaker):
            raise ValueError(f"{key}[{index}] needs a 'role' or a 'from'")
        role = _ROLES.get(role, role)
        message = raw | {"role": role} if turn.role else {"role": role, "content": turn.value or turn.content}
        if role == "assistant" and is_asked:
            calls.append(_call(len(calls), unsent, message))
            unsent = []
        if role != "assistant" or calls:  # ShareGPT's split conversations may open with a reply
            unsent.append(message)
        is_asked = role not in ("assistant", "system", "developer") or (is_asked and role != "assistant")
    if is_asked:
        calls.append(_call(len(calls), unsent, {}))
    if len(calls) > MAX_CALLS:
        raise ValueError(f"a session may have at most {MAX_CALLS:,} calls")
    fields = {key: value for key, value in record.items() if key in _SENT_FIELDS and value is not None}
    return Session(name, [Stream(calls)], fields=msgspec.json.encode(fields)) if calls else None


def _call(turn: int, messages: list[dict[str, Any]], reply: dict[str, Any]) -> Call:
    parts = filter(None, map(reply.get, ("reasoning_content", "content", "tool_calls")))
    text = "".join(part if isinstance(part, str) else msgspec.json.encode(part).decode() for part in parts)
    return Call(at_s=turn, new_messages=msgspec.json.encode(messages)[1:-1], reply=text)
