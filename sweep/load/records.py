"""What the load generator keeps of each request, and the Arrow table that is made from it."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import Struct

from sweep.columns.schema import REQUESTS
from sweep.core.errors import Status
from sweep.core.tokenizer import Tokenizer
from sweep.load.reply import StreamedReply
from sweep.load.sources import Request

PAUSE_S = 0.25  # a loop that is this late was not running at all

_ROWS_AT_ONCE = 2048
_NOT_SENT = {"status": "not_sent", "error": "The point was stopped before this request could be sent."}
_OVER_CONTEXT = {"status": "over_context", "error": "The request is longer than the server's context."}


class SentRequest(Struct):
    """A request and its reply. Times are in seconds since sending began."""

    request: Request
    reply: StreamedReply
    start_s: float  # latency is counted from here
    sent_s: float
    held_s: float = 0  # from when it was due and had room, until the client got to it
    reconnects: int = 0


class ClientReport(NamedTuple):
    """What one client process sent, and how hard it had to work."""

    sent: list[SentRequest]
    ticks_s: "array[float]"  # when its loop got to each tick
    lags_s: "array[float]"  # and how late that was
    cpu: float  # the fraction of one core that it used
    origin: float = 0  # the monotonic time that counts as zero
    stamped: bool = False  # whether the kernel dated its reads
    gave_up: Status | None = None  # why it stopped sending early


def request_table(
    reports: Sequence[ClientReport],
    tokenizer: Tokenizer,
    planned: Iterable[Request] = (),
    context: int | None = None,
) -> pa.Table:
    """Returns a row for each request that was sent, and for each `planned` one that was not.

    It empties the reports as it goes, so that a long run's timings are not held in memory twice.
    """
    sent = {one.request.index: one for report in reports for one in report.sent}
    requests = {request.index: request for request in (*planned, *(one.request for one in sent.values()))}
    for report in reports:
        report.sent.clear()

    def row(request: Request) -> dict[str, Any]:
        if request.index in sent:
            outcome = _measured(sent.pop(request.index), tokenizer)
        else:
            outcome = _NOT_SENT if request.fits(context) else _OVER_CONTEXT
        lengths = {"intended_input_tokens": request.input_tokens or None, "max_tokens": request.max_tokens}
        return {"index": request.index} | lengths | outcome

    rows, batches = (row(requests[index]) for index in sorted(requests)), []
    while some := list(islice(rows, _ROWS_AT_ONCE)):
        batches.append(pa.RecordBatch.from_pylist(some, REQUESTS))
    return pa.Table.from_batches(batches, REQUESTS)


def _measured(sent: SentRequest, tokenizer: Tokenizer) -> dict[str, Any]:
    reply = sent.reply
    row = {
        "status": reply.status,
        "error": reply.error,
        "finish_reason": reply.finish_reason,
        "start_s": sent.start_s,
        "send_delay_ms": (sent.sent_s - sent.start_s) * 1000,
        "reconnects": sent.reconnects,
    }
    if reply.status != "ok":
        return row
    times = np.frombuffer(reply.times)
    return row | {
        "ttft_ms": (times[0] - sent.start_s) * 1000,
        "e2el_ms": (max(times[-1], reply.finished_at) - sent.start_s) * 1000,
        "itl_ms": (np.diff(times) * 1000).astype(np.float32),
        "input_tokens": reply.input_tokens or sent.request.input_tokens,
        "output_tokens": reply.output_tokens or max(len(tokenizer.encode(reply.text.decode())), 1),
        "cached_tokens": reply.cached_tokens,
        "first_chunk_tokens": reply.first_chunk_tokens,
        "token_source": "server" if reply.output_tokens else "tokenizer",
    }
