"""The prompts that a server receives: random ones, a user's and a trace's."""

import json

import pytest

from sweep.core.errors import Failure
from sweep.workloads.requests import RequestMaker
from tests.load.loads import changed, random_load

FORMS = {
    "text": {},
    "templated text": {"chat_template": True},
    "chat": {"chat_template": True, "api": "chat"},
    "ids": {"prompt_format": "ids"},
    "templated ids": {"prompt_format": "ids", "chat_template": True},
}
LOAD = random_load((100, 100), (4, 4), num_requests=8, concurrency=2, warmup_requests=4)


def shared(*prompts):
    """How many tokens they all begin with."""
    return next(place for place, tokens in enumerate(zip(*prompts, strict=False)) if len(set(tokens)) > 1)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("vocabulary", ["words", "no_words"])
def test_the_server_counts_each_prompt_at_the_length_that_was_drawn(vocabulary, form, request):
    vocabulary = request.getfixturevalue(vocabulary)
    for length in (40, 257):
        load = random_load((length, length), (1, 1), num_requests=100, **FORMS[form])
        made = list(RequestMaker(load, 0, vocabulary.tokenizer).timed())
        assert {(vocabulary.count(one.content), one.input_tokens) for one in made} == {(length, length)}
        assert len({tuple(vocabulary.ids(one.content)) for one in made}) == 100


def test_lengths_fill_their_bounds_and_stay_inside(words):
    made = list(RequestMaker(random_load((40, 50), (8, 10), num_requests=300), 0, words.tokenizer).timed())
    assert {words.count(one.content) for one in made} == set(range(40, 51))
    assert {one.max_tokens for one in made} == {8, 9, 10}


def test_random_ids_hold_no_special_token(words):
    [made] = RequestMaker(
        random_load((20_000, 20_000), (1, 1), 1, prompt_format="ids"), 0, words.tokenizer
    ).timed()
    assert not set(words.ids(made.content)) & set(words.backend.get_added_tokens_decoder())


def test_a_prompt_shorter_than_its_template_is_refused(words):
    with pytest.raises(Failure, match="its template alone takes"):
        next(RequestMaker(random_load((4, 4), (1, 1), 1, chat_template=True), 0, words.tokenizer).timed())


def test_no_prompt_begins_like_that_of_another_point_repeat_or_warm_up(words):
    points = [
        (LOAD, 0),
        (LOAD, 1),
        *((changed(LOAD, **change), 0) for change in ({"concurrency": 4}, {"seed": 1})),
    ]
    points.append((changed(LOAD, input_tokens=(200, 200)), 0))
    workloads = [RequestMaker(load, repeat, words.tokenizer) for load, repeat in points]
    made = [one for w in workloads for one in (w.test_request(), *w.warmups(), *w.timed())]
    assert len({tuple(words.ids(one.content)[:8]) for one in made}) == len(made) == 5 * 13


def test_two_servers_get_the_same_prompts_in_whichever_order_the_points_run(serve, sweep):
    upwards, downwards = serve(), serve()
    sweep(upwards.url, "concurrency=[1,2]", "load.prompt_salt=7")
    sweep(downwards.url, "concurrency=2", "load.prompt_salt=7")
    sweep(downwards.url, "concurrency=1", "load.prompt_salt=7")
    assert len(upwards.prompts) == 12
    assert set(upwards.prompts) == set(downwards.prompts[:8] + downwards.prompts[9:])  # less a test request


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("vocabulary", ["words", "no_words"])
def test_shared_prefixes_are_shared_for_their_length_and_no_further(vocabulary, form, request):
    vocabulary = request.getfixturevalue(vocabulary)
    load = changed(LOAD, shared_prefix_fraction=0.5, shared_prefixes=2, **FORMS[form])
    ids = [vocabulary.ids(one.content) for one in RequestMaker(load, 0, vocabulary.tokenizer).timed()]
    assert 50 <= shared(*ids[0::2]) < 70
    assert shared(*ids[:2]) < 20


