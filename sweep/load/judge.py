"""Decides whether a point's requests succeeded, and whether they were the ones that its row names."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from sweep.analysis.validity import Flaw
from sweep.columns.points import RequestRow
from sweep.core.status import Status
from sweep.load.summary import numbers
from sweep.model import Load

_MAX_PROMPT_DRIFT = 0.02
_MAX_SHORTFALL = 0.05  # of the output tokens that were asked for
PROMPT_SLACK_TOKENS = 4  # a server may add a few special tokens
_SERVER_LOST = (Status.STALLED, Status.UNREACHABLE)  # a request that fails so gives the point its status


def judge(metrics: dict[str, Any], requests: pa.Table, load: Load) -> dict[str, Any]:
    """Returns the point's `status`, `error` and `warnings`."""
    completed, failed = metrics["completed"], metrics["failed"]
    needed = ["status", "error", "intended_input_tokens", "input_tokens"]
    rows: list[RequestRow] = requests.select(needed).to_pylist()
    warnings = [*_warnings(metrics, rows, load), *metrics.get("warnings", ())]
    outcome = {
        "status": metrics.get("status", Status.OK),
        "error": metrics.get("error"),
        "warnings": warnings,
    }
    if outcome["status"] != Status.OK:  # a paused client may also be why requests failed
        return outcome
    if completed and failed <= load.max_failed_fraction * (completed + failed):
        return outcome
    kinds = [kind for kind in metrics["failures"] if kind != "not_sent"] or ["over_context"]
    example = next((row["error"] for row in rows if row["status"] == kinds[0]), "")
    counts = ", ".join(f"{count} {kind}" for kind, count in metrics["failures"].items())
    status = next((kind for kind in _SERVER_LOST if kind in kinds), Status.REQUESTS_FAILED)
    error = f"{completed} of {len(rows)} requests succeeded ({counts or 'none was sent'}). {example}"
    return outcome | {"status": status, "error": error}


def wrong_lengths(requests: pa.Table, load: Load, can_count_prompts: bool) -> list[Flaw]:
    """A row must not be labelled with lengths that the server did not work on."""
    flaws, ok = [], np.array(requests["status"].to_pylist()) == "ok"
    asked, made = (numbers(requests, name)[ok] for name in ("max_tokens", "output_tokens"))
    is_counted = np.array(requests["token_source"].to_pylist())[ok] == "server"
    missing = np.maximum(asked - made, 0)[is_counted].sum()
    if load.ignore_eos and missing > _MAX_SHORTFALL * asked.sum():
        reason = (
            f"The replies were {missing / asked.sum():.0%} shorter than was asked for, so the server does "
            "not obey ignore_eos. To measure replies that end by themselves, add load.ignore_eos=false."
        )
        flaws.append(Flaw(reason))
    intended, counted = (numbers(requests, name)[ok] for name in ("intended_input_tokens", "input_tokens"))
    known = ~np.isnan(intended)
    intended, counted = intended[known].sum(), counted[known].sum()
    allowed = max(load.max_prompt_error * intended, PROMPT_SLACK_TOKENS * known.sum())
    if can_count_prompts and load.input_tokens and abs(counted - intended) > allowed:
        reason = f"The server counted {counted:,.0f} prompt tokens where {intended:,.0f} were intended."
        flaws.append(Flaw(f"{reason} It may cut prompts short, or have another tokenizer."))
    return flaws


def _warnings(metrics: dict[str, Any], rows: list[RequestRow], load: Load) -> list[str]:
    warnings = []
    if metrics["failed"] and metrics["completed"]:
        warnings.append(f"{metrics['failed']} requests failed and are left out of the metrics.")
    if metrics["over_context"]:
        fate = "ended their streams" if load.plays_sessions else "were not sent"
        warnings.append(f"{metrics['over_context']} requests were longer than the context and {fate}.")
    if metrics.get("short_outputs") and load.ignore_eos:
        warnings.append(f"{metrics['short_outputs']} replies had fewer tokens than were asked for.")
    if metrics.get("token_source") in ("tokenizer", "mixed"):
        warnings.append("The server reported no token counts, so they were counted with the tokenizer.")
    reached = None if load.plays_sessions else metrics.get("max_concurrent_requests")
    if reached and load.concurrency and not load.request_rate and reached < load.concurrency:
        warnings.append(f"At most {reached} requests ran at once, not the {load.concurrency} asked for.")
    # A session's lengths are those before the chat template.
    max_drift = load.max_prompt_error if load.plays_sessions else _MAX_PROMPT_DRIFT
    return [*warnings, *_prompt_warnings([row for row in rows if row["status"] == "ok"], max_drift)]


def _prompt_warnings(completed: list[RequestRow], max_drift: float) -> Iterator[str]:
    """Only the server can count a prompt that has tools or images, say, so it has no intended length."""
    known = [row for row in completed if row["intended_input_tokens"]]
    intended = sum(row["intended_input_tokens"] or 0 for row in known)
    counted = sum(row["input_tokens"] or 0 for row in known)
    if abs(counted - intended) > max_drift * intended:
        yield f"The server counted {counted} prompt tokens, not {intended}."
    if uncounted := sum(row["input_tokens"] == 0 for row in completed):
        yield f"The server did not count {uncounted} of the prompts, so the input token figures are too low."
