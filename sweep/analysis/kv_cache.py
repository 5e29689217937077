"""Where a server's KV cache fills, and whether a point's requests had to wait for it."""

from collections.abc import Sequence

from sweep.analysis.rows import grouped, played_sessions
from sweep.columns import PointRow, SampleRow

FULL = 0.9
MOSTLY = 0.5  # of the samples; a queue that is shorter-lived is the opening burst


def mostly(holds: Sequence[bool]) -> bool:
    """Whether something was true in enough of a point's samples to have lasted."""
    return sum(holds) > max(MOSTLY * len(holds), 2)


def has_a_lasting_queue(samples: Sequence[SampleRow]) -> bool:
    """`samples` are one worker's."""
    return mostly([bool(sample["waiting"]) for sample in samples])


def is_full(sample: SampleRow) -> bool:
    """One more request like those that it holds would nearly fill it, and replies need room to grow."""
    use, running = sample["kv_use"] or 0, sample["running"] or 0
    return use + (use / running if running else 0) >= FULL


def queued_in(samples: Sequence[SampleRow]) -> bool | None:
    """Whether any worker's requests waited for its cache. None if no sample shows a queue's length."""
    if all(sample["waiting"] is None for sample in samples):
        return None
    return any(
        has_a_lasting_queue(own) and any(is_full(sample) for sample in own if sample["waiting"])
        for own in grouped(samples, lambda sample: sample["worker"]).values()
    )


def waited_for_cache(row: PointRow) -> bool:
    """An engine preempts a request when its cache is full, and the request then waits again."""
    return bool(row["queued_for_kv"] or row["preemptions"])


def requests_held(rows: Sequence[PointRow]) -> float | None:
    """How many requests like these points' fit at once in the caches of the workers that decode them."""
    rows = [row for row in rows if row["kv_capacity_tokens"] and row["completed"]]
    if not (tokens := sum(map(_own_tokens, rows))):
        return None
    workers = sum(worker["role"] != "prefill" for worker in rows[0]["workers"] or ()) or 1
    capacity = min(row["kv_capacity_tokens"] or 0 for row in rows)
    return workers * capacity * sum(row["completed"] or 0 for row in rows) / tokens


def _own_tokens(row: PointRow) -> int:
    """A prefix that requests share is cached once. A session's hits are its own history, so they count."""
    shared = 0 if played_sessions(row) else row["prefix_cache_hit_tokens"] or 0
    return max((row["total_input_tokens"] or 0) - shared, 0) + (row["total_output_tokens"] or 0)
