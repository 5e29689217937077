"""One record for each request, as an Arrow table."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from sweep.load.batch import Batch, Entry
from sweep.load.generator import Exchange, Share
from sweep.load.tokenizer import Tokenizer
from sweep.store.schema import REQUESTS

_ROWS_AT_ONCE = 2048


def request_table(
    batch: Batch, fitting: Collection[int], shares: Sequence[Share], tokenizer: Tokenizer
) -> pa.Table:
    """Empties `shares` as it goes, so that a long run's timings are not held twice."""
    exchanges = {exchange.index: exchange for share in shares for exchange in share.exchanges}
    for share in shares:
        share.exchanges.clear()

    def record(index: int, entry: Entry) -> dict[str, Any]:
        asked = {"index": index, "intended_input_tokens": entry.input_tokens, "max_tokens": entry.max_tokens}
        if exchange := exchanges.pop(index, None):
            return asked | _measured(exchange, entry, shares[0].origin, tokenizer)
        if index in fitting:
            return asked | {
                "status": "not_sent",
                "error": "The point was given up before this request's turn.",
            }
        return asked | {"status": "over_context", "error": "The request is longer than the server's context."}

    count = len(batch.entries)
    pieces = (range(start, min(start + _ROWS_AT_ONCE, count)) for start in range(0, count, _ROWS_AT_ONCE))
    return pa.Table.from_batches(
        (
            pa.RecordBatch.from_pylist([record(i, batch.entries[i]) for i in piece], REQUESTS)
            for piece in pieces
        ),
        REQUESTS,
    )


def _measured(exchange: Exchange, entry: Entry, origin: float, tokenizer: Tokenizer) -> dict[str, Any]:
    reply = exchange.reply
    record = {
        "status": reply.status,
        "error": reply.error,
        "finish_reason": reply.finish_reason,
        "start_s": exchange.due - origin,
        "send_delay_ms": (exchange.sent - exchange.due) * 1000,
        "reconnects": exchange.reconnects,
    }
    if reply.status != "ok":
        return record
    times = np.frombuffer(reply.times)
    return record | {
        "ttft_ms": (times[0] - exchange.due) * 1000,
        "e2el_ms": (max(times[-1], reply.finished_at) - exchange.due) * 1000,
        "itl_ms": (np.diff(times) * 1000).astype(np.float32),
        "input_tokens": reply.input_tokens or entry.input_tokens,
        "output_tokens": reply.output_tokens or max(len(tokenizer.encode(reply.text.decode())), 1),
        "first_chunk_tokens": reply.first_chunk_tokens,
        "token_source": "server" if reply.output_tokens else "tokenizer",
    }
