"""The one place where a stored row gets what the release that wrote it did not know."""

from sweep.analysis.names import own_axes
from sweep.analysis.validity import Flaw, validity_columns
from sweep.metrics import thin_percentiles
from sweep.store.files import Row

_STEADY_LATENCIES = ("median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "p99_tpot_ms")


def upgraded_server(row: Row) -> Row:
    """Version 0.1 gave a point, an eval or a boot the values of axes that do not apply to its server."""
    if not row.get("axes"):
        return row
    is_split = any(worker["role"] == "prefill" for worker in row["workers"] or ())
    return row | {"axes": own_axes(row["axes"], is_split=is_split)}


def upgraded_point(row: Row) -> Row:
    if row.get("valid") is not None:
        return row
    row = row | _thin(row) | _overload(row) | _after_burst(row)
    return row | validity_columns(row, _flaws(row))


def _thin(row: Row) -> Row:
    if row.get("thin_percentiles") is not None or not row.get("completed"):
        return {}
    samples = dict.fromkeys(("ttft", "tpot", "e2el"), int(row["completed"]))
    return {"thin_percentiles": thin_percentiles(samples)}


def _overload(row: Row) -> Row:
    """A counted point's drain lowers its rate too, so its first tokens must also have come late."""
    offered, served = row.get("request_rate"), row.get("request_throughput")
    if not offered or served is None or row.get("overloaded") is not None:
        return {}
    sending_ms = 1000 * (row.get("num_requests") or 0) / offered
    queued = row.get("settled") is False or (row.get("p99_ttft_ms") or 0) > 0.1 * sending_ms
    return {"overloaded": queued and served < 0.9 * offered}


def _after_burst(row: Row) -> Row:
    steady = {name: row[f"steady_{name}"] for name in _STEADY_LATENCIES if row.get(f"steady_{name}")}
    if not steady or row.get("measure") == "steady" or row.get("request_rate") or row["concurrency"] == 1:
        return {}
    thin = [name for name in steady if f"steady_{name}" in (row.get("thin_percentiles") or ())]
    return {"after_burst_ms": steady, "after_burst_thin": thin}


def _flaws(row: Row) -> list[Flaw]:
    """Version 0.1 kept some of these only as the text of a warning."""
    reasons, warnings = [], row.get("warnings") or ()
    if row.get("client_saturated"):
        reasons.append("The load generator could not keep up, so the figures include its own delay.")
    if row.get("settled") is False and not row.get("overloaded"):
        reasons.append("The steady point ended before its throughput was known.")
    if any(text.startswith("The users fell into step") for text in warnings):
        reasons.append("The users fell into step, and the point ended before the wave had settled.")
    was_reset = (row.get("cache_reset") or "").startswith("ok")
    if not was_reset and any(text.startswith("The prefix cache already held") for text in warnings):
        reasons.append("The prefix cache already held prompts of this point.")
    return list(map(Flaw, reasons))
