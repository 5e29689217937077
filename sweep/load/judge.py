"""Decides whether a point's requests succeeded, and whether its figures are the server's own.

A load generator that was busy but did no harm does not count against them.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from sweep.analysis.validity import REPLY_COLUMNS, Flaw, short_replies
from sweep.core.errors import Status
from sweep.core.tokenizer import Tokenizer
from sweep.load.summary import (
    PAUSE_S,
    ClientReport,
    Numbers,
    SentRequest,
    all_gaps,
    numbers,
    succeeded,
    tpot_of,
)
from sweep.model import Load

PROMPT_SLACK_TOKENS = 4  # a server may add a few special tokens
_SERVER_LOST = (Status.STALLED, Status.UNREACHABLE)  # a request that fails so gives the point its status

_AT_ONCE_MS = 0.05  # no model makes tokens this fast
_SLOW_MS = 1
_MAX_STREAMING_SHARE = 0.02  # of a reply's time, if its tokens also came faster than _SLOW_MS
_MAX_BUFFERED_SHARE = 0.05
_SAMPLED_REQUESTS = 256
_FROM_DECODING = ("_itl_", "_tpot_", "_pace_", "output_throughput_per_user")

_NOTICEABLE_S = 0.02  # an operating system may keep any process waiting for less
_SHARE_OF_TTFT, _MAX_LATE_REQUESTS = 0.05, 0.01
_MAX_LATE_CHUNKS = 0.05
_NOTICEABLE_IDLE_S, _MAX_IDLE = 0.01, 0.02  # between two requests of a user, and as a share of its time
_LONG_PAUSE_S, _RUINOUS_PAUSES = 1, 0.1  # the second is a share of the point's time


def outcome(metrics: dict[str, Any], requests: pa.Table, load: Load) -> dict[str, Any]:
    """Returns the point's `status` and `error`."""
    if "status" in metrics:  # a paused client may also be why requests failed
        return {"status": metrics["status"], "error": metrics["error"]}
    completed, failed = metrics["completed"], metrics["failed"]
    if completed and failed <= load.settings.max_failed_fraction * (completed + failed):
        return {"status": Status.OK, "error": None}
    kinds = [kind for kind in metrics["failures"] if kind != "not_sent"] or ["over_context"]
    rows = requests.select(["status", "error"]).to_pylist()
    example = next((row["error"] for row in rows if row["status"] == kinds[0]), "")
    counts = ", ".join(f"{count} {kind}" for kind, count in metrics["failures"].items())
    status = next((kind for kind in _SERVER_LOST if kind in kinds), Status.REQUESTS_FAILED)
    error = f"{completed} of {len(rows)} requests succeeded ({counts or 'none was sent'}). {example}"
    return {"status": status, "error": error}


def wrong_lengths(requests: pa.Table, load: Load, tokenizer: Tokenizer) -> list[Flaw]:
    """A row must not be labelled with lengths that the server did not work on."""
    flaws = short_replies(requests.select(REPLY_COLUMNS).to_pylist()) if load.settings.ignore_eos else []
    intended, counted, prompts = _prompt_tokens(requests)
    allowed = max(load.settings.max_prompt_error * intended, PROMPT_SLACK_TOKENS * prompts)
    can_count = tokenizer.is_exact and (tokenizer.has_template or not load.settings.templated)
    if can_count and load.input_tokens and abs(counted - intended) > allowed:
        reason = f"The server counted {counted:,} prompt tokens where {intended:,} were intended."
        flaws.append(Flaw(f"{reason} It may cut prompts short, or have another tokenizer."))
    return flaws


def reply_warnings(metrics: dict[str, Any], requests: pa.Table, load: Load) -> Iterator[str]:
    if metrics["failed"] and metrics["completed"]:
        yield f"{metrics['failed']} requests failed and are left out of the metrics."
    if metrics.get("short_outputs") and load.settings.ignore_eos:
        yield f"{metrics['short_outputs']} replies had fewer tokens than were asked for."
    if metrics.get("token_source") in ("tokenizer", "mixed"):
        yield "The server reported no token counts, so they were counted with the tokenizer."
    if uncounted := int((numbers(requests, "input_tokens")[succeeded(requests)] == 0).sum()):
        yield f"The server did not count {uncounted} of the prompts, so the input token figures are too low."


