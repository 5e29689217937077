"""Decides whether a point passed, and warns of anything that could make its metrics misleading."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from sweep.columns.points import RequestRow
from sweep.plan.values import Load
from sweep.status import Status

_MAX_PROMPT_DRIFT = 0.02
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
