"""Decides whether a point passed, and warns of anything that could make its metrics misleading."""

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
    rows: list[RequestRow] = requests.select(["status", "error", "intended_input_tokens"]).to_pylist()
    outcome = {"status": Status.OK, "error": None, "warnings": _warnings(metrics, rows, load)}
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
        warnings.append(f"{metrics['over_context']} requests were longer than the context and were not sent.")
    if metrics.get("short_outputs") and load.ignore_eos:
        warnings.append(f"{metrics['short_outputs']} replies had fewer tokens than were asked for.")
    if metrics.get("token_source") in ("tokenizer", "mixed"):
        warnings.append("The server reported no token counts, so they were counted with the tokenizer.")
    if metrics.get("client_saturated"):
        warnings.append("The load generator could not keep up, so latencies include its own delay.")
    reached = metrics.get("max_concurrent_requests")
    if reached and load.concurrency and not load.request_rate and reached < load.concurrency:
        warnings.append(f"At most {reached} requests ran at once, not the {load.concurrency} asked for.")
    intended = sum(row["intended_input_tokens"] or 0 for row in rows if row["status"] == "ok")
    if intended and abs(metrics["total_input_tokens"] - intended) > _MAX_PROMPT_DRIFT * intended:
        warnings.append(f"The server counted {metrics['total_input_tokens']} prompt tokens, not {intended}.")
    return warnings