def drift_warnings(requests: pa.Table, max_drift: float) -> list[str]:
    intended, counted, _ = _prompt_tokens(requests)
    if abs(counted - intended) > max_drift * intended:
        return [f"The server counted {counted} prompt tokens, not {intended}."]
    return []


def _prompt_tokens(requests: pa.Table) -> tuple[int, int, int]:
    """The tokens that were intended, those that the server counted, and the number of their prompts.

    Only the server can count a prompt that has tools or images, say, so it is left out.
    """
    intended, counted = numbers(requests, "intended_input_tokens"), numbers(requests, "input_tokens")
    known = succeeded(requests) & ~np.isnan(intended)
    return int(intended[known].sum()), int(counted[known].sum()), int(known.sum())


def without_buffered_metrics(
    metrics: Mapping[str, Any], requests: pa.Table, goodput: Container[str], several_replies: bool
) -> tuple[dict[str, Any], list[str]]:
    """Returns the metrics without those that would describe a buffer, and a warning if there are such."""
    spoiled: tuple[str, ...] = (
        (*_FROM_DECODING, "request_goodput") if "tpot_ms" in goodput else _FROM_DECODING
    )
    if several_replies:
        warning = (
            "Requests that ask for several replies with `n` mix their chunks, so they have no TPOT or ITL."
        )
    elif whole := _buffered_replies(requests):
        warning = (
            f"{whole} replies arrived all at once, as they do through a gateway that buffers them. "
            "TPOT and ITL cannot be measured, and TTFT includes the time to generate the whole reply."
        )
    elif _come_in_bursts(requests):
        spoiled = ("_itl_",)
        warning = (
            "Most chunks arrived together with the one before, as they do through a gateway that buffers "
            "them. ITL cannot be measured, TTFT may be too high, and TPOT may be too low."
        )
    else:
        return dict(metrics), []
    kept = {name: value for name, value in metrics.items() if not any(word in name for word in spoiled)}
    return kept | {"thin_percentiles": [name for name in kept["thin_percentiles"] if name in kept]}, [warning]


def _buffered_replies(requests: pa.Table) -> int:
    """How many replies came whole, or 0 if they are too few to matter."""
    ttft, e2el, tokens = (numbers(requests, name) for name in ("ttft_ms", "e2el_ms", "output_tokens"))
    several = tokens > 1
    held = several & (tpot_of(ttft, e2el, tokens) < _SLOW_MS) & (e2el - ttft < _MAX_STREAMING_SHARE * e2el)
    return int(held.sum()) if held.sum() > _MAX_BUFFERED_SHARE * several.sum() else 0


def _come_in_bursts(requests: pa.Table) -> bool:
    gaps = all_gaps(requests["itl_ms"][:_SAMPLED_REQUESTS])
    return bool(len(gaps) and np.median(gaps) < _AT_ONCE_MS and gaps.mean() >= _SLOW_MS)


def client_outcome(reports: Sequence[ClientReport]) -> tuple[dict[str, Any], list[Flaw]]:
    """The client's columns, and how it spoiled the figures. Call it before `request_table` empties these."""
    lags_s = [np.asarray(report.lags_s) for report in reports]
    harms = [*_idle_users(reports), *_late_first_tokens(reports), *_late_chunks(reports)]
    flaws = [Flaw(f"The load generator could not keep up: {harm}.", may_pass=True) for harm in harms[:1]]
    columns: dict[str, Any] = {
        "client_processes": len(reports),
        "client_cpu": max(report.cpu for report in reports),
        "client_lag_p99_ms": max(float(np.percentile(lags, 99)) * 1000 for lags in lags_s),
        "client_saturated": bool(flaws),
    }
    if gave_up := next((report.gave_up for report in reports if report.gave_up), None):
        errors = [sent.reply.error for report in reports for sent in report.sent if sent.reply.error]
        error = f"The point was stopped early, after {len(errors):,} requests had failed. {errors[-1]}"
        columns |= {"status": gave_up, "error": error}
    # A long pause may also be why requests failed, so it must not leave the server with the blame.
    paused_s = max(float(lags[lags >= PAUSE_S].sum()) for lags in lags_s)
    if paused_s > max(_RUINOUS_PAUSES * max(report.ticks_s[-1] for report in reports), _LONG_PAUSE_S):
        error = (
            f"The load generator was paused for {paused_s:.1f} s, by a signal or for lack of CPU or memory, "
            "so the metrics include time that was not the server's."
        )
        return columns | {"status": Status.CLIENT_PAUSED, "error": error}, [Flaw(error, may_pass=True)]
    return columns, flaws


