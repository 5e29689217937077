"""Reads users' prompts (JSON Lines or ShareGPT JSON) and Mooncake traces."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from sweep.errors import UsageError
from sweep.paths import absolute
from sweep.plan.load_settings import MAX_TOKENS
from sweep.plan.records import convert
from sweep.plan.values.ids import digest, set_fields
from sweep.plan.values.load import TRACE_BLOCK_TOKENS, Prompt, PromptFile

MAX_BYTES = 2**30
_USERS = ("human", "user")
_FIRST_FIELDS = ("text", "messages", "output_tokens", "input_tokens", "hash_ids", "at_ms")

_Tokens = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]


class _TextPart(Struct):
    type: str
    text: str | None = None

    def __post_init__(self) -> None:
        if self.type != "text" or self.text is None:
            raise ValueError(f"is a part of type '{self.type}', but only text can be sent")


class _ChatMessage(Struct):
    role: str
    content: str | list[_TextPart]


class _Turn(Struct, rename={"speaker": "from"}):
    speaker: str
    value: str


class _PromptLine(Struct):
    prompt: str | None = None
    messages: list[_ChatMessage] | None = None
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
        if status.st_size > MAX_BYTES:
            raise UsageError(f"{path} is larger than 1 GiB, which is the limit. Use a part of it.")
        return _read(path, kind, status.st_mtime_ns)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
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
    """The released ids hash six fields by position. Any later field counts only where it is set."""
    rows = []
    for prompt in prompts:
        later = [item for item in set_fields(prompt).items() if item[0] not in _FIRST_FIELDS]
        rows.append([*(getattr(prompt, name) for name in _FIRST_FIELDS), *sorted(later)])
    return digest(rows)


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record of a JSON array or of JSON Lines, after its place in the file.

    Lines are not split with `splitlines()`, because JSON may hold characters such as U+2028 unescaped.
    """
    text = path.read_text(encoding="utf-8-sig")
    number = 1
    try:
        if text.lstrip().startswith("["):
            yield from ((f"entry {index}", item) for index, item in enumerate(json.loads(text), 1))
            return
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield f"line {number}", json.loads(line)
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {number + error.lineno - 1}: this is not valid JSON.") from None


def _trace_line(record: Any) -> Prompt:
    line = convert(record, _TraceLine)
    if (len(line.hash_ids) - 1) * TRACE_BLOCK_TOKENS >= line.input_length:
        ids = f"{len(line.hash_ids)} hash_ids of {TRACE_BLOCK_TOKENS} tokens each"
        raise ValueError(f"{ids} are too many for an input_length of {line.input_length}")
    return Prompt(
        input_tokens=line.input_length,
        output_tokens=line.output_length,
        hash_ids=tuple(line.hash_ids),
        at_ms=line.timestamp,
    )


def _prompt_line(record: Any) -> Prompt | None:
    """Gives None for a ShareGPT conversation with no user turn. The published files have many of those."""
    line = convert(record, _PromptLine)
    if line.prompt:
        return Prompt(text=_text(line.prompt), output_tokens=line.max_tokens)
    messages = tuple((message.role, _text(message.content)) for message in line.messages or ())
    if not messages:
        if line.conversations is None:
            raise ValueError("it needs a 'prompt', 'messages' or 'conversations' that is not empty")
        asked = [turn.value for turn in line.conversations if turn.speaker in _USERS and turn.value]
        messages = (("user", _text(asked[0])),) if asked else ()
    return Prompt(messages=messages, output_tokens=line.max_tokens) if messages else None


def _text(content: str | list[_TextPart]) -> str:
    """JSON can escape half of a surrogate pair, which no tokenizer accepts."""
    text = content if isinstance(content, str) else "".join(part.text or "" for part in content)
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise ValueError("its text has half of a Unicode character (a lone surrogate)")
    return text
