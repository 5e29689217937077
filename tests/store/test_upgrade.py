"""Rows of version 0.1 are judged by today's rules as they are opened."""

import json
from datetime import timedelta

import pyarrow as pa
import pytest

import sweep
from sweep.analysis.limits import Meets, check_limits
from sweep.columns.schema import REQUESTS
from sweep.store.directory import ResultsDirectory
from sweep.store.files import write_table
from sweep.store.results import Results
from tests.report.runs import START, gsm8k, point, save

CACHED = ["The prefix cache already held prompts of this point (100% of their tokens were hits), so TTFT"]
OPEN_LOOP = {"request_rate": 200.0, "request_throughput": 66.0, "num_requests": 400, "p99_ttft_ms": 4000}
PROMPTS = {"warnings": ["An endpoint's prefix cache is not reset, so it may have held the file's prompts"]}
SESSIONS = {"sessions_played": 4, "ideal_cache_hit_rate": 0.6}


@pytest.mark.parametrize(
    ("stored", "valid"),
    [
        ({}, True),
        ({"status": "stalled"}, False),
        ({"client_saturated": True}, False),
        ({"client_saturated": True, "simulated": True}, True),
        ({"measure": "steady", "settled": False}, False),
        ({"measure": "steady", "settled": False, **OPEN_LOOP}, True),
        ({"measure": "steady", "settled": True, "warnings": ["The users fell into step: up to 232"]}, False),
        ({"warnings": CACHED}, False),
        ({"warnings": CACHED, "cache_reset": "ok"}, True),
    ],
)
def test_validity(stored, valid, tmp_path):
    [row] = save(tmp_path, [point(**stored)]).points
    assert (row["valid"], row["invalid_reason"] is None) == (valid, valid)


@pytest.mark.parametrize(
    ("stored", "answer"),
    [
        ({"completed": 4, "p99_ttft_ms": 100}, Meets.UNDECIDED),
        ({"completed": 640, "p99_ttft_ms": 100}, Meets.YES),
        ({"completed": 640, "p99_ttft_ms": 5315}, Meets.UNDECIDED),
        ({"completed": 640, "p99_ttft_ms": 5315, "steady_p99_ttft_ms": 395}, Meets.YES),
        ({"completed": 640, "p99_ttft_ms": 5315, "steady_p99_ttft_ms": 900}, Meets.NO),
        ({"completed": 400, **OPEN_LOOP}, Meets.NO),
    ],
)
def test_limits(stored, answer, tmp_path):
    [row] = save(tmp_path, [point(64, **stored)]).points
    assert check_limits(row, {"p99_ttft_ms": 400}).answer is answer


@pytest.mark.parametrize(
    ("kind", "floor", "has_one"),
    [
        ("gsm8k", None, False),
        ("gsm8k", 0.8, True),
        ("canary", None, True),
        ("eos", None, True),
        ("image", 0, False),
    ],
)
def test_whether_an_eval_had_a_pass_mark(kind, floor, has_one, tmp_path):
    [row] = save(tmp_path, [point()], [gsm8k(kind=kind, floor=floor, has_pass_mark=None)]).evals
    assert row["has_pass_mark"] is has_one


def save_requests(folder, row, requests):
    usual = {"status": "ok", "token_source": "server"}
    table = pa.Table.from_pylist([usual | request for request in requests], REQUESTS)
    write_table(folder / "requests" / f"{row['row_id']}.parquet", table)


def validity_in(folder):
    """A folder is opened in three ways, which must agree."""
    valid = [row["valid"] for row in Results.open(folder).points]
    assert sweep.read_results(folder)["valid"].to_pylist() == valid
    with ResultsDirectory(folder) as directory:
        assert [row["valid"] for row in directory.rows["points"].values()] == valid
    return valid


def on_endpoint(minute, file="a", url="http://a", load=None, **columns):
    return point(
        minute,
        argv=[],
        load=json.dumps({"file": file, **(load or {})}),
        load_command=["python", "-m", "sweep", f"url={url}"],
        started_at=START + timedelta(minutes=minute),
        completed=10,
        **columns,
    )


@pytest.mark.parametrize(
    ("kind", "later", "valid"),
    [
        (PROMPTS, {}, False),
        (PROMPTS, {"prefix_cache_hit_rate": 0.95}, False),
        (PROMPTS, {"prefix_cache_hit_rate": 0.02}, True),
        (PROMPTS, {"file": "b"}, True),
        (PROMPTS, {"url": "http://b"}, True),
        (SESSIONS, {}, False),
        (SESSIONS, {"prefix_cache_hit_rate": 0.95}, False),
        (SESSIONS, {"prefix_cache_hit_rate": 0.6}, True),
        (SESSIONS, {"load": {"duration_s": 60}}, True),
        ({}, {}, True),  # a request trace, whose prompts were made anew for each load
    ],
)
def test_a_file_that_an_endpoint_was_sent_before(kind, later, valid, tmp_path):
    save(tmp_path, [on_endpoint(2, **kind, **later), on_endpoint(1, **kind)])
    assert validity_in(tmp_path) == [valid, True]


@pytest.mark.parametrize(("ideal_hits", "valid"), [([0, 64, 192], True), ([0, 61, 190], False)])
def test_recorded_sessions_had_new_prompts_at_each_load_unlike_conversations(ideal_hits, valid, tmp_path):
    rows = [on_endpoint(1, **SESSIONS), on_endpoint(2, **SESSIONS)]
    save(tmp_path, rows)
    for row in rows:
        save_requests(tmp_path, row, [{"ideal_cached_tokens": tokens} for tokens in ideal_hits])
    assert validity_in(tmp_path) == [True, valid]


@pytest.mark.parametrize(
    ("made", "load", "valid"),
    [(40, {}, False), (99, {}, True), (40, {"ignore_eos": False}, True), (None, {}, False)],
)
def test_replies_that_ended_early(made, load, valid, tmp_path):
    """With no file of requests, the row's count of short replies is all there is to go by."""
    row = point(completed=10, short_outputs=10, load=json.dumps(load))
    save(tmp_path, [row])
    if made:
        save_requests(tmp_path, row, [{"max_tokens": 100, "output_tokens": made}] * 10)
    assert validity_in(tmp_path) == [valid]
