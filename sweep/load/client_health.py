"""Whether the load generator itself held a point back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sweep.load.records import PAUSE_S, ClientReport
from sweep.status import Status

_SATURATED_CPU = 0.9
_SATURATED_LAG_MS = 20
_LONG_PAUSE_S = 1
_NOTABLE_PAUSES, _RUINOUS_PAUSES = 0.02, 0.1  # as shares of the point's time


def client_columns(reports: Sequence[ClientReport], duration_s: float, waited: bool) -> dict[str, Any]:
    """Returns the client's columns and warnings. `waited` says that prompts were not ready in time."""
    cpu, lags_s = max(report.cpu for report in reports), [np.asarray(report.lags_s) for report in reports]
    lag_ms = max(float(np.percentile(lags, 99)) * 1000 for lags in lags_s)
    paused_s = max(float(lags[lags >= PAUSE_S].sum()) for lags in lags_s)
    paused = (
        f"The load generator was paused for {paused_s:.1f} s, by a signal or for lack of CPU or memory, "
        "so the metrics include time that was not the server's."
    )
    warnings = []
    if paused_s > min(_NOTABLE_PAUSES * duration_s, _LONG_PAUSE_S):
        warnings.append(paused)
    if cpu >= _SATURATED_CPU or lag_ms >= _SATURATED_LAG_MS:
        warnings.append("The load generator could not keep up, so latencies include its own delay.")
    if waited:
        warnings.append("The load generator had to wait for prompts, so it sent less than was asked for.")
    columns = {
        "client_processes": len(reports),
        "client_cpu": cpu,
        "client_lag_p99_ms": lag_ms,
        "client_saturated": bool(warnings),
        "warnings": warnings,
    }
    if paused_s > max(_RUINOUS_PAUSES * duration_s, _LONG_PAUSE_S):
        columns |= {"status": Status.CLIENT_PAUSED, "error": paused}
    return columns
