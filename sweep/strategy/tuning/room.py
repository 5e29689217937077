"""What is known of a candidate before it boots: how many requests its batch and its KV cache can hold."""

from collections.abc import Mapping, Sequence
from math import inf
from statistics import fmean

from sweep.engines import get_engine
from sweep.model import Point, Server, Work
from sweep.plan.loads import requests_that_fit
from sweep.strategy.tuning.models import Batch
from sweep.strategy.tuning.optimiser import Foresight

_MAX_LOADS = 5_000  # of all the candidates; predicting more of them would take seconds for each choice


def batch_limit(server: Server) -> int | None:
    """The most requests that its flags let it run at once. Prefill and decode workers have no one limit."""
    if server.role != "aggregated":
        return None
    total = sum(_rank_limit(worker) * _ranks(worker) for worker in server.workers)
    return int(total) if total < inf else None


def seems_to_overfill(point: Point) -> bool:
    """Whether it has more users than its server should be able to run at once."""
    return not (point.search or point.load.is_open_loop) and _batch(point).waiting > 0


def foresight(works: Mapping[str, Work], *, has_limits: bool) -> Foresight:
    """Where nothing is known to bound a batch, it is taken to be the largest of those that are known."""
    sizes = {name: max(_batch(point).running for point in work.points) for name, work in works.items()}
    largest = max((size for size in sizes.values() if size < inf), default=1)
    points = [(name, point) for name, work in works.items() for point in work.points]
    is_fixed = not any(point.search or point.load.is_open_loop for _, point in points)
    loads = None
    if has_limits and is_fixed and len(points) <= _MAX_LOADS:
        loads = {(name, point.load.concurrency or 1): _batch(point) for name, point in points}
    return Foresight(
        batches={name: min(size, largest) for name, size in sizes.items()},
        sizing=_sizing_settings([point for _, point in points]),
        may_be_unused=has_limits or not is_fixed,
        doubted={name for name, work in works.items() if any(w.fit.doubt for w in work.server.workers)},
        loads=loads,
    )


def _sizing_settings(points: Sequence[Point]) -> set[str]:
    """A flag that sizes the cache is one only if its effect on the batch is known."""
    engines = [get_engine(name) for name in {str(point.server.engine) for point in points}]
    flags = {engine.batch_flag for engine in engines}
    if all(_cached_requests(point) < inf for point in points):
        flags.update(flag for engine in engines for flag in engine.cache_size_flags)
    return {f"args.{flag}" for flag in flags}


def _batch(point: Point) -> Batch:
    """On each data-parallel rank, as that is where requests share the cost of a step."""
    decoders = point.server.decoders
    ranks = sum(map(_ranks, decoders))
    users = (point.load.concurrency or inf) / ranks
    if point.search and not point.load.is_open_loop:
        users = point.search.highest / ranks
    running = max(min(users, _cached_requests(point) / ranks, _rank_limit(decoders[-1])), 1)
    return Batch(running, users - running if users > running else 0, (point.server.gpus or 1) / ranks)


def _cached_requests(point: Point) -> float:
    """More run than would fit at their full length, since on average each has only half of its reply."""
    if (fitting := requests_that_fit(point)) is None:
        return inf
    if not (point.load.input_tokens and point.load.output_tokens):
        return fitting
    inputs, outputs = fmean(point.load.input_tokens), fmean(point.load.output_tokens)
    return fitting * (inputs + outputs) / (inputs + outputs / 2)


def _rank_limit(worker: Server) -> float:
    assert worker.layout
    return get_engine(str(worker.engine)).batch_limit(worker.flags, worker.layout) or inf


def _ranks(worker: Server) -> int:
    assert worker.layout
    return worker.layout.dp_ranks
