import re

import pytest

from tests.report.runs import gsm8k, line_with, point, repeats, report

BASELINE = repeats([100, 110, 90])
POINT = "| TP4 · c=8"


def test_pairing_finds_a_gain_under_drift(tmp_path):
    text = report(tmp_path, BASELINE + repeats([105, 115.6, 94.4], arm="marlin")[::-1])
    assert re.search(r"\+4\.99% \| \+4\.\d+% to \+5\.\d+% \| 3 \| \*\*better", line_with(text, POINT))
    assert "| `--moe-backend` | not set | `marlin` | 1 |" in text


def test_latency_is_better_when_lower_and_each_arm_is_compared_with_the_baseline(tmp_path):
    arms = {"baseline": 100, "slow": 120, "quick": 80}
    points = [row for arm, ms in arms.items() for row in repeats([1, 1], arm=arm, median_ttft_ms=ms)]
    text = report(tmp_path, points, deciding_metrics=["median_ttft_ms"])
    assert "(slow against baseline): 1 worse" in text and "(quick against baseline): 1 better" in text
    assert "corrected for 2 comparisons" in text
    assert "100.0 / 120.0 / 80.00" in text


def test_one_repeat_gives_no_verdict(tmp_path):
    text = report(tmp_path, repeats([100]) + repeats([200], arm="other"))
    assert "+100.0% | 1 | no verdict" in line_with(text, POINT)


def test_a_failed_boot_takes_its_pair_out(tmp_path):
    other = repeats([100, 110, 500], arm="other")
    other[2]["status"] = "server_died"
    assert "| 2 | equivalent | server_died" in line_with(report(tmp_path, BASELINE + other), POINT)


def test_an_inconclusive_change_says_how_many_more_repeats(tmp_path):
    text = report(tmp_path, BASELINE + repeats([101, 113, 95], arm="other"))
    assert re.search(r"inconclusive \| about \d more repeats? to settle", line_with(text, POINT))


def test_arms_that_share_a_server_get_no_verdict(tmp_path):
    both = {"arms": ["baseline", "other"]}
    text = report(tmp_path, repeats([100, 101, 102], **both), [gsm8k(**both)])
    assert "Output tok/s (other against baseline): 1 same server." in text
    assert "Accuracy (other against baseline): 1 same server." in text
    assert "| TP4 | other | same server |" in text


def test_a_pair_on_other_gpus_is_pointed_out(tmp_path):
    text = report(tmp_path, BASELINE + repeats([100, 110, 90], arm="other", gpu_ids=list("4567")))
    assert "not on the same node and GPUs" in line_with(text, POINT)


def test_a_cpu_is_judged_by_its_plain_throughput(tmp_path):
    cpu = {"gpus": 0, "output_throughput_per_gpu": None}
    points = repeats([10, 10], **cpu) + repeats([20, 20], arm="other", **cpu)
    assert "**better**" in report(tmp_path, points, deciding_metrics=["output_throughput_per_gpu"])


def test_accuracy_is_compared_question_by_question(tmp_path):
    before = gsm8k([True] * 209 + [False] * 152 + [True] * 306)
    after = gsm8k([False] * 209 + [True] * 152 + [True] * 306, arm="other", status="check_failed")
    text = report(tmp_path, [point(), point(arm="other")], [before, after])
    assert "| 667 | 209 | 152 | 0.00315 | **worse** |" in text


def test_an_eval_that_broke_off_is_not_compared(tmp_path):
    evals = [gsm8k(), gsm8k([False] * 10, arm="other", status="server_died")]
    assert "Accuracy (other against baseline): 1 not measured" in report(
        tmp_path, [point(), point(arm="other")], evals
    )


def test_requests_that_failed_are_not_lost_questions(tmp_path):
    evals = [gsm8k([True] * 200), gsm8k([None] * 9 + [True] * 191, arm="other")]
    text = report(tmp_path, [point(), point(arm="other")], evals)
    assert "| 191 | 0 | 0 | 1 | no significant difference |" in text


def test_a_few_questions_are_too_few_to_tell(tmp_path):
    text = report(
        tmp_path, [point(), point(arm="other")], [gsm8k([True] * 4), gsm8k([False] * 4, arm="other")]
    )
    assert "1 too few questions to tell" in text and "no significant difference" not in text


@pytest.mark.parametrize(
    ("speed", "columns", "verdict"),
    [
        (2, {"completed": 96, "failed": 4}, "**worse** | ⚠ the candidate dropped 4.0% of its requests"),
        (0.5, {"client_saturated": True}, "no verdict (invalid rows)"),
        (2, {"client_saturated": True}, "no verdict (invalid rows)"),
    ],
)
def test_an_arm_is_not_judged_by_what_its_client_or_its_dropped_requests_did(
    tmp_path, speed, columns, verdict
):
    other = repeats([100 * speed, 110 * speed, 90 * speed], arm="other", **columns)
    assert verdict in line_with(report(tmp_path, BASELINE + other), POINT)
