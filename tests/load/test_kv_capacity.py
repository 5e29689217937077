from functools import partial

import pytest

from sweep.engines import get_engine
from tests.load.server import Call, Server, healthy

FULL_CACHE = """\
vllm:cache_config_info{engine="0",kv_cache_size_tokens="360",num_gpu_blocks="46"} 1.0
vllm:cache_config_info{engine="1",kv_cache_size_tokens="360",num_gpu_blocks="46"} 1.0
vllm:num_requests_running{engine="0"} 10.0
vllm:num_requests_waiting{engine="0"} 3.0
vllm:kv_cache_usage_perc{engine="0"} 0.98
"""


class Full(Server):
    def __init__(self, count):
        super().__init__(count, partial(healthy, first_s=0.2), model={"owned_by": "vllm"})

    async def route(self, head, length, reader, writer, reused):
        if not head.startswith("GET /metrics"):
            return await super().route(head, length, reader, writer, reused)
        return await Call(self, head, b"", writer, reused).reply(200, FULL_CACHE.encode())


def test_a_row_has_the_capacity_of_all_ranks_and_says_that_it_queued(serve, sweep):
    run = sweep(serve(kind=Full).url, "num_requests=2", "+load.sample_s=0.02")
    assert [(row["kv_capacity_tokens"], row["queued_for_kv"]) for row in run.points] == [(720, True)]
    assert "queued for the KV cache" in (run.folder / "report.md").read_text()


@pytest.mark.parametrize(
    ("engine", "line", "tokens"),
    [
        ("vllm", "CPU KV cache size: 232,960 tokens, Maximum concurrency for 4,096 tokens", "232,960"),
        ("sglang", "max_total_num_tokens=1024, chunked_prefill_size=4096, max_prefill_tokens=16384", "1024"),
    ],
)
def test_the_capacity_is_also_found_in_a_log(engine, line, tokens):
    assert get_engine(engine).capacity_line.findall(line) == [tokens]
