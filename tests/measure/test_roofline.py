"""Shares of the GPUs' peaks, against hand calculations. h100_requests.parquet is a real curve."""

import json
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sweep.columns.schema import REQUESTS
from sweep.core.target import Target
from sweep.load.summary import summarize
from sweep.measure.roofline import Estimate, roofline_columns
from sweep.measure.workers import Workers
from sweep.plan.plan import make_plan
from sweep.serve.deployment import Front, WorkerApi
from tests.serve.booting import LocalCluster, schedule
from tests.serve.hub import toy_checkpoint

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "dtype": "bfloat16",
}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
BANDWIDTH, FLOPS = 3.35e12, 989e12
MLP = 32 * 3 * 4096 * 14336
LAYERS, HEAD = MLP + 32 * 4096 * (2 * 4096 + 2 * 1024), 128256 * 4096
KV_BYTES, ATTENTION_FLOPS = 2 * 32 * 8 * 128 * 2, 32 * 32 * 4 * 128  # for each token of the context


@pytest.fixture
def server_of(tmp_path):
    def planned(*overrides, engine="vllm", **config):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(LLAMA_8B | config))
        common = ["+exp=quickstart", "hardware=h100", f"engine={engine}", "concurrency=1"]
        model = [f"model.smollm2_135m.checkpoint={folder}", "model.smollm2_135m.weights_gb=null"]
        return make_plan([*common, *model, "load.chat_template=true", *overrides]).works[0].server

    return planned


def table_of(requests):
    return pa.Table.from_pylist([{"status": "ok", "itl_ms": []} | each for each in requests], REQUESTS)


def shares(server, requests, gpu_name="NVIDIA H100 80GB HBM3", estimates=None, **row):
    table = table_of(requests)
    row = summarize(table) | {"server_input_tokens": 1} | row
    return roofline_columns(server, row, table, gpu_name, estimates or {})


def users(count, **more):
    """Each has 1,000 tokens in, and then 1,000 steps of 10 ms. The prefills take the first second."""
    times = {"start_s": 0, "ttft_ms": 1000, "e2el_ms": 11_000}
    return [times | {"input_tokens": 1000, "output_tokens": 1001} | more] * count


DECODING = {"measure": "steady", "window_start_s": 1, "window_s": 10}
PREFILLING = {"measure": "steady", "window_start_s": 0, "window_s": 1}


def decode_bandwidth(weight_bytes, requests, gpus=1):
    return pytest.approx(100 * (weight_bytes + requests * 1500.5 * KV_BYTES) / BANDWIDTH / gpus, rel=1e-3)


def test_a_real_curve_agrees_with_a_hand_calculation_and_stays_below_the_peaks(server_of):
    server, requests = server_of(), pq.read_table(Path(__file__).parents[1] / "data/h100_requests.parquet")
    curve = {}
    for request in requests.to_pylist():
        curve.setdefault(request["concurrency"], []).append(request)
    found = {concurrency: shares(server, own) for concurrency, own in curve.items()}

    by_hand = 15.0e9 / 6.2e-3 / BANDWIDTH  # a step reads 15.0 GB of weights, and takes 6.2 ms
    assert found[1]["bandwidth_share"] == pytest.approx(by_hand, abs=0.05)
    assert len(found) == 9
    assert all(
        0 < own[name] < 1 for own in found.values() for name in ("bandwidth_share", "arithmetic_share")
    )
    assert (found[1]["bound_by"], found[256]["bound_by"]) == ("bandwidth", "arithmetic")


def test_a_batch_reads_the_weights_once_and_each_busy_replica_reads_its_own(server_of):
    weights, two = 2 * (LAYERS + HEAD), server_of("+grid.small.replicas=2")
    found = shares(server_of(), users(8), **DECODING)
    assert found["bandwidth_share"] == decode_bandwidth(weights, 8)
    flops = 800 * (2 * (LAYERS + HEAD) + 1500.5 * ATTENTION_FLOPS)
    assert found["arithmetic_share"] == pytest.approx(flops / FLOPS)
    assert shares(two, users(8), **DECODING)["bandwidth_share"] == decode_bandwidth(2 * weights, 8, gpus=2)
    assert shares(two, users(1), **DECODING)["bandwidth_share"] == decode_bandwidth(weights, 1, gpus=2)
    halved = shares(server_of("+grid.small.tp=2"), users(8), **DECODING)
    assert halved["bandwidth_share"] == decode_bandwidth(weights, 8, gpus=2)


def test_one_user_reads_only_its_experts_and_many_read_them_all(server_of):
    server, others = server_of("+grid.small.tp=2", **EXPERTS), LAYERS - MLP + HEAD + 2 * 32 * 4096 * 8
    for count, experts in ((1, 2), (2, 3.5), (64, 8)):
        found = shares(server, users(count), **DECODING)["bandwidth_share"]
        assert found == decode_bandwidth(2 * (others + experts * MLP), count, gpus=2)


def test_speculation_takes_fewer_steps_and_multiplies_its_refused_drafts_too(server_of):
    flag = "+server.args.speculative-config"
    drafting = server_of(f"{flag}.method=mtp", f"{flag}.num_speculative_tokens=3")
    plain = shares(server_of(), users(4), **DECODING)
    found = shares(drafting, users(4), acceptance_length=2.5, **DECODING)
    assert found["bandwidth_share"] == pytest.approx(plain["bandwidth_share"] / 2.5)
    assert found["arithmetic_share"] == pytest.approx(plain["arithmetic_share"] * 4 / 2.5)
    assert shares(drafting, users(4)) == {}
    assert shares(server_of(f"{flag}.method=ngram"), users(4), acceptance_length=2.5) == {}


