"""Checks an engine's counters against the point that they should describe."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from sweep.load.summary import numbers
from sweep.serve.telemetry import counter_metrics

_MAX_DISAGREEMENT = 0.05
_DRAFT_OVERSHOOT = 8  # tokens that a request's last speculative step may make beyond its limit


def checked_counters(
    before: Mapping[str, float], after: Mapping[str, float], requests: pa.Table, in_flight: int
) -> tuple[dict[str, float], list[str]]:
    """Returns the metrics from the counters, or else a warning that they did not count this point alone."""
    if "output_tokens" not in before or "output_tokens" not in after:
        return {}, []
    left_out = "The figures from /metrics are left out."
    if not all(after.get(name, 0) - before.get(name, 0) >= 0 for name in {*before, *after}):
        return {}, [
            f"The server's counters fell, so it restarted or several replicas answer in turn. {left_out}"
        ]
    metrics, outputs = counter_metrics(before, after), numbers(requests, "output_tokens")
    ours, theirs = int(np.nansum(outputs)), metrics["server_output_tokens"]
    unseen = numbers(requests, "max_tokens")[
        np.isnan(outputs) & ~np.isnan(numbers(requests, "start_s"))
    ].sum()
    unseen += _DRAFT_OVERSHOOT * len(outputs) * ("acceptance_length" in metrics)
    slack = _MAX_DISAGREEMENT * ours + in_flight  # the counters may be a step behind
    if not ours or ours - slack <= theirs <= ours + unseen + slack:
        return metrics, []
    cause = "it has other traffic, or several replicas" if theirs > ours else "it may have several replicas"
    return {}, [f"The server counted {theirs:,} output tokens where {ours:,} arrived, so {cause}. {left_out}"]
