"""Sessions on real vLLM on the CPU, with a prefix cache that holds two of them but not four."""

import pytest

from tests.engines.sweeps import assert_counts_are_the_servers_own, sweep
from tests.sessions.traces import call, trace, write

pytestmark = [pytest.mark.engines, pytest.mark.slow, pytest.mark.timeout(1500)]


def test_the_hit_rate_is_the_ideal_one_until_the_sessions_outgrow_the_cache(tmp_path, vllm_cpu):
    session = trace(*(call(turn, 54 + 3 * turn, tail=0) for turn in range(4)), system_tokens=64)
    load = ("workload=sessions", f"load.file={write(tmp_path, *[session] * 4)}", "concurrency=[1,4]")
    flags = ("max-model-len=1100", "block-size=32", "num-gpu-blocks-override=72", "max-num-seqs=1")
    server = ("+exp=quickstart", "hardware=cpu", *vllm_cpu, *(f"+server.args.{flag}" for flag in flags))
    results = sweep(tmp_path / "results", *server, *load)
    fits, outgrows = sorted(results.points, key=lambda row: row["concurrency"])
    assert_counts_are_the_servers_own(fits)
    assert fits["gpu_cache_hit_rate"] == pytest.approx(fits["ideal_cache_hit_rate"], abs=0.02)
    assert outgrows["gpu_cache_hit_rate"] < outgrows["ideal_cache_hit_rate"] / 2
    assert len(results.boots) == 1  # the reset was seen to empty the cache
