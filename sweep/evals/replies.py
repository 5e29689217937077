"""Reads a response of OpenAI's API, whole or streamed, as a user's client would."""

from typing import Annotated, Any, TypeVar

import msgspec

from sweep.evals.base import Reply, ToolCall

T = TypeVar("T")


class BrokenReply(Exception):
    """The response has the status of a success, but holds no finished reply."""


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: Any = None


class _Call(msgspec.Struct):
    index: int | None = None  # only in a stream
    id: str | None = None
    function: _Function | None = None


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None  # vLLM's name
    reasoning_content: str | None = None  # SGLang's
    tool_calls: list[_Call] | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None


class _Response(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]
    usage: _Usage | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice]
    usage: _Usage | None = None


def read_reply(body: bytes) -> Reply:
    response = _decoded(body, _Response)
    choice = response.choices[0]
    message = choice.message or _Message()
    for index, call in enumerate(message.tool_calls or ()):
        call.index = index
    return _joined([choice], [message], response.usage)


def read_stream(body: bytes) -> Reply:
    events = [line.removeprefix(b"data:").strip() for line in body.splitlines() if line.startswith(b"data:")]
    chunks = [_decoded(event, _Chunk) for event in events if event != b"[DONE]"]
    choices = [choice for chunk in chunks for choice in chunk.choices[:1]]
    if not any(choice.finish_reason for choice in choices):
        raise BrokenReply("the stream ended with no finish_reason")
    usage = next((chunk.usage for chunk in reversed(chunks) if chunk.usage), None)
    return _joined(choices, [choice.delta for choice in choices if choice.delta], usage)


def _decoded(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise BrokenReply(f"not a completion: {body.decode(errors='replace')}") from None


def _joined(choices: list[_Choice], messages: list[_Message], usage: _Usage | None) -> Reply:
    finish_reason = next((choice.finish_reason for choice in reversed(choices) if choice.finish_reason), None)
    if finish_reason in ("abort", "error"):
        raise BrokenReply(f"the server ended the reply with '{finish_reason}'")
    completion = "".join(choice.text or "" for choice in choices)
    return Reply(
        completion or "".join(message.content or "" for message in messages),
        finish_reason,
        reasoning="".join(message.reasoning or message.reasoning_content or "" for message in messages),
        tool_calls=_joined_calls([call for message in messages for call in message.tool_calls or ()]),
        prompt_tokens=usage.prompt_tokens if usage else None,
    )


def _joined_calls(pieces: list[_Call]) -> tuple[ToolCall, ...]:
    """Like OpenAI's own client, this joins the names and the arguments of the pieces that share an index."""
    calls = []
    for index in dict.fromkeys(piece.index for piece in pieces):
        own = [piece for piece in pieces if piece.index == index]
        functions = [piece.function for piece in own if piece.function]
        parts = [function.arguments for function in functions if function.arguments is not None]
        not_text = [part for part in parts if not isinstance(part, str)]
        calls.append(
            ToolCall(
                id=next((piece.id for piece in own if piece.id), ""),
                name="".join(function.name or "" for function in functions),
                arguments=not_text[0] if not_text else "".join(parts),
            )
        )
    return tuple(calls)
