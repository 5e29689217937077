"""What `eval=drift` asks and stores, and what it says of a server that cannot give it."""

import json
import math

import pytest

from sweep.analysis.divergence import drift_of, kl_divergence
from sweep.core.errors import UsageError
from sweep.evals.client import EvalClient
from sweep.evals.drift import METHOD, Drift
from sweep.model.ids import digest
from tests.evals.logprobs import Model, small_drift


def grade(server, context=None, **settings):
    drift = small_drift(**{"questions": 4} | settings)
    return drift.grade(drift.prepare(), EvalClient(server.target, context, 10))


def changed(change):
    """Responds as the model does, after `change` has been given the reply's `logprobs`."""

    def respond(request):
        body = Model().completion(request)
        change(body["choices"][0]["logprobs"])
        return 200, body

    return respond


def test_no_request_can_find_its_prompt_in_the_cache_and_the_batch_is_full(serve):
    server = serve(lambda request: (200, Model().completion(request)))
    result = grade(server, concurrency=6)
    assert result.columns["status"] == "ok" and result.columns["own_divergence"] == 0
    assert "score" not in result.columns and server.routes == {"/v1/completions"}
    assert [(one["phase"], one["question"], len(one["tokens"])) for one in result.answers] == [
        *(("serial", number, 4) for number in (0, 1)),
        *(("batch", number, 8) for number in (0, 1, 2, 3, 0, 1)),
    ]
    assert len({request["cache_salt"] for request in server.requests}) == len(server.requests)


def test_a_server_that_refuses_a_salt_is_asked_without(serve):
    server = serve(
        lambda request: (400, {}) if "cache_salt" in request else (200, Model().completion(request))
    )
    assert grade(server).columns["failed"] == 0


def test_the_shipped_prompts_are_those_of_their_method():
    """Rows are compared by their prompts, so other prompts need another METHOD."""
    prompts = [question.text for question in Drift(name="drift").prepare()]
    assert (METHOD, digest(prompts), len(set(prompts))) == ("1", "c48de82ea0a40cee", 64)
    assert [question.text for question in small_drift().prepare()] == prompts[:14]


def test_a_prompt_beyond_the_context_is_left_out_and_the_rest_compared():
    class Short(Model):
        context = 1024

    drift = small_drift(questions=16)
    short, long = (drift.grade(drift.prepare(), model).answers for model in (Short(), Model()))
    assert {one["question"] for one in long} - {one["question"] for one in short} == {15}
    assert drift_of(long, short, 0).size == 0


def test_own_text_may_be_plain_or_records_and_has_a_protocol_of_its_own(tmp_path):
    (tmp_path / "a.txt").write_text("plain words " * 50)
    (tmp_path / "b.jsonl").write_text(
        "\n".join(json.dumps({key: f"a {key} " * 50}) for key in ("text", "prompt"))
    )
    drift = Drift(name="drift", data=str(tmp_path)).planned(1, {})
    assert {word for one in drift.prepare() for word in one.text.split()} == {
        "plain",
        "words",
        "a",
        "text",
        "prompt",
    }
    assert (
        drift.columns()["protocol"] != Drift(name="drift").columns()["protocol"] and drift.concurrency == 32
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("short.txt", b"too short", "at least 960 characters"),
        ("chat.jsonl", b'{"messages": []}', "needs a 'text' or a 'prompt'"),
        ("binary.txt", b"\xff\x00\xfe" * 999, "binary.txt"),
        ("absent.txt", None, "absent.txt"),
    ],
)
def test_own_text_that_cannot_be_used_is_refused(tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        Drift(name="drift", data=str(tmp_path / name)).prepare()


VLLM_REFUSAL = {"error": {"message": "Requested sample logprobs of 5, which is greater than max allowed: 0"}}


@pytest.mark.parametrize(
    ("respond", "message"),
    [
        (lambda request: (400, VLLM_REFUSAL), "greater than max allowed"),
        (lambda request: (200, {"choices": [{"text": "Yes", "logprobs": None}]}), "has no log-probabilities"),
        (changed(lambda found: found.update(top_logprobs=[])), "cannot be read"),
        (changed(lambda found: found.update({key: found[key][:1] for key in found})), "Only 1 of 4 tokens"),
        (changed(lambda found: found["top_logprobs"][0].update(x=17.5)), "logits"),
    ],
)
def test_a_server_without_log_probabilities_is_told_the_flag_and_gets_no_score(serve, respond, message):
    columns = grade(serve(respond)).columns
    assert (columns.keys(), columns["status"]) == ({"status", "error"}, "unsupported")
    assert message in columns["error"] and "--max-logprobs" in columns["error"]


@pytest.mark.parametrize(
    "respond",
    [
        lambda request: (
            400,
            {"error": {"message": "Out of range float values are not JSON compliant: nan"}},
        ),
        changed(lambda found: found["token_logprobs"].__setitem__(1, None)),
    ],
    ids=["vllm", "sglang"],
)
def test_nan_fails_the_server(serve, respond):
    columns = grade(serve(respond)).columns
    assert columns["status"] == "check_failed" and "NaN" in columns["error"]


def test_the_engines_spellings_of_no_chance_and_of_half_a_character_are_no_drift(serve):
    def spelling(fragment, never):
        def change(found):
            found["top_logprobs"][0] = {found["tokens"][0]: found["token_logprobs"][0], "x": never}
            found["tokens"][2], found["top_logprobs"][2] = fragment, {fragment: found["token_logprobs"][2]}

        return grade(serve(changed(change))).answers

    vllm, sglang = spelling("", -9999.0), spelling("\xe4\xb8", None)
    assert {len(one["tokens"]) for one in vllm + sglang} == {3}
    assert drift_of(vllm, sglang, 0).size < 1e-9


def test_a_server_that_is_wrong_in_a_batch_fails_with_no_baseline():
    columns = Model(in_a_batch=2).graded().columns
    assert columns["status"] == "check_failed" and "in a batch than alone" in columns["error"]


def logs(**probabilities):
    return {token: math.log(probability) for token, probability in probabilities.items()}


def test_divergence_is_kl_with_the_unlisted_tokens_as_one():
    exact = 0.5 * math.log(0.5 / 0.3) + 0.3 * math.log(0.3 / 0.6) + 0.2 * math.log(0.2 / 0.1)
    assert kl_divergence(logs(a=0.5, b=0.3), logs(b=0.6, a=0.3)) == pytest.approx(exact)
    # Two tokens that swap places at the end of the list are no change, but a new favourite is.
    assert kl_divergence(logs(a=0.5, b=0.1), logs(a=0.5, c=0.1)) == pytest.approx(0)
    assert kl_divergence(logs(a=0.9, b=0.05), logs(c=0.9, d=0.05)) > 2
    assert math.isfinite(kl_divergence({"a": 0.0}, {"b": 0.0, "a": -3.4e38}))


def test_replies_are_compared_up_to_the_token_at_which_they_part():
    def reply(tokens):
        tops = [logs(**{token: 0.9}) for token in tokens]
        return [{"phase": "batch", "text": "p", "prompt_tokens": 1, "tokens": tokens, "top_logprobs": tops}]

    places = drift_of(reply("abcde"), reply("abxde"), 0).whole.places
    assert [(one.written, one.top_changed) for one in places] == [("", False), ("a", False), ("ab", True)]