def write_lines(path, lines):
    """As an editor on Windows might save it."""
    text = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    path.write_bytes(text.encode("utf-8-sig"))
    return f"load.file={path}"


def test_a_users_prompts_are_sent_as_they_are_once_each(serve, sweep, tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où?"}]
    lines = [{"prompt": "Déjà vu", "id": 1}, {"messages": chat, "max_tokens": 7}]
    server = serve()
    run = sweep(
        server.url,
        "workload=prompts",
        write_lines(tmp_path / "p.jsonl", lines),
        "concurrency=1",
        "load.prompt_salt=none",
    )
    assert server.prompts == ["Déjà vu", chat]
    assert [(call.path, call.request["max_tokens"]) for call in server.calls[1:]] == [
        ("/v1/completions", 4),
        ("/v1/chat/completions", 7),
    ]
    assert not any("ignore_eos" in call.request for call in server.calls)
    assert [r["input_tokens"] for r in run.requests] == [r["intended_input_tokens"] for r in run.requests]


def test_sharegpt_gives_each_conversations_first_question(serve, sweep, tmp_path):
    turns = [{"from": "gpt", "value": "Hello."}, {"from": "human", "value": "Why?"}]
    path = tmp_path / "sharegpt.json"
    path.write_text(json.dumps([{"conversations": turns}, {"conversations": turns[:1]}], indent=1))
    server = serve()
    assert sweep(server.url, "workload=prompts", f"load.file={path}", "load.prompt_salt=none").status == 0
    assert server.prompts == [[{"role": "user", "content": "Why?"}]]


def test_a_bad_line_is_named_before_anything_is_sent(serve, sweep, tmp_path):
    server = serve()
    run = sweep(
        server.url, "workload=prompts", write_lines(tmp_path / "p.jsonl", [{"prompt": "a"}, {"b": 1}])
    )
    assert (run.status, server.heads) == (2, [])
    assert "p.jsonl, line 3" in run.output


TRACE = [
    {"timestamp": 5000, "input_length": 1200, "output_length": 3, "hash_ids": [0, 1, 2]},
    {"timestamp": 6000, "input_length": 9000, "output_length": 3, "hash_ids": list(range(18))},
    {"timestamp": 7000, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 30]},
    {"timestamp": 9000, "input_length": 600, "output_length": 2, "hash_ids": [0, 31]},
]


@pytest.mark.parametrize(
    ("settings", "starts"),
    [
        (["concurrency=null", "load.speed=20"], [0, None, 0.1, 0.2]),
        (["concurrency=1", "load.pace=closed"], None),
    ],
)
def test_a_trace_keeps_its_lengths_its_prefixes_and_its_clock(settings, starts, serve, sweep, tmp_path):
    server = serve(model={"max_model_len": 2048})
    run = sweep(server.url, "workload=trace", write_lines(tmp_path / "t.jsonl", TRACE), *settings)
    [row], (first, second, third) = run.points, sorted(server.prompts, key=len, reverse=True)
    assert [len(first), len(second), len(third), row["total_output_tokens"]] == [1200, 1100, 600, 10]
    assert (shared(first, second), shared(first, third)) == (1024, 512)
    assert (row["status"], row["over_context"], row["failed"]) == ("ok", 1, 0)
    assert [record["status"] for record in run.requests] == ["ok", "over_context", "ok", "ok"]
    assert "1 requests were longer than the context" in run.output
    if starts:
        assert [record["start_s"] for record in run.requests] == pytest.approx(starts, abs=1e-6)


def test_a_trace_of_which_nothing_fits_fails_its_point(serve, sweep, tmp_path):
    server = serve(model={"max_model_len": 256})
    run = sweep(server.url, "workload=trace", write_lines(tmp_path / "t.jsonl", TRACE), "concurrency=null")
    assert (run.status, run.points[0]["over_context"], server.prompts) == (1, 4, [])
