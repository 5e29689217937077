"""Decides whether a point's requests succeeded, and whether its figures are those that its row names."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from sweep.analysis.validity import REPLY_COLUMNS, Flaw, short_replies
from sweep.core.status import Status
from sweep.core.tokenizer import Tokenizer
from sweep.load.summary import all_gaps, numbers, succeeded, tpot_of
from sweep.model import Load

PROMPT_SLACK_TOKENS = 4  # a server may add a few special tokens
_SERVER_LOST = (Status.STALLED, Status.UNREACHABLE)  # a request that fails so gives the point its status

_AT_ONCE_MS = 0.05  # no model makes tokens this fast
_SLOW_MS = 1
_MAX_STREAMING_SHARE = 0.02  # of a reply's time, if its tokens also came faster than _SLOW_MS
_MAX_BUFFERED_SHARE = 0.05
_SAMPLED_REQUESTS = 256
_FROM_DECODING = ("_itl_", "_tpot_", "_pace_", "output_throughput_per_user")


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
