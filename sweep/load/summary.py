"""A point's request table, and the metrics that follow from it alone. See docs/reference/columns.md."""

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.typing import NDArray

from sweep.columns.meaning import STATISTICS, THROUGHPUTS, thin_percentiles
from sweep.columns.schema import REQUESTS
from sweep.core.errors import Status
from sweep.core.tokenizer import Tokenizer
from sweep.load.reply import StreamedReply
from sweep.load.sources import Request

PAUSE_S = 0.25  # a loop that is this late was not running at all

_ROWS_AT_ONCE = 2048
_NOT_SENT = {"status": "not_sent", "error": "The point was stopped before this request could be sent."}
_OVER_CONTEXT = {"status": "over_context", "error": "The request is longer than the server's context."}
Numbers = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]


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


def summarize(
    requests: pa.Table, gpus: int | None = None, goodput: Iterable[tuple[str, float]] = ()
) -> dict[str, Any]:
    """Returns the metrics of a point's requests, leaving out any that could not be measured.

    `gpus` adds the throughputs for each GPU. `goodput` holds limits such as `("ttft_ms", 500)`, and
    adds the rate of the requests that met them all.
    """
    statuses, ok = requests["status"].to_pylist(), succeeded(requests)
    failures = Counter(status for status in statuses if status not in ("ok", "over_context", "after_window"))
    metrics: dict[str, Any] = {
        "completed": int(ok.sum()),
        "failed": failures.total(),
        "failures": dict(failures.most_common()),
        "over_context": statuses.count("over_context"),
        "reconnects": int(np.nansum(numbers(requests, "reconnects"))),
    }
    if not ok.any():
        return metrics

    names = ("start_s", "send_delay_ms", "ttft_ms", "e2el_ms", "input_tokens", "output_tokens", "max_tokens")
    start, delay, ttft, e2el, inputs, outputs, asked = (numbers(requests, name)[ok] for name in names)
    end = start + e2el / 1000
    duration = float(end.max() - np.nanmin(numbers(requests, "start_s")))
    tpot = tpot_of(ttft, e2el, outputs)
    gaps = all_gaps(requests["itl_ms"])
    sources = set(requests["token_source"].to_pylist()) - {None}

    metrics |= {
        "duration": duration,
        "total_input_tokens": int(inputs.sum()),
        "total_output_tokens": int(outputs.sum()),
        "token_source": sources.pop() if len(sources) == 1 else "mixed",
        "short_outputs": int((outputs < asked).sum()),
        "tokens_per_chunk": float(outputs.sum() / (len(gaps) + len(outputs))),
        "send_delay_p99_ms": float(np.percentile(delay, 99)),
    }
    metrics |= throughputs(metrics, gpus) | _concurrency(start + delay / 1000, end, duration)
    first_chunk = numbers(requests, "first_chunk_tokens")[ok]
    metrics |= request_metrics(ttft, e2el, outputs, first_chunk, metrics["request_throughput"], goodput)
    return metrics | latency_metrics({"ttft": ttft, "tpot": tpot[outputs > 1], "e2el": e2el, "itl": gaps})


def latency_metrics(samples: Mapping[str, Numbers]) -> dict[str, Any]:
    counts = {name: len(values) for name, values in samples.items()}
    metrics: dict[str, Any] = {"thin_percentiles": thin_percentiles(counts)}
    for name, values in samples.items():
        metrics |= _spread(name, values)
    if metrics.get("median_tpot_ms"):
        metrics["output_throughput_per_user"] = 1000 / metrics["median_tpot_ms"]
    return metrics


def request_metrics(
    ttft: Numbers,
    e2el: Numbers,
    outputs: Numbers,
    first_chunk: Numbers,
    request_throughput: float,
    goodput: Iterable[tuple[str, float]],
) -> dict[str, float]:
    """The metrics that join several values of each request."""
    metrics = {"p90_e2e_throughput_per_user": float(1000 / np.percentile(e2el / outputs, 90))}
    if (pace := token_pace_ms(ttft, e2el, outputs, first_chunk)) is not None:
        metrics["mean_token_pace_ms"] = pace
    latencies = {"ttft_ms": ttft, "tpot_ms": tpot_of(ttft, e2el, outputs), "e2el_ms": e2el}
    if within := [latencies[name] <= limit for name, limit in goodput]:
        metrics["request_goodput"] = float(np.all(within, axis=0).mean() * request_throughput)
    return metrics


def tpot_of(ttft: Numbers, e2el: Numbers, outputs: Numbers) -> Numbers:
    """Each request's time for a token after its first. It means nothing for a reply of one token."""
    return (e2el - ttft) / np.maximum(outputs - 1, 1)


def token_pace_ms(ttft: Numbers, e2el: Numbers, outputs: Numbers, first_chunk: Numbers) -> float | None:
    later_tokens = outputs - first_chunk
    paced = later_tokens > 0
    return float(((e2el - ttft)[paced] / later_tokens[paced]).mean()) if paced.any() else None


def all_gaps(itl_ms: pa.ChunkedArray, rows: Mask | None = None) -> Numbers:
    """The gaps of all requests, or of some. Arrow's own `flatten` and `filter` are slow to import."""
    parts, first = [np.empty(0, np.float32)], 0
    for chunk in filter(len, itl_ms.chunks):
        offsets = chunk.offsets.to_numpy()
        gaps = chunk.values.to_numpy()[offsets[0] : offsets[-1]]
        if rows is not None:
            gaps = gaps[rows[first : first + len(chunk)].repeat(np.diff(offsets))]
        parts.append(gaps)
        first += len(chunk)
    return np.concatenate(parts)


def throughputs(metrics: dict[str, Any], gpus: int | None) -> dict[str, float]:
    inputs, outputs = metrics["total_input_tokens"], metrics["total_output_tokens"]
    tokens = zip(THROUGHPUTS, (inputs, outputs, inputs + outputs), strict=True)
    rates = {name: count / metrics["duration"] for name, count in tokens}
    per_gpu = {f"{name}_per_gpu": rate / gpus for name, rate in rates.items()} if gpus else {}
    return {"request_throughput": metrics["completed"] / metrics["duration"], **rates, **per_gpu}


def numbers(requests: pa.Table, name: str) -> Numbers:
    """Returns a column as floats, with NaN in place of null."""
    return np.array(requests[name].to_pylist(), dtype=float)


def succeeded(requests: pa.Table) -> Mask:
    return np.array([status == "ok" for status in requests["status"].to_pylist()], dtype=bool)


def _spread(latency: str, values: Numbers) -> dict[str, float]:
    if not len(values):
        return {}
    mean, std = values.mean(dtype=float), values.std()
    median, *tail = np.percentile(values, [50, 90, 95, 99, 99.9])
    named = zip(STATISTICS, (mean, median, std, *tail), strict=True)
    return {f"{statistic}_{latency}_ms": float(number) for statistic, number in named}


def _concurrency(sent: Numbers, end: Numbers, duration: float) -> dict[str, Any]:
    ended_before = np.searchsorted(np.sort(end), np.sort(sent), side="right")
    return {
        "mean_concurrency": float((end - sent).sum() / duration),
        "max_concurrent_requests": int((np.arange(1, len(sent) + 1) - ended_before).max()),
    }
