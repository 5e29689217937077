import subprocess
import sys
import time
from dataclasses import replace
from itertools import count
from threading import Barrier

import pyarrow as pa
import pytest

from sweep.columns.evals import GradedReply
from sweep.columns.schema import ANSWERS, EVALS
from sweep.evals import client, get_eval
from tests.evals import oracle

SGLANG = get_eval("gsm8k")(name="gsm8k_sglang", concurrency=4, protocol="sglang", floor=0.84)
INFERENCEX = get_eval("gsm8k")(name="gsm8k_inferencex", concurrency=4, protocol="inferencex", floor=0.9)
CANARY = get_eval("canary")(name="canary", concurrency=8, protocol="sglang", questions=40)
EOS = get_eval("eos")(name="eos", concurrency=4)
IMAGE = get_eval("image")(name="image", concurrency=9)


def changed(eval, **settings):
    return eval.model_copy(update=settings)


def says(request, text, finish_reason="stop", **message):
    body = {"message": {"content": text, **message}} if "messages" in request else {"text": text}
    return 200, {"choices": [{**body, "finish_reason": finish_reason}]}


def right(request):
    return says(request, oracle.answer(request))


def scripted(exceptions):
    """Answers rightly, but for the requests whose places in the order of arrival are given."""
    arrivals = count()
    return lambda request: exceptions.get(next(arrivals), right)(request)


def wrong(request):
    return says(request, "#### 1")


def grade(eval, server, context=None, timeout_s=30, copies=1):
    """It asks a rehearsal's questions as a real run would, with no reply in the requests."""
    questions = eval.rehearsed().prepare() * copies
    return eval.grade(questions, client.EvalClient(server.target, context, timeout_s))


@pytest.mark.parametrize(
    ("eval", "questions", "answers", "extra"),
    [
        (SGLANG, 8, 8, set()),
        (INFERENCEX, 8, 8, {"flexible_score"}),
        (CANARY, 8, 16, {"serial_score", "p_value"}),
        (EOS, 4, 4, set()),
        (IMAGE, 18, 18, {"serial_score"}),
    ],
)
def test_right_replies_pass_every_eval(serve, eval, questions, answers, extra):
    result = grade(eval, serve(right))
    expected = {"status": "ok", "error": None, "questions": questions, "correct": questions}
    expected |= dict.fromkeys(("wrong", "truncated", "unparsed", "failed"), 0)
    expected |= dict.fromkeys({"score", "score_high", *extra}, 1)
    assert result.columns == expected | {"score_low": pytest.approx(questions / (questions + 1.96**2), 1e-4)}
    assert set(result.columns) <= set(EVALS.names)
    assert GradedReply.__required_keys__ <= set(result.answers[0]) <= set(ANSWERS.names)
    assert pa.Table.from_pylist(result.answers, ANSWERS).num_rows == answers


@pytest.mark.parametrize("eval", [SGLANG, INFERENCEX, CANARY, EOS, IMAGE])
def test_only_a_rehearsal_tells_the_server_the_right_replies(serve, eval):
    rehearsed, echo = eval.rehearsed(), serve(lambda request: says(request, request["rehearsed_reply"]))
    result = rehearsed.grade(rehearsed.prepare(), client.EvalClient(echo.target, None, 30))
    assert (result.columns["status"], result.columns["score"]) == ("ok", 1)
    grade(eval, real := serve(right))
    assert {key for request in real.requests for key in request} <= {
        *("model", "prompt", "messages", "temperature", "max_tokens", "stop", "top_p", "seed")
    }


