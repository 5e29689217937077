"""What held a point back: the GPUs' bandwidth or their arithmetic, and the prefill or the decode workers."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from sweep.analysis.kv_cache import is_full, mostly
from sweep.analysis.rows import average, grouped, is_open_loop, played_sessions
from sweep.columns import PointRow, SampleRow

Bound = Literal["bandwidth", "arithmetic"]

_IN_TRANSFER = 0.1  # of a decode worker's batch; vLLM counts those whose KV is on its way as waiting


class Bottleneck(NamedTuple):
    side: Literal["prefill", "decode"]
    evidence: str  # a clause


def bound_of(bandwidth_share: float | None, arithmetic_share: float | None) -> Bound | None:
    """The limit that the point would reach first, if it ran ever faster."""
    if bandwidth_share is None or arithmetic_share is None:
        return None
    return "bandwidth" if bandwidth_share >= arithmetic_share else "arithmetic"


def headroom(repeats: Sequence[PointRow]) -> float | None:
    """How many times faster the point would be at the GPUs' limit, for each user and in all.

    That holds only where a faster server is sent more, and where every GPU has a user.
    """
    row = repeats[0]
    batches = (row["replicas"] or 1) * (row["dp"] or 1)
    if (
        is_open_loop(row)
        or played_sessions(row)
        or row["prefill_gpus"]
        or (row["concurrency"] or 0) < batches
    ):
        return None
    bandwidth, arithmetic = average(repeats, "bandwidth_share"), average(repeats, "arithmetic_share")
    return 1 / max(bandwidth, arithmetic) if bandwidth and arithmetic else None


def bottleneck_of(point: PointRow, samples: Sequence[SampleRow]) -> Bottleneck | None:
    """A queue shows the side that holds requests up. Without one, it is the side nearer to its limit.

    A full decode side comes first, because it also keeps the prefill workers from handing over their KV.
    """
    if not point["prefill_gpus"]:
        return None
    prefill, decode = ([s for s in samples if s["worker"].startswith(side)] for side in ("prefill", "decode"))
    if mostly(list(map(is_full, decode))):
        return Bottleneck("decode", "its KV cache was full")
    at_prefill, at_decode = _queue(prefill, 0), _queue(decode, _IN_TRANSFER)
    if at_prefill or at_decode:
        evidence = f"{max(at_prefill, at_decode):,.1f} requests waited there on average"
        return Bottleneck("prefill" if at_prefill > at_decode else "decode", evidence)
    prefill_share, decode_share = point["prefill_limit_share"], point["decode_limit_share"]
    if prefill_share is None or decode_share is None:
        return None
    evidence = f"prefill ran at {prefill_share:.0%} of its GPUs' limit, and decode at {decode_share:.0%}"
    return Bottleneck("prefill" if prefill_share > decode_share else "decode", evidence)


def _queue(samples: Sequence[SampleRow], passing_share: float) -> float:
    """The mean length of one side's queues together, or 0 if it was mostly without one."""
    if not mostly([(s["waiting"] or 0) > passing_share * (s["running"] or 0) for s in samples]):
        return 0
    by_worker = grouped(samples, lambda sample: sample["worker"]).values()
    return sum(sum(sample["waiting"] or 0 for sample in own) / len(own) for own in by_worker)
