"""Finds out whether something on the way held chunks back, so that their times are not the server's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from sweep.load.summary import numbers

_AT_ONCE_MS = 0.05  # no model makes tokens this fast
_SLOW_MS = 1
_MAX_STREAMING_SHARE = 0.02  # of a reply's time, if its tokens also came faster than _SLOW_MS
_MAX_BUFFERED_SHARE = 0.05
_SAMPLED_REQUESTS = 256
_FROM_DECODING = ("_itl_", "_tpot_", "_pace_", "output_throughput_per_user")


def without_buffered_metrics(
    metrics: Mapping[str, Any], requests: pa.Table, goodput: Mapping[str, float], several_replies: bool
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
    e2el, streaming, gaps = e2el[several], (e2el - ttft)[several], tokens[several] - 1
    held = (streaming < _SLOW_MS * gaps) & (streaming < _MAX_STREAMING_SHARE * e2el)
    count = int(held.sum())
    return count if count > _MAX_BUFFERED_SHARE * len(held) else 0


def _come_in_bursts(requests: pa.Table) -> bool:
    chunks = requests["itl_ms"][:_SAMPLED_REQUESTS].chunks
    gaps = np.concatenate([chunk.flatten().to_numpy() for chunk in chunks] or [[]])
    return bool(len(gaps) and np.median(gaps) < _AT_ONCE_MS and gaps.mean() >= _SLOW_MS)
