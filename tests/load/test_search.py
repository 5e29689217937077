"""The search for the highest concurrency within limits."""

import math
import random

import pytest

from sweep.model import Search
from sweep.strategy.grid import next_concurrency
from tests.load.server import frozen, healthy

WHOLE_RANGE = Search((), 1, 1024)


def search(meets):
    """The highest concurrency that passed, and how many steps that took."""
    passed = {}
    while level := next_concurrency(WHOLE_RANGE, passed):
        assert level not in passed
        passed[level] = meets(level)
    return max((level for level, ok in passed.items() if ok), default=0), len(passed)


def test_every_limit_is_found_within_two_percent():
    for limit in range(1025):
        found, steps = search(lambda level, limit=limit: level <= limit)
        assert limit / 1.02 <= found <= limit
        assert steps <= 12


@pytest.mark.parametrize(("noise", "fewest_hits"), [(0.02, 0.99), (0.03, 0.95)])
def test_with_noise_the_limit_is_found_within_five_percent(noise, fewest_hits):
    """Latency is in proportion to concurrency. Below 20 users, one user is more than 5%."""
    generator, hits = random.Random(0), []
    for _ in range(2000):
        limit = math.exp(generator.uniform(0, math.log(1024)))
        found, steps = search(lambda level, limit=limit: level * generator.gauss(1, noise) <= limit)
        assert steps <= 12
        hits.append(abs(found - int(limit)) <= max(0.05 * limit, 1))
    assert sum(hits) / len(hits) >= fewest_hits


SEARCH = ("search=true", "concurrency=1..1024", "limits.p99_ttft_ms=200", "osl=1", "load.requests_per_user=1")


async def slow_above_23(call):
    await call.send(after_s=0.05)  # by now the whole wave has come
    await healthy(call, first_s=0.3 if call.server.in_flight > 23 else 0.01)


def within_limit(run):
    return {row["concurrency"]: row["p99_ttft_ms"] <= 200 for row in run.points if row["status"] == "ok"}


def test_a_search_finds_the_servers_knee_and_starts_again_if_the_server_was_lost(serve, sweep):
    async def dies_at_the_third_step(call):
        if call.number <= 32 + 6:
            return await slow_above_23(call)
        call.server.die()
        return await frozen(call)

    dying = serve(dies_at_the_third_step)
    first = sweep(dying.url, *SEARCH)
    assert (first.status, within_limit(first)) == (1, {32: False, 6: True})
    dying.stop()

    revived = serve(slow_above_23, port=dying.port)
    second = sweep(revived.url, *SEARCH)
    outcomes = within_limit(second)
    assert (second.status, outcomes[23], outcomes[24]) == (0, True, False)
    assert len(outcomes) == len(second.points) <= 12
    assert len(revived.prompts) == sum(outcomes)
