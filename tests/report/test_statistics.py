import math
import random

import numpy as np
import pytest
from scipy import stats

from sweep.analysis.statistics import Standard, Verdict, mcnemar, paired, unpaired
from sweep.report.write import judge_arms
from sweep.store.results import Results, RunInfo

BEFORE, AFTER = [100, 103, 98, 101], [106, 107, 104, 108]


def test_paired_interval_is_students_with_bonferroni():
    expected = stats.ttest_rel(np.log(AFTER), np.log(BEFORE)).confidence_interval(1 - 0.05 / 3)
    assert paired(BEFORE, AFTER).interval(3) == pytest.approx(np.expm1(expected))


def test_unpaired_interval_is_welchs():
    expected = stats.ttest_ind(np.log(AFTER[:3]), np.log(BEFORE), equal_var=False).confidence_interval()
    assert unpaired(BEFORE, AFTER[:3]).interval(1) == pytest.approx(np.expm1(expected))


@pytest.mark.parametrize("method", [paired, unpaired])
@pytest.mark.parametrize(
    ("after", "verdict"),
    [
        ([105, 105.1, 104.9], Verdict.BETTER),
        ([95, 95.1, 94.9], Verdict.WORSE),
        ([100, 100, 100], Verdict.EQUIVALENT),
        ([100.5, 100.51, 100.49], Verdict.EQUIVALENT),
        ([100.7, 100.8, 100.9], Verdict.INCONCLUSIVE),
        ([1e-30, 1e30, 100], Verdict.INCONCLUSIVE),
    ],
)
def test_a_verdict_follows_from_the_interval_and_the_margin(method, after, verdict):
    assert Standard(margin=0.01, comparisons=1).verdict(method([100] * 3, after)) == verdict


def test_further_repeats_are_the_fewest_that_settle():
    standard, estimate = Standard(margin=0.01, comparisons=5), paired([100] * 3, [101, 103, 105])
    further = standard.further_repeats(estimate)
    assert standard.verdict(estimate.after(further - 1)) == Verdict.INCONCLUSIVE
    assert standard.verdict(estimate.after(further)) == Verdict.BETTER
    assert standard.further_repeats(paired([100] * 3, [80, 100, 125])) is None


def test_mcnemar_is_the_exact_binomial_test():
    assert mcnemar(209, 152) == pytest.approx(0.00315, abs=5e-6)
    assert mcnemar(600, 719) == pytest.approx(stats.binomtest(600, 1319).pvalue)
    assert mcnemar(0, 0) == mcnemar(4, 4) == 1


def simulated_reports(*, gain, boot_noise, point_noise, drift, repeats=5, reports=1000):
    """The verdicts on five points. Each boot has its own luck, and the machine drifts from boot to boot."""
    chance = random.Random(0)
    order = [(n, arm) for n in range(repeats) for arm in ("ab" if n % 2 == 0 else "ba")]
    shared = {"series_id": "s", "request_rate": None, "status": "ok", "valid": True}
    for _ in range(reports):
        rows = []
        for boot, (repeat, arm) in enumerate(order):
            level = math.exp(chance.gauss(drift * boot, boot_noise)) * (1 + gain * (arm == "b"))
            for cell in range(1, 6):
                place = {"cell_id": cell, "concurrency": cell, "repeat": repeat, "arms": [arm]}
                rows.append(shared | place | {"output_throughput": level * chance.gauss(1, point_noise)})
        yield judge_arms(Results(None, RunInfo("ab", [], ["a", "b"]), rows, [], [])).all()


@pytest.mark.parametrize(
    ("conditions", "most"),
    [
        ({"boot_noise": 0.01, "point_noise": 0.003, "drift": 0.003}, 0.04),
        ({"boot_noise": 0.0, "point_noise": 0.01, "drift": 0.0}, 0.04),
        # Noise far above the margin spends nearly all that the correction allows.
        ({"boot_noise": 0.03, "point_noise": 0.02, "drift": 0.01, "repeats": 3}, 0.05),
    ],
)
def test_identical_arms_rarely_get_a_verdict(conditions, most):
    reports = simulated_reports(gain=0, **conditions)
    assert np.mean([Verdict.BETTER in found or Verdict.WORSE in found for found in reports]) <= most


def test_a_five_percent_gain_is_found():
    reports = simulated_reports(gain=0.05, boot_noise=0.01, point_noise=0, drift=0.003)
    assert np.mean([set(found) == {Verdict.BETTER} for found in reports]) >= 0.92
