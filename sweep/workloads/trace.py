"""Replays a trace in Mooncake's format, which gives each request's time, lengths and shared blocks."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta, Struct
from pydantic import Field

from sweep.core.errors import UsageError
from sweep.core.fields import Amount, Positive
from sweep.core.json_records import convert
from sweep.model import Point
from sweep.model.load import Lengths, Load, LoadSettings
from sweep.workloads.base import DataFile, Row, Run
from sweep.workloads.files import FileWorkload, PackedPrompts, Prompt, digest_of, read_requests
from sweep.workloads.lines import Tokens

if TYPE_CHECKING:
    from sweep.load.sources import RequestSpec
    from sweep.workloads.requests import RequestMaker


class Pace(LoadSettings):
    """The settings of a workload whose file says when each request was sent."""

    pace: Literal["trace", "closed"] = "trace"
    speed: Amount = 1.0

    def unused_speed(self) -> dict[str, str]:
        return {} if self.pace == "trace" else {"speed": "no trace is sent at its own pace"}


class Trace(Pace, FileWorkload):
    trace_block_tokens: Annotated[Positive, Field(le=2**20)] = 512

    def requests(self, maker: "RequestMaker") -> Iterator["RequestSpec"]:
        """Equal hash ids give equal blocks of tokens."""
        load, size = maker.load, self.trace_block_tokens
        for line in islice(self.records, load.num_requests):
            draws = maker.draw_tokens(line.input_tokens)
            for start, hash_id in zip(range(0, len(draws), size), line.hash_ids, strict=False):
                block = draws[start : start + size]
                block[:] = maker.shared_block(hash_id, size)[: len(block)]
            yield maker.from_draws(draws, load.output_tokens[1] if load.output_tokens else line.output_tokens)

    def read_file(self, path: Path, run: Run) -> DataFile:
        file, has_timestamps = _read_trace(path, self.trace_block_tokens, path.stat().st_mtime_ns)
        if self.pace == "trace" and not has_timestamps:
            raise UsageError(
                f"{path} has lines with no timestamp. To send its requests in order, add "
                "load.pace=closed and a concurrency."
            )
        return file

    def lengths(self) -> tuple[Lengths | None, Lengths | None]:
        """A rehearsal shortens the replies."""
        return super().lengths() if self._is_rehearsed else (None, None)

    def due_s(self, index: int) -> float | None:
        if self.pace == "closed":
            return None
        return float(self.records[index].at_ms - self.records[0].at_ms) / 1000 / self.speed

    def content(self, load: Load, served_name: str | None) -> dict[str, Any]:
        speed = {"trace_speed": self.speed} if self.pace == "trace" else {}
        return super().content(load, served_name) | speed | self.changed(["trace_block_tokens"])

    def unused_settings(self) -> dict[str, str]:
        replies = dict.fromkeys(("osl", "output_bounds"), "the trace gives the lengths of the replies")
        return super().unused_settings() | replies | self.unused_speed()

    def problems(self, load: Load) -> Iterator[str]:
        if load.is_paced and (load.concurrency or load.request_rate):
            yield "A trace sets its own pace. For any other, add load.pace=closed."
        if load.is_paced and load.is_steady:
            yield "A trace's own pace has no steady state. With load.measure=steady, add load.pace=closed."

    def new_tokens(self, point: Point, answered: Sequence[Row], template_tokens: int) -> float:
        seen, total = set[int](), 0
        for line in (self.records[row["index"]] for row in answered):
            shared = self.trace_block_tokens * sum(block in seen for block in line.hash_ids)
            total += max(line.input_tokens - shared - template_tokens, 0)
            seen.update(line.hash_ids)
        return total


class _TraceLine(Struct):
    input_length: Tokens
    output_length: Tokens
    timestamp: Annotated[float, Meta(ge=0, le=1e15)] | None = None
    hash_ids: list[Annotated[int, Meta(ge=0)]] | None = None


@lru_cache(maxsize=8)  # every cell asks for the same file
def _read_trace(path: Path, block_tokens: int, modified: int) -> tuple[DataFile, bool]:
    """Also returns whether every line has a timestamp. If so, the lines are put in their order."""
    lines, notes = read_requests(path, partial(_trace_line, block_tokens=block_tokens))
    times = array("d", (line.at_ms for line in lines if line.at_ms is not None))
    has_timestamps = len(times) == len(lines)
    if has_timestamps and any(later < earlier for earlier, later in pairwise(times)):
        lines = PackedPrompts(map(lines.__getitem__, sorted(range(len(times)), key=times.__getitem__)))
    hashed = [
        (line.input_tokens or 0) // block_tokens > len(line.hash_ids) for line in lines if line.hash_ids
    ]
    if not hashed:
        notes.append(f"{path} has no hash_ids, so its prompts share no prefix.")
    elif all(hashed):
        if size := _evident_block_tokens(lines, block_tokens):
            raise UsageError(
                f"{path} has one hash id for every {size} tokens, not {block_tokens}. "
                f"Set load.trace_block_tokens={size}."
            )
        notes.append(
            f"{path}: in blocks of {block_tokens} tokens, the hash_ids cover only the start of each prompt. "
            "If its blocks are larger, set load.trace_block_tokens."
        )
    return DataFile(str(path), digest_of(lines), lines, tuple(notes)), has_timestamps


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


def _evident_block_tokens(lines: Iterable[Prompt], too_few: int) -> int | None:
    """The larger size of block at which the ids of every line cover its prompt, if the lines vary enough."""
    shapes = {(line.input_tokens or 0, len(line.hash_ids)) for line in lines if line.hash_ids}
    if len({ids for _, ids in shapes}) < 3:
        return None
    sizes = (2**power for power in range(too_few.bit_length(), 21))
    return next((n for n in sizes if all(abs(tokens - ids * n) < n for tokens, ids in shapes)), None)