def test_heavy_libraries_are_imported_only_when_used():
    script = """
import sys, sweep.rehearsal.server
assert not {"PIL", "httpx", "numpy"} & set(sys.modules)
from sweep.evals import eval_kinds, get_eval
list(map(get_eval, eval_kinds()))
assert not {"PIL", "httpx", "pyarrow", "tokenizers"} & set(sys.modules)
import sweep.evals.client
assert not {"PIL", "scipy"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_sglang_protocol_sends_completions_with_its_stops(serve):
    grade(SGLANG, server := serve(right))
    assert server.routes == {"/v1/completions"}
    assert server.requests[0] | {"prompt": ""} == {
        "model": "model",
        "prompt": "",
        "temperature": 0,
        "max_tokens": 512,
        "stop": ["Question", "Assistant:", "<|separator|>"],
    }


@pytest.mark.parametrize(
    ("context", "budget"), [(2048, 1024), (4096, 2048), (9472, 5376), (2**20, 16384), (None, 16384)]
)
def test_the_inferencex_protocol_fits_its_budget_to_the_context(serve, context, budget):
    grade(INFERENCEX, server := serve(right), context)
    assert server.routes == {"/v1/chat/completions"}
    assert (server.requests[0]["max_tokens"], server.requests[0]["stop"]) == (budget, ["</s>", "<|im_end|>"])


def test_questions_are_asked_at_the_concurrency_given(serve):
    together = Barrier(SGLANG.concurrency, timeout=20)

    def once_all_are_here(request):
        together.wait()
        return right(request)

    assert grade(SGLANG, serve(once_all_are_here)).columns["score"] == 1


@pytest.mark.parametrize("eval", [SGLANG, INFERENCEX])
def test_truncated_unparsed_and_failed_are_counted_apart(serve, eval):
    script = {
        0: lambda request: says(request, "Take 7.\n\n" + oracle.answer(request)),
        1: lambda request: says(request, "Let me think about", "length"),
        2: lambda request: says(request, "No idea."),
        3: lambda request: (500, b"out of\nmemory"),
    }
    result = grade(changed(eval, concurrency=1, floor=None), serve(scripted(script)), copies=3)
    counts = [result.columns[name] for name in ("status", "correct", "truncated", "unparsed", "failed")]
    assert counts == ["ok", 21, 1, 1, 1]
    assert result.columns["score"] == 21 / 23
    assert [answer["correct"] for answer in result.answers[:4]] == [True, False, False, False]
    assert result.answers[3]["error"] == "HTTP 500: out of memory"


@pytest.mark.parametrize(("floor", "status"), [(None, "ok"), (0.75, "ok"), (0.76, "check_failed")])
def test_a_score_must_reach_its_floor(serve, floor, status):
    columns = grade(changed(SGLANG, floor=floor), serve(scripted({0: wrong, 1: wrong}))).columns
    assert (columns["score"], columns["status"]) == (0.75, status)


@pytest.mark.parametrize(
    ("spoil", "scores", "error"),
    [
        (lambda text: text.replace("####", "So"), (0, 1), "The score of 0 is below the floor of 0.9"),
        (lambda text: text + "\nThat took 1 step.", (1, 0), "The flexible score of 0 is below"),
    ],
)
def test_inferencex_needs_both_scores(serve, spoil, scores, error):
    server = serve(lambda request: says(request, spoil(oracle.answer(request))))
    columns = grade(INFERENCEX, server).columns
    assert (columns["score"], columns["flexible_score"]) == scores
    assert columns["error"].startswith(error)


@pytest.mark.parametrize(("content", "field"), [(None, "reasoning"), ("\n", "reasoning_content")])
def test_empty_content_falls_back_to_the_reasoning(serve, content, field):
    server = serve(lambda request: says(request, content, **{field: oracle.answer(request)}))
    assert grade(INFERENCEX, server).columns["score"] == 1


@pytest.mark.parametrize(("spoilt", "p_value", "status"), [(5, 1 / 16, "ok"), (6, 1 / 32, "check_failed")])
def test_the_canary_fails_when_batching_changes_the_score(serve, spoilt, p_value, status):
    result = grade(CANARY, serve(scripted(dict.fromkeys(range(8, 8 + spoilt), wrong))))
    assert (result.columns["serial_score"], result.columns["score"]) == (1, 1 - spoilt / 8)
    assert (result.columns["p_value"], result.columns["status"]) == (pytest.approx(p_value), status)
    assert [answer["phase"] for answer in result.answers] == ["serial"] * 8 + ["batch"] * 8


def test_one_reply_that_never_ends_fails_the_eos_eval(serve):
    server = serve(scripted({2: lambda request: says(request, "and on " * 50, "length")}))
    columns = grade(EOS, server).columns
    assert columns["error"] == (
        "1 of 4 short answers did not end with finish_reason 'stop'. "
        "If the model needs more tokens to think, raise eval.eos.max_tokens."
    )
    assert not {"stop", "ignore_eos"} & set(server.requests[0])


@pytest.mark.parametrize(("floor", "status"), [(None, "check_failed"), (0.1, "ok")])
def test_a_blind_model_gets_one_picture_in_nine(serve, floor, status):
    server = serve(lambda request: says(request, "Not a blue square: a **Red** circle, on white."))
    columns = grade(changed(IMAGE, floor=floor), server).columns
    assert (columns["correct"], columns["status"]) == (2, status)


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ((400, {"message": "too long"}), "too long"),
        ((200, b"<html>\xff"), "not a completion"),
        ((200, {"choices": []}), "not a completion"),
        ((200, {"choices": [{"text": "12", "finish_reason": "abort"}]}), "'abort'"),
        (None, "disconnected"),
    ],
)
@pytest.mark.parametrize("eval", [changed(SGLANG, floor=None), CANARY])
def test_failed_requests_leave_no_score_and_no_pass(serve, eval, response, cause):
    columns = grade(eval, serve(lambda request: response)).columns
    assert columns["status"] == "check_failed"
    assert cause in columns["error"]
    assert not {"score", "p_value"} & set(columns)


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(client, "RETRY_PAUSES_S", (0, 0))


def busy(request):
    return 503, b"try later"


def test_a_question_that_is_turned_away_is_asked_again(serve, no_pauses):
    columns = grade(SGLANG, serve(scripted({0: busy, 1: busy}))).columns
    assert (columns["status"], columns["score"], columns["failed"]) == ("ok", 1, 0)


@pytest.mark.parametrize("eval", [SGLANG, CANARY, EOS])
def test_a_request_that_fails_is_not_a_wrong_answer(serve, no_pauses, eval):
    server = serve(scripted(dict.fromkeys(range(3), busy)))
    columns = grade(changed(eval, concurrency=1, floor=1), server, copies=5).columns
    assert (columns["status"], columns["score"], columns["failed"]) == ("ok", 1, 1)


def test_a_server_that_turns_every_question_away_has_not_failed_the_eval_itself(serve, no_pauses):
    columns = grade(SGLANG, serve(busy)).columns
    assert columns["status"] == "requests_failed" and "score" not in columns


def test_an_echoed_key_is_not_stored(serve):
    server = serve(lambda request: (401, b"bad key sk-12345678"))
    server.target = replace(server.target, api_key="sk-12345678")
    assert grade(EOS, server).answers[0]["error"].startswith("HTTP 401: bad key <hidden> An API key")


def test_a_frozen_server_is_sent_nothing_more(serve, monkeypatch):
    monkeypatch.setattr(client, "SLOWEST_TOKENS_PER_S", 1e9)

    def freeze(request):
        server.closing.wait()

    server = serve(scripted({1: freeze}))
    columns = grade(CANARY, server, timeout_s=1).columns
    assert (columns["status"], columns["failed"], len(server.requests)) == ("check_failed", 15, 2)
    assert "answered nothing for 1 s" in columns["error"]


def test_a_long_answer_may_outlast_the_stall_deadline(serve):
    def slowly(request):
        time.sleep(0.3)
        return right(request)

    assert grade(changed(SGLANG, questions=1), serve(slowly), timeout_s=0.01).columns["status"] == "ok"
