"""Checks an engine's counters against the point that they should describe."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from sweep.load.summary import numbers
from sweep.plan.values import Load
from sweep.serve.telemetry import counter_metrics
from sweep.tokenizer import Tokenizer

_MAX_DISAGREEMENT = 0.05
_DRAFT_OVERSHOOT = 8  # tokens that a request's last speculative step may make beyond its limit
_MIN_COMPUTED = 0.9  # of the prompt tokens that no earlier request of the point had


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


def cache_warnings(hits: float, requests: pa.Table, load: Load, tokenizer: Tokenizer) -> list[str]:
    """Warns if the prefix cache held more of the prompts than the point's own requests put there."""
    total, new = np.nansum(numbers(requests, "input_tokens")), hits and _new_tokens(requests, load, tokenizer)
    if not new or total - hits >= _MIN_COMPUTED * new:
        return []
    return [
        f"The prefix cache already held prompts of this point ({min(hits / total, 1):.0%} of their tokens "
        "were hits), so TTFT and throughput are the cache's. Change load.seed for new prompts."
    ]


def _new_tokens(requests: pa.Table, load: Load, tokenizer: Tokenizer) -> int:
    """How many prompt tokens no earlier request of the point had. It is 0 for own prompts and sessions."""
    indices = np.array(requests["index"])[~np.isnan(numbers(requests, "input_tokens"))].tolist()
    if load.file and load.file.kind != "trace":
        return 0
    templated = load.chat_template and tokenizer.has_template
    common = len(tokenizer.encode(tokenizer.chat([("user", "")]))) if templated else 0
    if not load.file:
        assert load.input_tokens
        return len(indices) * max(load.input_tokens[0] - load.shared_prefix_tokens - common, 0)
    seen, total = set[int](), 0
    for line in (load.file.prompts[index] for index in indices):
        shared = load.trace_block_tokens * sum(block in seen for block in line.hash_ids)
        total += max((line.input_tokens or 0) - shared - common, 0)
        seen.update(line.hash_ids)
    return total