def test_hits_in_the_prefix_cache_are_not_counted_as_arithmetic(server_of):
    server = server_of("+server.args.enable-prefix-caching=true")
    expected = pytest.approx(4 * 100 * (2 * LAYERS + 950 * ATTENTION_FLOPS) / FLOPS)
    assert shares(server, users(4, cached_tokens=900), **PREFILLING)["arithmetic_share"] == expected
    assert shares(server, users(4), prefix_cache_hit_rate=0.9, **PREFILLING)["arithmetic_share"] == expected
    unknown = shares(server, users(4), server_input_tokens=None)
    assert unknown["bandwidth_share"] and unknown["arithmetic_share"] is unknown["bound_by"] is None


def test_quantised_weights_are_set_against_the_peak_of_their_precision(server_of):
    server = server_of("+server.args.quantization=fp8")
    found = shares(server, users(1), **DECODING)
    assert found["bandwidth_share"] == decode_bandwidth(LAYERS + 2 * HEAD, 1)
    seconds = 2 * LAYERS / 1979e12 + (2 * HEAD + 1500.5 * ATTENTION_FLOPS) / FLOPS
    assert found["arithmetic_share"] == pytest.approx(100 * seconds)


def test_a_window_or_sparse_attention_reads_only_a_part_of_the_cache(server_of):
    sparse = {"sparse_attention_freq": [1] * 32, "sparse_disable_index_value": [1] * 32}
    sparse |= {"sparse_index_dim": 128, "sparse_topk_blocks": 4, "sparse_block_size": 128}
    picking = server_of(model_type="minimax_m3", sparse_attention_config=sparse)
    for server, index_bytes in ((server_of(sliding_window=512), 0), (picking, 1500.5 * 32 * 128 * 2)):
        moved = 2 * (LAYERS + HEAD) + 64 * (512 * KV_BYTES + index_bytes)
        found = shares(server, users(64), **DECODING)
        assert found["bandwidth_share"] == pytest.approx(100 * moved / BANDWIDTH)


def test_prefill_and_decode_workers_each_have_a_share(server_of):
    server = server_of("+grid.small.prefill.replicas=1", "+grid.small.decode.replicas=2")
    found = shares(server, users(8, cached_tokens=1000))  # as a decode worker reports what it was sent
    prefill_s = 8000 * (2 * LAYERS + 500 * ATTENTION_FLOPS) / FLOPS
    assert found["prefill_limit_share"] == pytest.approx(prefill_s / 11)
    assert found["decode_limit_share"] * 11 / 10 == decode_bandwidth(4 * (LAYERS + HEAD), 8, gpus=2)


def test_what_is_not_known_gets_no_figure_and_a_share_is_never_cut_off(server_of):
    server = server_of()
    assert shares(server, users(1), gpu_name="NVIDIA H100 NVL") == {}
    assert shares(server, users(1), median_tpot_ms=None) == {}
    assert shares(server_of(model_type="novel"), users(1)) == {}
    assert shares(server_of("simulate=true"), users(1)) == {}
    assert shares(server_of("+grid.small.pp=2"), users(1))["bandwidth_share"] is None
    assert shares(server, users(1, e2el_ms=2000), **DECODING | {"window_s": 1})["bandwidth_share"] > 4


def test_vllms_own_estimates_are_used_if_they_move(server_of):
    server = server_of("+grid.small.tp=2", model_type="novel")
    target = Target("http://127.0.0.1:9", "model")
    with Workers(Front(target, "vllm", None, None, (), (WorkerApi("", server, target, (), 0),))) as workers:
        idle = [{"flops": 5.0, "read_bytes": 5.0, "written_bytes": 5.0}]
        assert workers.estimates(idle, idle) == {}
        busy = [{"flops": 5.5 * FLOPS, "read_bytes": 2 * BANDWIDTH, "written_bytes": 0.75 * BANDWIDTH}]
        estimates = workers.estimates([{}], busy)
    assert estimates == {"aggregated": Estimate(11 * FLOPS, 5.5 * BANDWIDTH)}
    assert shares(server, users(1), estimates=estimates) == {
        "bandwidth_share": pytest.approx(0.25),
        "arithmetic_share": pytest.approx(0.5),
        "bound_by": "arithmetic",
        "share_source": "engine",
    }


def test_a_measured_point_has_its_shares(tmp_path):
    (model := tmp_path / "model").mkdir()
    for name, content in (toy_checkpoint() | {"config.json": json.dumps(LLAMA_8B).encode()}).items():
        (model / name).write_bytes(content)
    overrides = ["hardware=h100", "engine=vllm", "runtime=host", "concurrency=1", "num_requests=2"]
    overrides += [f"model.smollm2_135m.checkpoint={model}", "model.smollm2_135m.weights_gb=null"]
    overrides += [
        f"+server.command={sys.executable} -m sweep.rehearsal.server",
        f"results_dir={tmp_path / 'out'}",
    ]
    overrides.append("+server.args.enable-prefix-caching=false")  # the stand-in counts no hits
    [row] = schedule(make_plan(["+exp=quickstart", *overrides]), LocalCluster(gpus=1, gpu_type="h100")).points
    assert (row["status"], row["share_source"], row["bound_by"]) == ("ok", "shape", "bandwidth")
    steps_per_s = row["output_throughput"]
    assert row["bandwidth_share"] == pytest.approx(2 * (LAYERS + HEAD) * steps_per_s / BANDWIDTH, rel=0.01)
