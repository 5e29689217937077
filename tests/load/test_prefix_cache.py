"""A server's prefix cache must not make a point's result depend on the points that ran before it."""

from collections import Counter

import pytest

from sweep.engines import get_engine
from tests.load.server import Call, Server, healthy

BLOCK_TOKENS, PREFILL_S_PER_TOKEN = 8, 0.001


async def prefill(call):
    """The first token takes a millisecond for each prompt token that is not in the cache."""
    server, prompt = call.server, call.request["prompt"]
    prefixes = {tuple(prompt[:end]) for end in range(BLOCK_TOKENS, len(prompt) + 1, BLOCK_TOKENS)}
    cached = BLOCK_TOKENS * len(prefixes & server.cache)
    server.cache |= prefixes
    server.counters.update(
        prompt_tokens=len(prompt), prefix_cache_hits=cached, generation_tokens=call.request["max_tokens"]
    )
    await healthy(call, first_s=(len(prompt) - cached) * PREFILL_S_PER_TOKEN)


class CachingServer(Server):
    """Keeps every prefix for ever, and counts its hits as vLLM does."""

    def __init__(self, count):
        self.cache, self.counters = set(), Counter()
        super().__init__(count, prefill, prefill)

    async def route(self, head, length, reader, writer, reused):
        if not head.startswith("GET /metrics"):
            return await super().route(head, length, reader, writer, reused)
        text = "".join(f"vllm:{name}_total {value}\n" for name, value in self.counters.items())
        return await Call(self, head, b"", writer, reused).reply(200, text.encode())


def measured(row, requests):
    """Keeps what a busy machine cannot change. It can delay a first token, but never hasten one."""
    prefill_ms = row["total_input_tokens"] * (1 - row["prefix_cache_hit_rate"]) * PREFILL_S_PER_TOKEN * 1000
    assert sum(request["ttft_ms"] for request in requests) >= prefill_ms
    return {
        name: row[name] for name in ("status", "completed", "total_input_tokens", "prefix_cache_hit_rate")
    }


@pytest.mark.parametrize(("shared_tokens", "hit_rate"), [(0, 0), (32, 3 / 8)])
def test_points_measure_the_same_in_either_order(shared_tokens, hit_rate, serve, measure):
    """Where half of each prompt is shared, that half is a hit for three requests of the four."""
    load = {
        "isl": 64,
        "osl": 1,
        "engine": get_engine("vllm"),
        "num_requests": 4,
        "warmup_requests": 2,
        "shared_prefix_tokens": shared_tokens,
    }

    def run(server, order):
        return {users: measured(*measure(server, concurrency=users, **load)) for users in order}

    server = serve(kind=CachingServer)
    upwards, downwards = run(server, [1, 2, 4]), run(serve(kind=CachingServer), [4, 2, 1])
    assert upwards == downwards
    assert {(row["status"], row["prefix_cache_hit_rate"]) for row in upwards.values()} == {("ok", hit_rate)}
    # The same prompts do hit the cache, so the server would have shown any that two points shared.
    assert run(server, [4])[4]["prefix_cache_hit_rate"] == 1
