"""Whole points, against real sockets."""

import asyncio
from collections import Counter
from dataclasses import replace

import pytest

from sweep.core.target import Target
from sweep.engines.base import Layout
from sweep.measure.measurer import Measurer
from sweep.model import Timeouts
from sweep.runtimes.base import Launch
from sweep.runtimes.staging import Staged
from sweep.serve.deployment import Front
from sweep.workloads.sessions import sender
from tests.load.server import Call, Server, healthy
from tests.serve.booting import quickstart, schedule
from tests.sessions.traces import call, plan_for, subagent, trace, write

REPLY_S = 0.05


class OffloadingServer(Server):
    """Has vLLM's counters and reset. Only its last prompt is on the GPU, and all others are on the CPU."""

    def __init__(self, count, ids, can_reset_cpu=True):
        self.ids, self.can_reset_cpu, self.events = ids, can_reset_cpu, []
        self.gpu, self.cpu, self.counters = set(), set(), Counter()
        super().__init__(count, self.prefill, self.prefill)

    async def prefill(self, call):
        ids = self.ids(call.request)
        blocks = {tuple(ids[:end]) for end in range(4, len(ids) + 1, 4)}
        on_gpu, cached = 4 * len(blocks & self.gpu), 4 * len(blocks & self.cpu)
        self.gpu, self.cpu = blocks, self.cpu | blocks
        self.events.append(tokens := call.request.get("max_completion_tokens") or call.request["max_tokens"])
        self.counters.update({"prompt_tokens_total": len(ids), "generation_tokens_total": tokens})
        for source, count in (("local_cache_hit", on_gpu), ("external_kv_transfer", cached - on_gpu)):
            self.counters[f'prompt_tokens_by_source_total{{source="{source}"}}'] += count
        await healthy(call)

    async def route(self, head, length, reader, writer, reused):
        answer = Call(self, head, b"", writer, reused)
        if answer.path == "/metrics":
            return await answer.reply(
                200, "".join(f"vllm:{k} {v}\n" for k, v in self.counters.items()).encode()
            )
        if not answer.path.startswith(("/reset_prefix_cache", "/engine/flush_cache")):
            return await super().route(head, length, reader, writer, reused)
        self.events.append("reset")
        self.gpu = set()
        if self.can_reset_cpu and answer.path.endswith("?reset_external=true"):
            self.cpu = set()
        return await answer.reply(200, {"success": True})


def long_session(turns=6):
    return trace(*(call(n, 40 + 2 * n, took=1) for n in range(turns)))


def measured_on_vllm(server, words, point, router=None):
    flags = {"kv-transfer-config": {"kv_connector": "SimpleCPUOffloadConnector"}}
    booted = replace(point.server, url=None, engine="vllm", layout=Layout(), router=router)
    point = replace(point, server=replace(booted, prefix_cache=True, flags=flags))
    launch = Launch("client", point.server.runtime, ())
    front = Front(Target(server.url, "model"), "vllm", Staged(None, words.folder), launch)
    with Measurer(front, Timeouts(), environ={}) as measurer:
        return measurer.measure(point, context=None)


def test_the_servers_hit_rate_is_split_by_tier_and_reaches_the_ideal(tmp_path, serve, words):
    point = plan_for(write(tmp_path, long_session(), long_session()), "concurrency=2").points[0]
    row = measured_on_vllm(serve(kind=OffloadingServer, ids=words.ids), words, point).row
    assert (row["status"], row["completed"], row["sessions_played"]) == ("ok", 12, 2)
    assert row["ideal_cache_hit_rate"] == pytest.approx(sum(range(40, 50, 2)) / sum(range(40, 52, 2)))
    assert row["cpu_cache_hit_rate"] > 0.1 and row["gpu_cache_hit_rate"] > 0
    measured = row["gpu_cache_hit_rate"] + row["cpu_cache_hit_rate"]
    assert measured == pytest.approx(row["ideal_cache_hit_rate"], abs=0.02)


