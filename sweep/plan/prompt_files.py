"""Reads a user's prompt file or Mooncake trace, and notes whatever in it is not used."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from sweep.errors import UsageError
from sweep.paths import absolute
from sweep.plan.json_records import MAX_BYTES, read_records, too_large
from sweep.plan.prompt_digests import as_first_released, digest_of, text_turns, without_model
from sweep.plan.prompt_lines import Tokens, read_line
from sweep.plan.records import convert
from sweep.plan.request_fields import CHANGE_THE_PROMPT
from sweep.plan.values.load import TRACE_BLOCK_TOKENS
from sweep.plan.values.prompts import PackedPrompts, Prompt, PromptFile

_MAX_NAMED_KEYS = 12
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
    prompts, notes, skipped = _read_all(path, partial(read_line, folder=path.parent))
    chats, needs_chat_api, models, keys = 0, False, set(), set[str]()
    for prompt in prompts:
        chats += prompt.is_chat
        if fields := prompt.fields:
            keys.update(key for key in fields if key != "n" or fields[key] != 1)
            models.update([fields["model"]] if "model" in fields else [])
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
        skipped=skipped,
        former_digest=None if former == digest else former,
        models=tuple(sorted(models)),
        digest_without_models=digest_of(map(without_model, prompts)) if len(models) == 1 else None,
        chats=chats,
        needs_chat_api=needs_chat_api or bool(keys & CHANGE_THE_PROMPT),
        notes=tuple(notes),
    )


@lru_cache(maxsize=8)
def _read_trace(path: Path, block_tokens: int, modified: int) -> PromptFile:
    lines, notes, _ = _read_all(path, partial(_trace_line, block_tokens=block_tokens))
    times = np.array([line.at_ms for line in lines], dtype=float)
    if (has_timestamps := not np.isnan(times).any()) and (np.diff(times) < 0).any():
        lines = PackedPrompts(map(lines.__getitem__, np.argsort(times, kind="stable").tolist()))
    hashed = [
        (line.input_tokens or 0) // block_tokens > len(line.hash_ids) for line in lines if line.hash_ids
    ]
    if not hashed:
        notes.append(f"{path} has no hash_ids, so its prompts share no prefix.")
    elif all(hashed):
        notes.append(
            f"{path}: in blocks of {block_tokens} tokens, the hash_ids cover only the start of each prompt. "
            "If its blocks are larger, set load.trace_block_tokens."
        )
    return PromptFile(
        "trace", str(path), digest_of(lines), lines, has_timestamps=has_timestamps, notes=tuple(notes)
    )


def _read_all(path: Path, read: _ReadLine) -> tuple[PackedPrompts, list[str], int]:
    """Returns the file's requests, notes on what was left out, and how many records gave no request."""
    unused, skipped, place = Counter[str](), 0, ""

    def requests() -> Iterator[Prompt]:
        nonlocal skipped, place
        for place, record in read_records(path):  # noqa: B007 - an error names the place
            prompt, keys = read(record)
            unused.update(keys)
            skipped += prompt is None
            yield from [prompt] if prompt else []

    try:
        prompts = PackedPrompts(requests(), 2 * MAX_BYTES)
    except ValueError as error:
        raise UsageError(f"{path}, {place}: {error}.") from None
    except RecursionError:
        raise UsageError(f"{path}, {place}: this is nested too deeply.") from None
    except OverflowError:  # by the images that it names
        raise too_large(path) from None
    if not prompts:
        raise UsageError(f"{path} holds no requests.")
    notes = [f"{path}: {skipped} conversations have no user turn and are left out."] if skipped else []
    if unused:
        names = [key[:40].encode("unicode_escape").decode() for key, _ in unused.most_common(_MAX_NAMED_KEYS)]
        more = f" and {len(unused) - len(names)} more" if len(unused) > len(names) else ""
        notes.append(f"{path}: these parts of its lines are not used: {', '.join(names)}{more}.")
    return prompts, notes, skipped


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