def _idle_users(reports: Sequence[ClientReport]) -> Iterator[str]:
    """A closed loop's user who is slow to send again lightens the load, and shows in no latency."""
    sent = [one for report in reports for one in _succeeded(report) if one.request.due_s is None]
    idle_s = sum(one.held_s for one in sent if one.held_s > _NOTICEABLE_IDLE_S)
    if not idle_s:
        return
    busy_s = sum(one.reply.times[-1] - one.start_s for one in sent)
    share = idle_s / (idle_s + busy_s)
    span_s = max(one.reply.times[-1] for one in sent)
    if share > _MAX_IDLE and share * span_s > _NOTICEABLE_S:
        yield f"its users stood idle for {share:.0%} of the time, so the load was lighter than was asked for"


def _late_first_tokens(reports: Sequence[ClientReport]) -> Iterator[str]:
    """A request that was due counts our delay in sending it, and any request our delay in reading it."""
    delays, ttfts = [], []
    for report in reports:
        sent = _succeeded(report)
        firsts = np.array([one.reply.times[0] for one in sent])
        merged = np.array(
            [len(one.reply.times) > 1 and one.reply.times[1] == one.reply.times[0] for one in sent]
        )
        held = np.array([0 if one.request.due_s is None else one.held_s for one in sent])
        delays.append(held + _read_late_s(report, firsts, merged))
        ttfts.append(firsts - np.array([one.start_s for one in sent]))
    delay_s, ttft_s = np.concatenate(delays), np.concatenate(ttfts)
    late = delay_s > np.maximum(_NOTICEABLE_S, _SHARE_OF_TTFT * ttft_s)
    if late.sum() > _MAX_LATE_REQUESTS * len(late):
        some = f"{late.sum():,} of {len(late):,} requests"
        yield f"it added up to {delay_s.max() * 1000:,.0f} ms to the TTFT of {some}"


def _late_chunks(reports: Sequence[ClientReport]) -> Iterator[str]:
    late = chunks = 0
    for report in reports:
        sent = _succeeded(report)
        for one in sent[:: len(sent) // _SAMPLED_REQUESTS + 1]:
            times = np.frombuffer(one.reply.times)
            merged = np.diff(times) == 0
            late += int((_read_late_s(report, times[:-1], merged) > _NOTICEABLE_S).sum())
            chunks += len(merged)
    if late > _MAX_LATE_CHUNKS * chunks:
        yield f"it read {late / chunks:.0%} of the chunks late, so the gaps between them are its own"


def _read_late_s(report: ClientReport, times_s: Numbers, merged: np.ndarray[Any, Any]) -> Numbers:
    """How much earlier each chunk may have arrived, going by how long the loop had been held up by then.

    The kernel's timestamp is right however late a chunk is read, unless the next chunk came in the same read.
    """
    ticks_s, lags_s = np.frombuffer(report.ticks_s), np.frombuffer(report.lags_s)
    following = np.minimum(np.searchsorted(ticks_s, times_s), len(ticks_s) - 1)
    held_up_s = np.clip(times_s - (ticks_s - lags_s)[following], 0, lags_s[following])
    return np.where(merged, held_up_s, 0) if report.stamped else held_up_s


def _succeeded(report: ClientReport) -> list[SentRequest]:
    return [one for one in report.sent if one.reply.status == "ok"]
