"""What the engines' /metrics pages say about a point."""

from pathlib import Path

import pytest

from sweep.core.target import Target
from sweep.engines import get_engine
from sweep.measure.workers import Workers
from sweep.plan.plan import make_plan
from sweep.runtimes.base import Launch
from sweep.runtimes.staging import Staged
from sweep.serve.deployment import Front, WorkerApi
from sweep.serve.telemetry import counter_metrics, read_metrics

METRICS = Path(__file__).parents[1] / "data" / "metrics"


def read(name, page):
    engine = get_engine(name)
    names = {**engine.counters, **engine.worker_counters, **engine.gauges}
    return {name: sum(values) for name, values in read_metrics(page, names, engine).items()}


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ("vllm", {"server_output_tokens": 320, "acceptance_length": 1 + 32 / 24, "preemptions": 0}),
        (
            "sglang",
            {"server_output_tokens": 178, "prefix_cache_hit_tokens": 54, "prefix_cache_hit_rate": 54 / 102},
        ),
    ],
)
def test_recorded_engine_counters(engine, expected):
    after = read(engine, (METRICS / f"{engine}.txt").read_text())
    metrics = counter_metrics({"output_tokens": 0}, after)
    assert metrics.items() >= expected.items()
    assert ("acceptance_length" in metrics) == (engine == "vllm")
    assert counter_metrics({}, {}) == {}


def test_recorded_offload_counters_agree_with_the_bytes_that_vllm_loaded():
    """From vLLM 0.36 on an H200. A token of Llama-3-8B's shape has 128 KiB of KV."""
    page = (METRICS / "vllm_offload.txt").read_text()
    [loaded] = read_metrics(page, {"bytes": "vllm:kv_offload_load_bytes_total"}, None)["bytes"]
    metrics = counter_metrics({"output_tokens": 0}, read("vllm", page))
    assert metrics["cpu_cache_hit_rate"] * metrics["server_input_tokens"] == pytest.approx(loaded / 2**17)
    assert metrics["prefix_cache_hit_tokens"] == 2048 + loaded / 2**17


BY_SOURCE = 'vllm:prompt_tokens_by_source_total{{source="{}"}} {}'


@pytest.mark.parametrize(
    ("engine", "lines", "rates"),
    [
        (
            "vllm",
            [
                "vllm:prefix_cache_hits_total 45",  # some were counted twice as their request waited
                BY_SOURCE.format("local_cache_hit", 30),
                BY_SOURCE.format("external_kv_transfer", 60),
            ],
            (0.9, 0.3, 0.6),
        ),
        (
            "vllm",
            ["vllm:prefix_cache_hits_total 30", "vllm:external_prefix_cache_hits_total 60"],
            (0.9, 0.3, 0.6),
        ),
        ("vllm", ["vllm:prefix_cache_hits_total 30"], (0.3, 0.3, None)),
        ("vllm", [], (None, None, None)),
        (
            "sglang",
            [
                f'sglang:cached_tokens_total{{cache_source="{tier}"}} 30'
                for tier in ("device", "host", "storage")
            ],
            (0.9, 0.3, 0.6),
        ),
        ("sglang", ['sglang:cached_tokens_total{cache_source="storage_file"} 30'], (0.3, None, 0.3)),
        ("sglang", ['sglang:cached_tokens_total{cache_source="device"} 30'], (0.3, 0.3, None)),
    ],
)
def test_the_hit_rate_includes_offloaded_kv_and_an_absent_counter_gives_none(engine, lines, rates):
    page = "\n".join([f"{engine}:prompt_tokens_total 100", f"{engine}:generation_tokens_total 1", *lines, ""])
    after = read(engine, page)
    metrics = counter_metrics({"output_tokens": 0}, after)
    assert tuple(metrics.get(f"{tier}_cache_hit_rate") for tier in ("prefix", "gpu", "cpu")) == rates


def ranks(metric, *values_by_dp_rank, tp=2, labels=""):
    """A metric as SGLang gives it, once for each rank."""
    return "".join(
        f'sglang:{metric}{{dp_rank="{dp_rank}",tp_rank="{dp_rank * tp + rank}"{labels}}} {value}\n'
        for dp_rank, value in enumerate(values_by_dp_rank)
        for rank in range(tp)
    )


def test_sglangs_schedulers_are_added_up_but_not_their_ranks_or_priorities():
    page = ranks("num_retracted_requests_total", 3, 4) + ranks("num_transfer_failed_reqs_total", 1, 0)
    for priority, running in {"": (5, 2), "0": (4, 2), "1": (1, 0)}.items():
        page += ranks("num_running_reqs", *running, labels=f',priority="{priority}"')
    # The front end counts each request once, under its own priority.
    page += 'sglang:num_requests_total{priority="0"} 6\nsglang:num_requests_total{priority="1"} 1\n'
    assert read("sglang", page) == {"preemptions": 7, "transfer_failures": 1, "running": 7, "requests": 7}


SGLANG_SENT = "".join(
    ranks(f"kv_transfer_{name}", value)
    for name, value in {"total_mb_count": 4, "total_mb_sum": 1024, "latency_ms_sum": 250}.items()
)
VLLM_RECEIVED = f"""\
vllm:nixl_bytes_transferred_count 4
vllm:nixl_bytes_transferred_sum {2**31}
vllm:nixl_xfer_time_seconds_sum 0.5
"""


@pytest.mark.parametrize(("engine", "pages"), [("sglang", (SGLANG_SENT, "")), ("vllm", ("", VLLM_RECEIVED))])
def test_the_transfer_rate_is_the_bytes_over_the_time_that_they_took(engine, pages):
    with prefill_and_decode(engine) as workers:
        after = [read(engine, page) for page in pages]
        row = workers.judged({"status": "ok", "warnings": []}, [{}, {}], after)
    assert (row["status"], row["kv_transfers"]) == ("ok", 4)
    assert (row["kv_transfer_gb"], row["kv_transfer_gb_per_s"]) == pytest.approx((2.147, 4.295), abs=0.001)


def test_the_kv_that_a_decode_worker_receives_is_no_cache_hit():
    def page(on_gpu, external):
        hits = [
            BY_SOURCE.format("local_cache_hit", on_gpu),
            BY_SOURCE.format("external_kv_transfer", external),
        ]
        return "\n".join(["vllm:prompt_tokens_total 100", "vllm:generation_tokens_total 1", *hits, ""])

    with prefill_and_decode("vllm") as workers:
        after = workers.totals([read("vllm", page(10, 20)), read("vllm", page(5, 95))])
    metrics = counter_metrics({"output_tokens": 0}, after)
    assert [metrics[f"{tier}_cache_hit_rate"] for tier in ("prefix", "gpu", "cpu")] == [0.3, 0.1, 0.2]


def prefill_and_decode(engine):
    split = ("+grid.small.prefill.tp=2", "+grid.small.decode.tp=2")
    server = make_plan(["+exp=quickstart", "hardware=h100", f"engine={engine}", *split]).works[0].server
    unasked = Target("http://127.0.0.1:9", "model")
    apis = tuple(WorkerApi(worker.role, worker, unasked) for worker in server.workers)
    return Workers(Front(unasked, engine, Staged(None), Launch("client", server.runtime, ()), workers=apis))
