"""The forms that a prompt file may have, and what of it counts in an id."""

import gzip
import json

import pytest

from sweep.core import json_records
from sweep.core.errors import UsageError
from sweep.model import digest
from sweep.plan.diff import json_lines
from sweep.plan.plan import make_plan
from sweep.store.current import Replacements
from sweep.workloads.files import Prompt
from sweep.workloads.prompts import PromptFile
from tests.load.loads import read_file

ASKED = (("user", "Why?"),)
CHAT = {"messages": [{"role": "user", "content": "Why?"}]}
ENDPOINT = ["+exp=endpoint", "url=http://127.0.0.1:1", "model=served"]
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,cG5n"}}
WITH_PICTURE = {"messages": [{"role": "user", "content": [{"type": "text", "text": "Why?"}, PICTURE]}]}


@pytest.fixture
def read(tmp_path):
    (tmp_path / "a.png").write_bytes(b"png")

    def saved_and_read(content, suffix=".jsonl"):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return read_file(PromptFile, path)

    return saved_and_read


@pytest.mark.parametrize(
    ("line", "prompt"),
    [
        ({"prompt": "Why?", "output_tokens": 9}, Prompt("Why?", fields={"max_tokens": 9})),
        ({"prompt": [1, 2]}, Prompt(fields={"prompt": [1, 2]})),
        ({"prompt": "Why?", "messages": None, "top_k": None}, Prompt("Why?")),
        ({"prompt": "Why?", "extra_body": {"own": 1}}, Prompt("Why?", fields={"own": 1})),
        ({"custom_id": "1", "method": "POST", "body": CHAT}, Prompt(messages=ASKED)),
        ({"turns": ["Why?", "And?"]}, Prompt(messages=ASKED)),
        ({"conversation": [{"content": "Why?"}, {"content": "So."}]}, Prompt(messages=ASKED)),
        (
            {"conversations": [{"role": "system", "content": "Hi."}, *CHAT["messages"]]},
            Prompt(messages=(("system", "Hi."), *ASKED)),
        ),
        ({"prompt": "Why?", "image_files": ["a.png"]}, Prompt("Why?", fields=WITH_PICTURE)),
        ({"conversations": [{"value": "Why?"}], "image": "a.png"}, Prompt(fields=WITH_PICTURE)),
        (
            {"content": [{"type": "text", "text": "Why?"}, {"type": "image", "image": "a.png"}]},
            Prompt(fields=WITH_PICTURE),
        ),
    ],
)
def test_the_files_of_the_engines_own_clients_are_read(read, line, prompt):
    assert list(read(line).records) == [prompt]


def test_the_layout_of_a_file_makes_no_difference(read, monkeypatch):
    monkeypatch.setattr(json_records, "_READ_CHARACTERS", 7)
    lines = [{"prompt": f"Où\u2028{number}", "seed": 10**number, "echo": False} for number in range(9)]
    plain = "\n".join(json.dumps(line, ensure_ascii=False) for line in lines).encode()
    pretty = "\n".join(json.dumps(line, indent=2) for line in lines).encode()
    files = [read(plain), read(pretty), read(lines), read(gzip.compress(plain), ".jsonl.gz")]
    assert {(file.digest, len(file.records)) for file in files} == {(files[0].digest, 9)}


@pytest.mark.parametrize(
    ("content", "suffix", "message"),
    [
        (b'{"prompt": "a"}\n' + b"[" * 100_000, ".jsonl", "line 2: this is nested too deeply"),
        (b'{"prompt": "a", "tools": %b}' % (b"[" * 100_000 + b"]" * 100_000), ".jsonl", "nested too deeply"),
        (b'{"prompt": "a", "seed": %b}' % (b"1" * 5000), ".jsonl", "a number that is too long"),
        (b'{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}\n', ".jsonl", "line 2: this is not valid JSON"),
        (b'[{"prompt": "a"}', ".json", "not valid JSON"),
        (gzip.compress(b'{"prompt": "a"}')[:-4], ".gz", "not a whole gzip file"),
        (b'{"prompt": "a", "image": "gone.png"}', ".jsonl", "line 1: there is no image file 'gone.png'"),
    ],
    ids=range(7),
)
def test_a_broken_file_is_explained(read, content, suffix, message):
    with pytest.raises(UsageError, match=message):
        read(content, suffix)


