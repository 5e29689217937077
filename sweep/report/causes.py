"""Says why a point was slow, where its workers' samples make that clear."""

from collections.abc import Iterator, Sequence

from sweep.analysis.rows import grouped
from sweep.columns import PointRow, SampleRow
from sweep.core.words import counted

_FULL = 0.9  # of the KV cache; a request that needs more than the rest has to wait
_MOSTLY = 0.5  # of the samples; a queue that is shorter-lived is the opening burst
_THROTTLED = 0.25


def cause_of(point: PointRow, samples: Sequence[SampleRow]) -> str | None:
    sentences = [
        f"On {worker}, {cause}." if worker else f"{cause[0].upper()}{cause[1:]}."
        for worker, own in grouped(samples, lambda sample: sample["worker"]).items()
        for cause in _causes(own)
    ]
    if (throttled := point["throttled_fraction"] or 0) >= _THROTTLED:
        sentences.append(f"The GPUs were held back by their power or heat limit {throttled:.0%} of the time.")
    return " ".join(sentences) or None


def _causes(samples: Sequence[SampleRow]) -> Iterator[str]:
    queued = [sample for sample in samples if sample["waiting"]]
    longest = counted(max(sample["waiting"] or 0 for sample in samples), "request")
    if preempted := max(sample["preemptions"] or 0 for sample in samples):
        verb = "was" if preempted == 1 else "were"
        yield f"the KV cache was full, and there {verb} {counted(preempted, 'preemption')}"
    elif len(queued) > max(_MOSTLY * len(samples), 2):
        batches = [sample["running"] or 0 for sample in queued]
        if any((sample["kv_use"] or 0) >= _FULL for sample in queued):
            yield f"the KV cache was full, so up to {longest} waited"
        elif max(batches) and batches.count(max(batches)) > _MOSTLY * len(queued):
            yield f"the batch never grew past {counted(max(batches), 'request')}, so up to {longest} waited"
        else:
            yield f"up to {longest} waited in the queue for most of the point"
