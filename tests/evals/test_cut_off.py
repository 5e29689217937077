"""A reply that runs out of tokens is not a wrong one, and a server that lacks something gets no score."""

import pyarrow as pa
import pytest

from sweep.analysis.gate import Kind, findings_of
from sweep.analysis.symptoms import followed_as
from sweep.analysis.verdicts import Criteria, compare_arms
from sweep.columns.schema import ANSWERS
from sweep.store.current import with_checks_passed
from sweep.store.files import write_table
from sweep.store.runs import side_of
from tests.evals import oracle
from tests.evals.test_grade import EOS, IMAGE, INFERENCEX, changed, grade, right, says, scripted, wrong
from tests.report.runs import gsm8k, point, save

THINKING = {
    "vllm's field": lambda request, text: says(request, None, "length", reasoning=text),
    "sglang's field": lambda request, text: says(request, "", "length", reasoning_content=text),
    "no reasoning parser": lambda request, text: says(request, f"<think>{text}", "length"),
    "minimax's tags": lambda request, text: says(request, f"{text}</mm:think>So it", "length"),
}


@pytest.mark.parametrize(("eval", "way"), [*((INFERENCEX, way) for way in THINKING), (IMAGE, "vllm's field")])
def test_the_reasoning_of_a_reply_that_was_cut_off_is_not_its_answer(serve, eval, way):
    script = {0: lambda request: THINKING[way](request, oracle.answer(request)), 1: wrong}
    result = grade(changed(eval, concurrency=1), serve(scripted(script)))
    columns, first = result.columns, result.answers[0]
    assert (columns["questions"] - columns["correct"], columns["wrong"], columns["truncated"]) == (2, 1, 1)
    assert "Replies that ran out of tokens: 1. Wrong ones: 1." in columns["error"]
    assert (first["parsed"], first["expected"] in first["reasoning"]) == (None, True)


def test_a_finished_reply_is_read_after_its_reasoning_and_not_from_it(serve):
    after = serve(lambda request: says(request, f"<think>red square</think>{oracle.answer(request)}"))
    assert grade(IMAGE, after).columns["score"] == 1
    only = serve(lambda request: says(request, None, reasoning=oracle.answer(request)))
    assert grade(IMAGE, only).columns["unparsed"] == 18


def test_a_budget_and_sampling_reach_the_server_and_keep_scores_apart(serve):
    own = changed(EOS, max_tokens=9000, sampling={"temperature": None, "top_k": 20})
    grade(own, server := serve(right))
    assert server.requests[0] | {"messages": 0} == {
        "model": "model",
        "messages": 0,
        "max_tokens": 9000,
        "top_k": 20,
    }
    assert EOS.columns()["protocol"] is None and own.columns()["protocol"]


@pytest.mark.parametrize(
    ("refusal", "flag"),
    [
        (
            "default chat template is no longer allowed, so you must provide a chat template",
            "--chat-template",
        ),
        ("At most 0 image(s) may be provided in one prompt.", "--language-model-only"),
        ("This model's maximum context length is 512 tokens.", "--max-model-len"),
    ],
)
def test_a_refusal_for_want_of_something_names_the_flag(serve, refusal, flag):
    columns = grade(IMAGE, serve(lambda request: (400, {"error": {"message": refusal}}))).columns
    assert (columns["status"], "score" in columns, flag in columns["error"]) == ("unsupported", False, True)


def findings(folder, baseline, candidate, **columns):
    """Each letter is a reply: r is right, w is wrong and c is cut off."""
    sides = {"baseline": baseline, "new": candidate}
    evals = [gsm8k([letter == "r" for letter in sides[arm]], arm=arm, **columns) for arm in sides]
    results = save(folder, [point(arm=arm) for arm in sides], evals)
    for arm, letters in sides.items():
        answers = [
            {"question": n, "phase": "batch", "correct": letter == "r"}
            | {"finish_reason": "length" if letter == "c" else "stop"}
            for n, letter in enumerate(letters)
        ]
        write_table(folder / f"answers/check-{arm}.parquet", pa.Table.from_pylist(answers, ANSWERS))
    return findings_of(compare_arms(side_of(results, "run"), Criteria(["output_throughput"], 0.02)))


@pytest.mark.parametrize(
    ("baseline", "candidate", "kinds"),
    [
        ("r" * 40, "w" * 10 + "r" * 30, [Kind.LESS_ACCURATE]),
        ("r" * 40, "c" * 10 + "r" * 30, [Kind.CUT_OFF]),
        ("r" * 40, "c" * 3 + "w" * 5 + "r" * 32, [Kind.LESS_ACCURATE]),  # neither would show alone
        ("c" * 10 + "r" * 30, "r" * 30 + "w" * 10, [Kind.LESS_ACCURATE]),  # the scores are equal
        ("c" * 10 + "r" * 30, "r" * 40, []),
        ("c" * 40, "c" * 40, [Kind.MISSING]),
    ],
)
def test_the_gate_tells_cut_off_from_wrong(tmp_path, baseline, candidate, kinds):
    found = findings(tmp_path, baseline, candidate)
    assert [finding.kind for finding in found] == kinds
    assert all(followed_as(one) is Kind.LESS_ACCURATE for one in found if one.is_regression)


def test_an_eval_that_neither_side_can_take_does_not_pass_the_gate(tmp_path):
    [finding] = findings(tmp_path, "r", "r", status="unsupported", score=None, error="Give it --flag.")
    assert (finding.kind, "--flag" in finding.reason) == (Kind.MISSING, True)


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [
        ({"status": "check_failed"}, {"status": "check_failed", "score": None}, Kind.FAILS),
        ({"status": "check_failed"}, {"status": "unsupported", "score": None}, Kind.FAILS),
        ({"status": "unsupported", "score": None}, {}, Kind.MISSING),
    ],
)
def test_one_side_with_no_score_does_not_pass_the_gate(tmp_path, before, after, kind):
    results = save(tmp_path, [point(), point(arm="new")], [gsm8k(**before), gsm8k(arm="new", **after)])
    comparison = compare_arms(side_of(results, "run"), Criteria(["output_throughput"], 0.02))
    assert [finding.kind for finding in findings_of(comparison)] == [kind]


@pytest.mark.parametrize(("marks", "passed"), [([False], None), ([False, True], True)])
def test_an_eval_with_no_floor_does_not_pass_its_server(marks, passed):
    evals = [{"vouches_for": "a", "status": "ok", "has_pass_mark": mark} for mark in marks]
    assert with_checks_passed([{"recipe_id": "a"}], evals)[0]["checks_passed"] is passed
