"""Whether the load generator's own delays spoiled a point. A busy client that did no harm does not count."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sweep.analysis.validity import Flaw
from sweep.core.status import Status
from sweep.load.records import PAUSE_S, ClientReport, SentRequest
from sweep.load.summary import Numbers

_NOTICEABLE_S = 0.02  # an operating system may keep any process waiting for less
_SHARE_OF_TTFT, _MAX_LATE_REQUESTS = 0.05, 0.01
_MAX_LATE_CHUNKS, _SAMPLED_REQUESTS = 0.05, 256
_NOTICEABLE_IDLE_S, _MAX_IDLE = 0.01, 0.02  # between two requests of a user, and as a share of its time
_LONG_PAUSE_S, _RUINOUS_PAUSES = 1, 0.1  # the second is a share of the point's time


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
