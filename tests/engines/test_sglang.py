"""Real SGLang on the CPU. Each engine has its own file, so that the two install and run side by side."""

import json

import pytest

from tests.engines.sweeps import SMALL, assert_counts_are_the_servers_own, sweep

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1500)]

# OpenMP's threads spin while they wait for each other, which is very slow when another test has a core.
ONE_THREAD = "+server.env.OMP_NUM_THREADS=1"


def test_sglang_serves_random_chat_and_traced_prompts_on_one_boot(tmp_path, conf):
    blocks = [[1, 2], [1, 3], [4], [1, 2], [4, 5]]
    lines = [
        {"timestamp": 0, "input_length": 512 * len(ids), "output_length": 2, "hash_ids": ids}
        for ids in blocks
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    folder = conf(
        exp__mixed=f"""
defaults: [quickstart]
grid:
  small: {{isl: 64, osl: 16, concurrency: [1, 4], num_requests: 4}}
  chat: {{isl: 80, osl: 16, concurrency: 2, num_requests: 4, load: {{api: chat}}}}
  trace:
    concurrency: 1
    num_requests: 5
    load: {{prompts: trace, pace: closed, file: {tmp_path}/trace.jsonl}}
"""
    )
    results = sweep(tmp_path / "r", "--config-dir", folder, "+exp=mixed", "hardware=cpu", ONE_THREAD)
    *random, trace = results.points
    assert len(results.boots) == 1
    for row in results.points:
        assert_counts_are_the_servers_own(row)
        assert (row["engine_version"], row["cache_reset"][:2]) == ("1.0.1", "ok")
    assert [(row["total_input_tokens"], row["total_output_tokens"]) for row in random] == [
        (4 * 64, 4 * 16),
        (4 * 64, 4 * 16),
        (4 * 80, 4 * 16),
    ]
    assert (random[1]["prefix_cache_hit_rate"] or 0) < 0.02  # SGLang has no counter until its first hit
    assert trace["prefix_cache_hit_tokens"] == pytest.approx(4 * 512, rel=0.01)


@pytest.mark.slow
def test_sglangs_own_client_fills_the_same_table(tmp_path):
    [row] = sweep(tmp_path, "+exp=quickstart", *SMALL, ONE_THREAD, "concurrency=2", "loadgen=sglang").points
    assert (row["status"], row["completed"], row["total_output_tokens"]) == ("ok", 4, 64)
    assert row["median_tpot_ms"] > 0 and "sglang.benchmark.serving" in row["load_command"]
