"""Reads users' prompts (JSON Lines or ShareGPT JSON) and Mooncake traces."""

import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from sweep.errors import UsageError
from sweep.paths import absolute
from sweep.plan.schema import MOST_TOKENS
from sweep.plan.values import TRACE_BLOCK_TOKENS, Prompt, PromptFile, digest, set_fields

MOST_BYTES = 2**30
_FIRST_FIELDS = ("text", "messages", "output_tokens", "input_tokens", "hash_ids", "at_ms")

_Tokens = Annotated[int, Meta(ge=1, le=MOST_TOKENS)]


class _TextPart(Struct):
    type: Literal["text"]
    text: str


class _Message(Struct):
    role: str
    content: str | list[_TextPart]


class _Turn(Struct, rename={"speaker": "from"}):
    speaker: str
    value: str


class _PromptLine(Struct):
    prompt: str | None = None
    messages: list[_Message] | None = None
    conversations: list[_Turn] | None = None
    max_tokens: _Tokens | None = None


class _TraceLine(Struct):
    timestamp: Annotated[float, Meta(ge=0, le=1e15)]
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: list[Annotated[int, Meta(ge=0)]] = []


def read_prompt_file(name: str, kind: Literal["prompts", "trace"]) -> PromptFile:
    path = absolute(name)
    try:
        status = path.stat()
        if status.st_size > MOST_BYTES:
            raise UsageError(f"{path} is larger than 1 GiB, which is the limit. Take a part of it.")
        return _read(path, kind, status.st_mtime_ns)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not UTF-8 text.") from None
    except OSError as error:
        raise UsageError(f"Cannot read load.file {path}: {error.strerror}.") from None


@lru_cache(maxsize=8)  # every cell asks for the same file
def _read(path: Path, kind: Literal["prompts", "trace"], modified: int) -> PromptFile:
    prompts = []
    for place, record in _records(path):
        try:
            prompts.append(_trace_line(record) if kind == "trace" else _prompt_line(record))
        except ValueError as error:
            raise UsageError(f"{path}, {place}: {error}.") from None
    found = tuple(prompt for prompt in prompts if prompt is not None)
    if not found:
        raise UsageError(f"{path} holds no requests.")
    if kind == "trace":
        found = tuple(sorted(found, key=lambda prompt: prompt.at_ms or 0))
    skipped = len(prompts) - len(found)
    return PromptFile(kind, str(path), digest_of(found), found, skipped)


def digest_of(prompts: Iterable[Prompt]) -> str:
    """Stored ids hold the first six fields by position. A field added since counts only where it is set."""
    rows = []
    for prompt in prompts:
        later = [item for item in set_fields(prompt).items() if item[0] not in _FIRST_FIELDS]
        rows.append([*(getattr(prompt, name) for name in _FIRST_FIELDS), *sorted(later)])
    return digest(rows)


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    text = path.read_text(encoding="utf-8-sig")
    number = 1
    try:
        if text.lstrip().startswith("["):
            yield from ((f"entry {index}", item) for index, item in enumerate(json.loads(text), 1))
            return
        # Not splitlines(): JSON may hold U+2028 and its like unescaped.
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield f"line {number}", json.loads(line)
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {number + error.lineno - 1}: not JSON: {error.msg}.") from None


def _trace_line(record: Any) -> Prompt:
    line = msgspec.convert(record, _TraceLine, strict=False)
    if (len(line.hash_ids) - 1) * TRACE_BLOCK_TOKENS >= line.input_length:
        raise ValueError(
            f"{len(line.hash_ids)} hash_ids are too many for {line.input_length} tokens: "
            f"each stands for {TRACE_BLOCK_TOKENS}"
        )
    return Prompt(
        input_tokens=line.input_length,
        output_tokens=line.output_length,
        hash_ids=tuple(line.hash_ids),
        at_ms=line.timestamp,
    )


def _prompt_line(record: Any) -> Prompt | None:
    """None for a ShareGPT conversation in which no user speaks: the published files hold many."""
    line = msgspec.convert(record, _PromptLine, strict=False)
    if line.prompt:
        return Prompt(text=_encodable(line.prompt), output_tokens=line.max_tokens)
    if line.messages:
        messages = tuple((message.role, _encodable(_text(message.content))) for message in line.messages)
        return Prompt(messages=messages, output_tokens=line.max_tokens)
    if line.conversations is None:
        raise ValueError("needs a 'prompt', 'messages' or 'conversations' that is not empty")
    questions = [
        turn.value for turn in line.conversations if turn.speaker in ("human", "user") and turn.value
    ]
    if not questions:
        return None
    return Prompt(messages=(("user", _encodable(questions[0])),), output_tokens=line.max_tokens)


def _text(content: str | list[_TextPart]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)


def _encodable(text: str) -> str:
    """JSON can escape half a surrogate pair, which no tokenizer takes."""
    text.encode()
    return text
