"""Whether a point passed, and what its reader should be wary of."""

from typing import Any

import pyarrow as pa

from sweep.plan.values import Load

_PROMPT_DRIFT = 0.02


def judge(figures: dict[str, Any], requests: pa.Table, load: Load) -> dict[str, Any]:
    completed, failed = figures["completed"], figures["failed"]
    outcome = {"status": "ok", "error": None, "warnings": _warnings(figures, requests, load)}
    if completed and failed <= load.max_failed_fraction * (completed + failed):
        return outcome
    records = requests.select(["status", "error"]).to_pylist()
    kinds = [kind for kind in figures["failures"] if kind != "not_sent"] or ["over_context"]
    example = next((record["error"] for record in records if record["status"] == kinds[0]), "")
    counts = ", ".join(f"{count} {kind}" for kind, count in figures["failures"].items())
    return outcome | {
        "status": next((kind for kind in ("stalled", "unreachable") if kind in kinds), "requests_failed"),
        "error": f"{completed} of {len(records)} requests succeeded ({counts or 'none was sent'}). {example}",
    }


def _warnings(figures: dict[str, Any], requests: pa.Table, load: Load) -> list[str]:
    warnings = []
    if figures["failed"] and figures["completed"]:
        warnings.append(f"{figures['failed']} requests failed and are in no figure.")
    if figures["over_context"]:
        warnings.append(f"{figures['over_context']} requests were longer than the context and were not sent.")
    if figures.get("short_outputs") and load.ignore_eos:
        warnings.append(f"{figures['short_outputs']} replies had fewer tokens than were asked for.")
    if figures.get("token_source") in ("tokenizer", "mixed"):
        warnings.append("The server gave no usage, so tokens were counted with the tokenizer.")
    if figures.get("client_saturated"):
        warnings.append("The load generator could not keep up, so latencies include its own delay.")
    reached = figures.get("max_concurrent_requests")
    if reached and load.concurrency and not load.request_rate and reached < load.concurrency:
        warnings.append(f"At most {reached} requests ran at once, not {load.concurrency}.")
    lengths = requests.select(["status", "intended_input_tokens"]).to_pylist()
    intended = sum(record["intended_input_tokens"] or 0 for record in lengths if record["status"] == "ok")
    if intended and abs(figures["total_input_tokens"] - intended) > _PROMPT_DRIFT * intended:
        warnings.append(f"The server counted {figures['total_input_tokens']} prompt tokens, not {intended}.")
    return warnings
