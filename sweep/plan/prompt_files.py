"""Reads a user's prompt file or Mooncake trace, and notes whatever in it is not used."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from sweep.core import json_records
from sweep.core.errors import UsageError
from sweep.core.json_records import check_size, convert, read_records, refusing_at
from sweep.core.paths import absolute
from sweep.model.load import TRACE_BLOCK_TOKENS
from sweep.model.prompts import PackedPrompts, Prompt, PromptFile
from sweep.plan.prompt_digests import as_first_released, digest_of, text_turns, without_model
from sweep.plan.prompt_lines import DATA_SET_KEYS, LeftOut, LineReader, Tokens
from sweep.plan.request_fields import CHANGE_THE_PROMPT

_ReadLine = Callable[[Any], tuple[Prompt | None, list[str]]]


class _TraceLine(Struct):
    input_length: Tokens
    output_length: Tokens
    timestamp: Annotated[float, Meta(ge=0, le=1e15)] | None = None
    hash_ids: list[Annotated[int, Meta(ge=0)]] | None = None


def read_prompt_file(
    name: str, kind: Literal["prompts", "trace"], block_tokens: int = TRACE_BLOCK_TOKENS
) -> PromptFile:
    path = absolute(name)
    try:
        modified = path.stat().st_mtime_ns
        return _read_trace(path, block_tokens, modified) if kind == "trace" else _read_prompts(path, modified)
    except OSError as error:
        raise UsageError(f"Cannot read load.file {error.filename or path}: {error.strerror}.") from None


@lru_cache(maxsize=8)  # every cell asks for the same file
def _read_prompts(path: Path, modified: int) -> PromptFile:
    prompts, notes = _read_all(path, partial(_prompt_line, reader=LineReader(path.parent)))
    chats, needs_chat_api, models, keys = 0, False, set(), set[str]()
    for prompt in prompts:
        chats += prompt.is_chat
        if fields := prompt.fields:
            keys.update(key for key in fields if key != "n" or fields[key] != 1)
            models.update([fields["model"]] if fields.get("model") else [])
            needs_chat_api = needs_chat_api or text_turns(fields.get("messages", [])) is None
    if "n" in keys:
        notes.append(f"{path} asks for several replies to a request (n), whose tokens count as one reply's.")
    digest = digest_of(prompts)
    former = digest_of(map(as_first_released, prompts)) if keys else digest
    return PromptFile(
        "prompts",
        str(path),
        digest,
        prompts,
        former_digest=None if former == digest else former,
        models=tuple(sorted(models)),
        digest_without_models=digest_of(map(without_model, prompts)) if len(models) == 1 else None,
        chats=chats,
        needs_chat_api=needs_chat_api or bool(keys & CHANGE_THE_PROMPT),
        notes=tuple(notes),
    )


@lru_cache(maxsize=8)
def _read_trace(path: Path, block_tokens: int, modified: int) -> PromptFile:
    lines, notes = _read_all(path, partial(_trace_line, block_tokens=block_tokens))
    times = np.array([line.at_ms for line in lines], dtype=float)
    if (has_timestamps := not np.isnan(times).any()) and (np.diff(times) < 0).any():
        lines = PackedPrompts(map(lines.__getitem__, np.argsort(times, kind="stable").tolist()))
    hashed = [
        (line.input_tokens or 0) // block_tokens > len(line.hash_ids) for line in lines if line.hash_ids
    ]
    if not hashed:
        notes.append(f"{path} has no hash_ids, so its prompts share no prefix.")
    elif all(hashed) and (size := _evident_block_tokens(lines, block_tokens)):
        raise UsageError(
            f"{path} has one hash id for every {size} tokens, not {block_tokens}. "
            f"Set load.trace_block_tokens={size}."
        )
    elif all(hashed):
        notes.append(
            f"{path}: in blocks of {block_tokens} tokens, the hash_ids cover only the start of each prompt. "
            "If its blocks are larger, set load.trace_block_tokens."
        )
    return PromptFile(
        "trace", str(path), digest_of(lines), lines, has_timestamps=has_timestamps, notes=tuple(notes)
    )


def _evident_block_tokens(lines: Iterable[Prompt], too_few: int) -> int | None:
    """The larger size of block at which the ids of every line cover its prompt, if the lines vary enough."""
    shapes = {(line.input_tokens or 0, len(line.hash_ids)) for line in lines if line.hash_ids}
    if len({ids for _, ids in shapes}) < 3:
        return None
    sizes = (2**power for power in range(too_few.bit_length(), 21))
    return next((n for n in sizes if all(abs(tokens - ids * n) < n for tokens, ids in shapes)), None)


def _read_all(path: Path, read: _ReadLine) -> tuple[PackedPrompts, list[str]]:
    """Returns the file's requests, and notes on what was left out."""
    check_size(path, [path], json_records.MAX_BYTES)
    left_out = LeftOut()

    def requests() -> Iterator[Prompt]:
        for place, record in read_records(path, json_records.MAX_BYTES):
            with refusing_at(path, place):
                prompt, unused = read(record)
                if prompt is None:
                    left_out.count_empty_record()
                    continue
            left_out.keys.update(unused)
            yield prompt

    if not (prompts := PackedPrompts(requests())):
        raise UsageError(f"{path} holds no requests.")
    return prompts, left_out.notes(str(path))


def _prompt_line(record: Any, reader: LineReader) -> tuple[Prompt | None, list[str]]:
    """A request is sent whole. Of a data set's conversation, only what comes before the first reply is."""
    if not (line := reader.read(record)):
        return None, []
    messages, fields, unused = line.messages, line.fields, list(line.rest)
    if line.source in DATA_SET_KEYS:
        messages = list(takewhile(lambda message: message["role"] != "assistant", messages))
        if line.later or len(messages) < len(line.messages):
            unused.append(f"the other turns of {line.source}")
    is_plain = all(
        each.keys() == {"role", "content"} and isinstance(each["content"], str) for each in messages
    )
    turns = tuple((each["role"], each["content"]) for each in messages) if is_plain else ()
    if not is_plain:
        fields["messages"] = messages
    elif isinstance(line.prompt, list):
        fields["prompt"] = line.prompt
    text = line.prompt if isinstance(line.prompt, str) else None
    return Prompt(text, turns, line.max_tokens, fields=fields or None), unused


def _trace_line(record: Any, block_tokens: int) -> tuple[Prompt, list[str]]:
    line = convert(record, _TraceLine)
    hash_ids = tuple(line.hash_ids or ())
    if (len(hash_ids) - 1) * block_tokens >= line.input_length:
        raise ValueError(
            f"{len(hash_ids)} hash_ids of {block_tokens} tokens each are too many for an input_length of "
            f"{line.input_length}. If its blocks are smaller, set load.trace_block_tokens"
        )
    prompt = Prompt(None, (), line.output_length, line.input_length, hash_ids, line.timestamp)
    return prompt, [key for key in record if key not in _TraceLine.__struct_fields__]
