"""The engines' own load generators: the flags that they are given, and how their results are read."""

import json
import math
import os
from contextlib import nullcontext
from pathlib import Path

import pytest

from sweep.core.errors import Failure
from sweep.core.target import Target
from sweep.engines.sglang import MOVED_CLIENT
from sweep.measure.engine_client import EngineClient, client_runner
from sweep.model import Point, Runtime, Server
from sweep.runtimes.base import Launch
from sweep.runtimes.python import Environment
from tests.load.loads import random_load

TARGET = Target("http://127.0.0.1:1", "served", "sk-do-not-keep-me")
RESULT = {
    "duration": 2.0,
    "total_input_tokens": 30,
    "total_output_tokens": 6,
    "median_tpot_ms": 20.0,
    "errors": ["", "Connection reset", ""],
    "input_lens": [10, 99, 20],
    "output_lens": [3, 0, 3],
    "ttfts": [0.1, 0, 0.2],
    "itls": [[0.02, 0.02], [], [0.01, 0.03]],
}


@pytest.fixture
def client(words):
    def make(loadgen, inputs=(64, 64), outputs=(8, 8), run=None, dialect=frozenset(), **given):
        load = random_load(inputs, outputs, num_requests=3, concurrency=2, loadgen=loadgen, **given)
        point = Point(Server("model", "words", gpus=2), load, "fixed", 64, 8, "row", "series", ("a",))
        return EngineClient(point, words.tokenizer, run, stall_s=0.2, dialect=dialect)

    return make


def flag(argv, name):
    return json.loads(argv[argv.index(f"--{name}") + 1])


def drawn(loadgen, argv, side):
    """The bounds between which each client draws, by its own formula."""
    length, ratio = flag(argv, f"random-{side}-len"), flag(argv, "random-range-ratio")
    if loadgen == "sglang":
        return max(int(length * ratio), 1), length
    ratio = ratio[side] if isinstance(ratio, dict) else ratio
    return math.floor(length * (1 - ratio)), math.ceil(length * (1 + ratio))


@pytest.mark.parametrize("loadgen", ["vllm", "sglang"])
@pytest.mark.parametrize("fraction", [1, 0.8, 0.5])
@pytest.mark.parametrize("lengths", [(1024, 1024), (8192, 1024), (1000, 100)])
def test_each_client_draws_within_the_bounds_and_to_within_a_step_of_them(loadgen, fraction, lengths, client):
    bounds = [(int(length * fraction), length) for length in lengths]
    argv = client(loadgen, *bounds).argv(TARGET)
    # SGLang has one ratio, so a token of the shorter length is several of the longer.
    step = max(lengths) / min(lengths) if loadgen == "sglang" else 1
    for side, (low, high) in zip(("input", "output"), bounds, strict=True):
        lowest, highest = drawn(loadgen, argv, side)
        assert low <= lowest <= low + step
        assert high - (loadgen == "vllm" and low < high) <= highest <= high


@pytest.mark.parametrize("loadgen", ["vllm", "sglang"])
def test_the_templates_tokens_count_towards_the_input(loadgen, client, words):
    argv = client(loadgen, chat_template=True).argv(TARGET)
    assert flag(argv, "random-input-len") == 64 - words.count({"messages": [{"role": "user", "content": ""}]})
    assert argv[argv.index("--backend") + 1].endswith("-chat")


def test_a_rate_its_spacing_and_goodput_reach_vllm(client):
    line = " ".join(client("vllm", request_rate=5, arrival="even", goodput={"ttft_ms": 200}).argv(TARGET))
    assert all(part in line for part in ("--request-rate 5", "--burstiness inf", "--goodput ttft:200"))


def test_sglangs_client_is_run_from_where_the_installed_version_keeps_it(client):
    old, new = client("sglang").argv(TARGET), client("sglang", dialect={MOVED_CLIENT}).argv(TARGET)
    assert (old.pop(2), new.pop(2)) == ("sglang.bench_serving", "sglang.benchmark.serving")
    assert old == new


def saving(result):
    def run(argv, env, folders, patience_s):
        assert env == {"OPENAI_API_KEY": TARGET.api_key}
        Path(argv[-1]).write_text(json.dumps(result))
        return argv

    return run


@pytest.mark.parametrize(("loadgen", "name"), [("vllm", "mean_e2el_ms"), ("sglang", "mean_e2e_latency_ms")])
def test_a_clients_result_goes_into_the_same_tables(loadgen, name, client):
    measured = client(loadgen, run=saving(RESULT | {name: 190.0})).measure(TARGET, None, nullcontext())
    metrics, requests = measured.metrics, measured.requests.to_pydict()
    assert (metrics["completed"], metrics["failures"], metrics["mean_e2el_ms"]) == (
        2,
        {"client_error": 1},
        190,
    )
    assert (metrics["total_token_throughput_per_gpu"], metrics["output_throughput_per_user"]) == (9, 50)
    assert metrics["p99_ttft_ms"] is None
    assert requests["e2el_ms"] == pytest.approx([140, None, 240])
    assert Path(metrics["load_command"][-1]).parent.is_dir()
    assert TARGET.api_key not in " ".join(metrics["load_command"])


def test_what_a_client_could_not_measure_is_null(client):
    result = RESULT | {"itls": [[], [], []], "median_tpot_ms": 0}
    assert (
        client("vllm", run=saving(result)).measure(TARGET, None, nullcontext()).metrics["median_tpot_ms"]
        is None
    )


@pytest.mark.parametrize(
    ("program", "status", "message"),
    [
        ("sleep 60", "stalled", "no progress"),
        ("for n in 1 2 3 4 5 6; do printf '\\r%s/6' $n; sleep 0.3; done", "client_died", "left no result"),
        ("echo 'ValueError: no such flag'; exit 3", "client_died", "status 3: ValueError: no such flag"),
    ],
)
def test_a_client_is_given_up_when_it_fails_or_its_progress_stops(program, status, message, client, tmp_path):
    (tmp_path / "vllm").write_text(f"#!/bin/sh\n{program}\n")
    (tmp_path / "vllm").chmod(0o755)
    run = client_runner(Environment("", str(tmp_path)), Launch("test", Runtime(), ()), os.environ)
    with pytest.raises(Failure, match=message) as failure:
        client("vllm", outputs=(2, 2), run=run).measure(TARGET, None, nullcontext())
    assert failure.value.status == status