def test_the_size_limit_holds_for_what_a_gzip_file_unpacks_to(read, monkeypatch):
    monkeypatch.setattr(json_records, "MAX_BYTES", 1000)
    with pytest.raises(UsageError, match="which is the limit"):
        read(gzip.compress(b'{"prompt": "a"}\n' * 100), ".gz")


RELEASED_DIGEST = digest([[None, ASKED, None, None, (), None]])


@pytest.mark.parametrize("more", [{"id": 7}, {"temperature": 0.0, "n": 1, "stream": True}, {"user": "ann"}])
def test_a_file_that_was_always_sent_faithfully_keeps_its_digest(read, more):
    assert read(CHAT | more).digest == RELEASED_DIGEST


@pytest.mark.parametrize(
    "more",
    [
        {"temperature": 0.7},
        {"tools": [{}]},
        {"model": "adapter"},
        {"max_completion_tokens": 5},
        {"output_tokens": 5},
        {"messages": [CHAT["messages"][0] | {"name": "ann"}]},
    ],
)
def test_a_file_that_was_not_sent_faithfully_gets_another_digest(read, more):
    assert read(CHAT | more).digest != RELEASED_DIGEST


def test_a_run_says_why_it_measures_such_a_file_again(read):
    released, faithful = (
        make_plan([*ENDPOINT, "workload=prompts", f"load.file={read(line).path}"]).points[0]
        for line in (CHAT, CHAT | {"temperature": 0.7})
    )
    replacements = Replacements([released.columns() | {"cell_id": faithful.cell_id}])
    replacements.expect(faithful)
    assert "because load.file changed" in next(replacements.lines())


def test_naming_the_served_model_changes_no_id(read):
    def point_id(line):
        return make_plan([*ENDPOINT, "workload=prompts", f"load.file={read(line).path}"]).points[0].id

    assert point_id(CHAT) == point_id(CHAT | {"model": "served"}) != point_id(CHAT | {"model": "adapter"})


def test_the_chat_route_changes_no_id_where_it_was_used_already(read):
    for same in (["load.api=chat"], ["workload=prompts", f"load.file={read(CHAT).path}"]):
        plain, routed = (
            make_plan([*ENDPOINT, f"{ENDPOINT[1]}{end}", *same]) for end in ("", "/v1/chat/completions")
        )
        assert plain.points[0].id == routed.points[0].id


def test_a_plan_shows_no_secret_of_a_request():
    secrets = ["+load.headers.X-Api-Key=do-not-keep", '+load.body.auth={"token": "do-not-keep"}']
    plan = make_plan([*ENDPOINT, *secrets])
    assert "do-not-keep" not in str([*json_lines(plan), plan.config_yaml, plan.command, plan.points])


def test_body_and_headers_merge_over_the_layers(conf):
    row = "{concurrency: 1, load: {body: {top_k: 1, seed: 2}, headers: {x-a: row, X-B: row}}}"
    folder = conf(exp__own=f"url: http://127.0.0.1:1\ngrid:\n  a: {row}\n")
    overrides = ["+exp=own", "+load.body.top_k=3", "+load.headers.X-A=typed", "+load.headers.X-B=null"]
    [point] = make_plan(overrides, folder).points
    assert (point.load.settings.body, point.load.settings.sent_headers) == (
        {"top_k": 3, "seed": 2},
        (("X-A", "typed"),),
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+load.body.stream=false"], "cannot set prompt, messages or stream"),
        (["+load.body.max_tokens=many"], "max_tokens should be a whole number"),
        (["+load.body.stop=[a"], "should be valid JSON"),
        (["+load.headers={X-Api-Key: abc}"], "should be valid JSON"),
        (["+load.headers.X-A=b\r\nX-B: c"], "printable ASCII"),
        (["+load.headers.Content-Length=1"], "cannot have a header named"),
        (["workload=images", "load.image_size=720p"], "WIDTHxHEIGHT"),
        (["workload=images", "load.api=completions"], "needs load.api=chat"),
        (["+load.body.top_k=1", "loadgen=vllm"], "cannot add load.body"),
    ],
)
def test_a_request_that_cannot_be_sent_is_refused_while_planning(overrides, message):
    with pytest.raises(UsageError, match=message):
        make_plan([*ENDPOINT, *overrides])
