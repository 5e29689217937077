"""Input past a limit is refused. tests/benchmarks/refusals.py times the same cases at their full size."""

import gzip
import json

import pytest

from sweep.core import json_records
from sweep.core.errors import UsageError
from sweep.plan.plan import make_plan
from sweep.workloads import lines, messages
from sweep.workloads.sessions import files, streams
from tests.sessions.traces import call, plan_for, trace, write

SMALL = ("model=smollm2_135m", "hardware=h100", "concurrency=1")
CHAT = {"messages": [{"role": "user", "content": "Why?"}]}
WORKLOADS = ["workload=sessions", "workload=prompts"]


def packed(folder, text):
    (path := folder / "records.json.gz").write_bytes(gzip.compress(text.encode(), 1))
    return path


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize(
    ("limit", "filling", "message"),
    [
        ("MAX_RECORD_BYTES", " ", "1 MiB"),
        ("MAX_RECORD_VALUES", "0,", "1,048,576 values"),
        ("MAX_RECORD_OBJECTS", "[],", "1,048,576 texts, lists and mappings"),
    ],
)
def test_one_huge_record_is_refused(tmp_path, monkeypatch, workload, limit, filling, message):
    monkeypatch.setattr(json_records, limit, 2**20)
    path = packed(tmp_path, f'{json.dumps(CHAT)}\n{{"messages": [], "more": [{filling * 2**22} 0]}}')
    with pytest.raises(
        UsageError, match=f"line 2: this record holds more than {message}, which is the limit"
    ):
        plan_for(path, workload)


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("as_text", [json.dumps, lambda records: "\n".join(map(json.dumps, records))])
def test_too_many_records_are_refused(tmp_path, monkeypatch, workload, as_text):
    monkeypatch.setattr(json_records, "MAX_RECORDS", 100)
    assert plan_for(write(tmp_path, *[CHAT] * 100), workload).points[0].load.num_requests == 100
    with pytest.raises(UsageError, match="holds more than 100 records"):
        plan_for(packed(tmp_path, as_text([CHAT] * 101)), workload)


@pytest.mark.parametrize(
    ("module", "limit", "records", "message"),
    [
        (
            lines,
            "MAX_EMPTY_RECORDS",
            [CHAT, *[{"messages": []}] * 4],
            "over 3 conversations have no user",
        ),
        (lines, "MAX_TURNS", [{"messages": CHAT["messages"] * 4}], "more than 3 turns"),
        (json_records, "MAX_UNPACKED_BYTES", [CHAT], "in gzip files, which is the limit"),
        (files, "MAX_BYTES", [CHAT], "of conversations, which is the limit"),
        (messages, "MAX_BYTES", [CHAT | {"images": ["a.png"] * 2}], "the media so far take more than"),
        (
            streams,
            "MAX_DISTINCT_BLOCKS",
            [trace(call(0, 3), call(1, 4))],
            "at most 3 different hash_ids",
        ),
        (streams, "MAX_CALLS_AT_ONCE", [trace(*[call(0, 1)] * 4)], "at most 3 calls in flight at once"),
    ],
)
def test_sessions_past_a_limit_are_refused(tmp_path, monkeypatch, module, limit, records, message):
    (tmp_path / "a.png").write_bytes(b"png")
    monkeypatch.setattr(module, limit, 3)
    with pytest.raises(UsageError, match=message):
        plan_for(packed(tmp_path, json.dumps(records)))


def test_a_records_end_is_found_wherever_a_block_cuts_its_escapes(tmp_path, monkeypatch):
    records = [{"prompt": f'{"a" * n}\\"}}]\\\\', "stop": ["[{", "\\"]} for n in range(12)]
    for block in range(1, 8):
        monkeypatch.setattr(json_records, "_READ_CHARACTERS", block)
        monkeypatch.setattr(json_records, "MAX_RECORD_BYTES", 70)
        assert [
            record for _, record in json_records.read_records(write(tmp_path, *records), 2**20)
        ] == records


def aliased(leaf, levels):
    lists = [f"l{n + 1}: &l{n + 1} [{', '.join([f'*l{n}'] * 10)}]" for n in range(levels)]
    return f"recipe: {{r: {{args: {{l0: &l0 {leaf}, {', '.join(lists)}}}}}}}"


def interpolated(levels):
    values = [f"    l{n + 1}: {f'${{.l{n}}}' * 10}" for n in range(levels)]
    return "recipe:\n r:\n  args:\n    l0: " + "x" * 5000 + "\n" + "\n".join(values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (aliased("x" * 5000, 3), "expands to more than 2 MiB of text"),
        (aliased("1", 5), "expands to more than 100,000 values"),
        (interpolated(3), "expand to more than 4 MiB"),
        ("notes: " + "[" * 60 + "]" * 60, "nested more than 50 deep"),
        ("notes: &own [*own]", "nested more than 50 deep"),
        ("#" * (2**24 + 1), "holds more than 16 MiB"),
        ("isl: " + "1" * 5000, "a number is too long"),
    ],
    ids=range(7),
)
def test_a_config_file_past_a_limit_is_refused(conf, text, message):
    with pytest.raises(UsageError, match=message):
        make_plan(["+exp=mine", *SMALL], conf(exp__mine=text))


def test_the_images_of_one_request_have_a_limit():
    images = (*SMALL, "workload=images", "load.images=256")
    assert make_plan([*images, "load.image_size=512x512"]).points[0].load.settings.images == 256
    with pytest.raises(UsageError, match="17,179,869,184 pixels, and a request may have 134,217,728"):
        make_plan([*images, "load.image_size=8192x8192"])


def test_a_tuning_axis_has_a_limit():
    axis = f"+axes.args.max-num-seqs={list(range(1, 1001))}"
    with pytest.raises(UsageError, match=r"at most 256 values in axes\.args\.max-num-seqs, not 1,000"):
        make_plan([*SMALL, axis, "tune.boots=8"])


def test_an_evals_questions_have_a_limit(tmp_path):
    with (tmp_path / "test.jsonl").open("wb") as file:
        file.truncate(2**26 + 1)
    with pytest.raises(UsageError, match=r"test\.jsonl holds more than 64 MiB"):
        make_plan([*SMALL, "eval=gsm8k_sglang", f"eval.gsm8k_sglang.data={tmp_path}"])