@pytest.mark.parametrize("can_reset_cpu", [True, False])
def test_agentx_resets_before_priming_and_asks_for_a_boot_if_the_reset_leaves_something(
    tmp_path, serve, words, can_reset_cpu
):
    overrides = ("workload=agentx", "warmup_requests=2", "num_requests=3")
    point = plan_for(write(tmp_path, long_session(20)), *overrides).points[0]
    server = serve(kind=OffloadingServer, ids=words.ids, can_reset_cpu=can_reset_cpu)
    result = measured_on_vllm(server, words, point)
    assert server.events[1:9] == ["reset", 1, 1, 1, 4, 4, 4, "reset"]
    assert result.row["gpu_cache_hit_rate"] > 0.9 and result.row["completed"] == 3
    assert result.needs_fresh_boot is not can_reset_cpu


def test_offloaded_sessions_behind_dynamo_get_a_boot_for_each_point(tmp_path, serve, words):
    point = plan_for(write(tmp_path, long_session())).points[0]
    result = measured_on_vllm(serve(kind=OffloadingServer, ids=words.ids), words, point, router="dynamo")
    assert (result.row["cache_reset"], result.needs_fresh_boot, result.flaws) == ("partial", True, [])


def test_a_run_records_each_call_and_counts_overflows_apart(tmp_path, serve, sweep):
    async def reply(one):
        if one.server.count(one.request) > 1000:
            return await one.reply(
                400, {"error": {"message": "This model's maximum context length is 1000."}}
            )
        return await healthy(one, first_s=REPLY_S)

    helper = subagent("a", 0.2, call(0, range(100, 120), took=0.1), call(0.2, range(100, 121), took=0.1))
    calls = call(0, 20, took=0.1), helper, call(0.5, 22, took=0), call(0.6, 99), call(2, 100)
    run = sweep(serve(reply).url, "workload=sessions", f"load.file={write(tmp_path, trace(*calls, id='s'))}")
    [row], (first, spawned, second, joined, overflow) = run.points, run.requests
    assert (row["status"], row["completed"], row["failed"], row["over_context"]) == ("ok", 4, 0, 1)
    places = [("s", None, 0), ("s", "a", 0), ("s", "a", 1), ("s", None, 1), ("s", None, 2)]
    assert [(one["session"], one["subagent"], one["turn"]) for one in run.requests] == places
    assert (overflow["status"], joined["ideal_cached_tokens"]) == ("over_context", 320)

    def end_s(one):
        return one["start_s"] + one["e2el_ms"] / 1000

    # A busy machine can delay a call, but never hasten one.
    assert spawned["start_s"] >= end_s(first) >= REPLY_S and second["start_s"] >= end_s(spawned) + 0.1
    assert joined["start_s"] >= max(end_s(second), end_s(first) + 0.4)
    assert row["p95_e2e_throughput_per_user"] <= row["p90_e2e_throughput_per_user"] <= 4 / REPLY_S
    assert row["median_ttft_ms"] <= row["p75_ttft_ms"] <= row["p90_ttft_ms"]


def test_a_reply_that_outlasts_the_grace_is_neither_measured_nor_a_failure(
    tmp_path, serve, sweep, monkeypatch
):
    async def reply(one):
        await asyncio.sleep(0.8 * (one.number == 2))
        await healthy(one)

    monkeypatch.setattr(sender, "GRACE_S", 0.1)
    path = write(tmp_path, long_session())
    run = sweep(
        serve(reply).url, "workload=sessions", f"load.file={path}", "load.duration_s=0.5", "concurrency=1"
    )
    assert [one["status"] for one in run.requests] == ["ok", "after_window"]
    assert (run.points[0]["completed"], run.points[0]["failed"]) == (1, 0)


def test_a_failed_warm_up_call_fails_the_point(tmp_path, serve, sweep):
    server = serve(lambda one: one.reply(500, {"message": "broken"}))
    [row] = sweep(server.url, "workload=agentx", f"load.file={write(tmp_path, long_session())}").points
    assert row["status"] == "requests_failed" and "failed in the warm-up. HTTP 500: broken" in row["error"]


@pytest.mark.parametrize(("fault", "boots"), [("", 1), ("refuse_resets=999", 2)])
def test_a_rehearsal_reuses_its_boot_only_if_the_cache_can_be_reset(tmp_path, fault, boots):
    overrides = ("workload=agentx", "concurrency=[1,2]", "load.duration_s=0.2", "warmup_requests=1")
    cached = ("+server.args.enable-prefix-caching=true", "timeouts.flush_s=0.01", "eval=[]")
    results = schedule(quickstart(tmp_path, *overrides, *cached, fault=fault))
    assert [row["status"] for row in results.points] == ["ok", "ok"] and len(results.boots) == boots
