import json

import pytest

from sweep.analysis.statistics import mcnemar
from sweep.evals.base import wilson_interval
from sweep.evals.gsm8k import last_digits, last_marked_number, last_number

MODELS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")


@pytest.mark.parametrize(
    ("text", "digits", "number", "marked"),
    [
        ("#### 1,234", "1234", "1234", "1234"),
        ("#### -3", "3", "-3", "-3"),
        ("#### 18.00", "0", "18", "18"),
        ("#### 100.", "100", "100", "100"),
        ("#### 4\nNo:\n\n#### 5, as 2 agree", "2", "2", "5"),
        ("It costs $2.50.", "50", "2.5", None),
        ("It costs $1.05", "05", "1.05", None),
        ("a balance of -$7", "7", "-7", None),
        ("about .5", "5", "0.5", None),
        ("16-3", "3", "3", None),
        ("#### [number]", None, None, None),
        ("", None, None, None),
    ],
)
def test_each_rule_reads_its_own_number(text, digits, number, marked):
    assert (last_digits(text), last_number(text), last_marked_number(text)) == (digits, number, marked)


@pytest.mark.parametrize("read", [last_digits, last_number, last_marked_number])
def test_a_model_that_babbles_digits_is_merely_wrong(read):
    assert len(read("#### " + "1" * 20_000)) == 20_000


@pytest.fixture
def published(reference):
    with (reference / "example_model_solutions.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def correctness(read, published, model):
    return [read(row[model]["solution"]) == read(row["ground_truth"]) for row in published]


def test_the_last_number_agrees_with_every_published_label(published):
    found = [correctness(last_number, published, model) for model in MODELS]
    assert found == [[row[model]["is_correct"] for row in published] for model in MODELS]
    assert [sum(each) for each in found] == [286, 515, 458, 742]


def test_the_sglang_rule_gives_its_known_counts(published):
    assert [sum(correctness(last_digits, published, model)) for model in MODELS] == [296, 515, 467, 742]


def test_mcnemar_tells_apart_two_published_models(published):
    pair = [correctness(last_number, published, model) for model in ("6b_verification", "175b_finetuning")]
    both = list(zip(*pair, strict=True))
    assert mcnemar(both.count((True, False)), both.count((False, True))) == pytest.approx(0.00315, abs=5e-6)


def test_the_interval_is_wilsons():
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=5e-5)
