"""`compare --fail-on-regression` fails when it should, and only then."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from sweep.analysis.gate import Kind, findings_of
from sweep.analysis.verdicts import Criteria, compare_arms, compare_sides
from sweep.core.errors import UsageError
from sweep.report.compare import compare
from sweep.store.results import Results, RunInfo
from sweep.store.runs import criteria_of, side_of
from tests.report.runs import START, gsm8k, point, repeats, save


def curve(speed=1.0, loads=(1, 2, 4), **columns):
    return [point(c, output_throughput=100 * c * speed, **{"completed": 100} | columns) for c in loads]


def search(holds, steps, **columns):
    columns = {"search": True, "started_at": START} | columns
    return [point(c, p99_ttft_ms=50 if c <= holds else 500, **columns) for c in steps]


@pytest.fixture
def gate(tmp_path, cli):
    def run(before, after, *options, evals=((), ()), **settings):
        save(tmp_path / "a", before, evals[0], limits=settings.get("limits", {}))
        save(tmp_path / "b", after, evals[1], **settings)
        status, out, err = cli("compare", tmp_path / "a", tmp_path / "b", "--fail-on-regression", *options)
        assert (status == 0) == ("No regression was shown" in out)
        return status, out.replace("\\", "") + err

    return run


FAILING = {
    "65% slower": (curve(0.35), "judged against a threshold of ±6%"),
    "lacks two points": (curve(loads=[1]), "A has this point, and B does not."),
    "drops 4%": (curve(1.2, completed=96, failed=4), "B dropped 4.0% of its requests"),
    "has a shorter context": (curve(1.2, completed=96, over_context=4), "B dropped 4.0%"),
    "has a lighter load": (curve(2, load='{"output_tokens": [8, 8]}'), "differ in load.output_tokens"),
    "lost its node": (curve(status="node_lost"), "node_lost, a fault of the infrastructure"),
    "fails one repeat": (curve() + curve(repeat=1, status="server_died"), "It failed in B: server_died"),
    "fails at a new point": (curve() + curve(loads=[8], status="stalled"), "It failed in B: stalled"),
    "lacks the metric": ([*curve(loads=[1, 2]), point(4, output_throughput=None)], "and B does not."),
    "has a slow client": (curve(0.5, client_saturated=True), "B has an invalid row. The load generator"),
    "is faster with a slow client": (curve(2, client_saturated=True), "B has an invalid row."),
    "has one invalid repeat": (curve() + curve(repeat=1, valid=False), "B has an invalid row."),
}


@pytest.mark.parametrize(("after", "reason"), FAILING.values(), ids=FAILING)
def test_it_fails_and_says_why(gate, after, reason):
    status, text = gate(curve(), after)
    assert status == 1 and reason in text and "**better**" not in text


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        (curve(0.5, client_saturated=True), curve(0.6), "because A has an invalid row"),
        (curve(loads=[1]) + curve(loads=[2, 4], status="node_lost"), curve(), "because A has node_lost"),
        (curve(loads=[1, 2]) + curve(loads=[4], valid=False),) * 2 + ("B has an invalid row",),
        (
            curve(loads=[1, 2]) + curve(loads=[4], status="node_lost"),
            curve(loads=[1, 2]) + curve(loads=[4], status="server_died"),
            "It failed in B: server_died",
        ),
        (curve(completed=96, failed=4), curve(0.5), "though the baseline dropped more requests"),
    ],
    ids=["invalid", "lost its node", "itself", "hides a crash", "dropped requests"],
)
def test_a_baseline_that_proves_nothing_clears_nothing(gate, before, after, reason):
    status, text = gate(before, after)
    assert status == 1 and reason in text and "**better**" not in text


def test_a_baseline_is_judged_by_its_valid_repeats(gate):
    before = curve() + curve(0.1, repeat=1, valid=False)
    assert (gate(before, curve(0.99))[0], gate(before, curve(0.8))[0]) == (0, 1)


def test_a_server_that_fails_as_it_did_is_no_worse(gate):
    too_heavy = curve(loads=[8], status="server_died")
    assert gate(curve() + too_heavy, curve(1.01) + too_heavy)[0] == 0


@pytest.mark.parametrize(
    ("columns", "speed", "kinds"),
    [
        ({}, 1.1, []),
        ({}, 0.9, [Kind.SLOWER]),
        ({"completed": 96, "failed": 4}, 1.1, [Kind.DROPS_REQUESTS]),
        ({"valid": False}, 1.1, [Kind.INVALID]),
    ],
)
def test_the_gate_judges_the_arms_of_one_run_and_any_two_parts_of_it(tmp_path, columns, speed, kinds):
    arm = repeats([100 * speed, 110.1 * speed, 90 * speed], arm="patched", **columns)
    run, criteria = (
        side_of(save(tmp_path, repeats([100, 110, 90]) + arm), "run"),
        Criteria(["output_throughput"], 0.01),
    )
    good = replace(run, name="baseline", arms=["baseline"], points=run.points[:3])
    bad = replace(run, name="patched", arms=["patched"], points=run.points[3:])
    for comparison in (compare_arms(run, criteria), compare_sides(good, bad, criteria, paired=True)):
        findings = findings_of(comparison)
        assert [finding.kind for finding in findings][:1] == kinds
        if kinds == [Kind.SLOWER]:
            assert (findings[0].match.arm, findings[0].change) == ("patched", pytest.approx(-0.1, abs=0.001))


def test_a_large_loss_fails_however_much_its_repeats_vary(gate):
    status, text = gate(repeats([100, 110]), repeats([25, 45]))
    assert status == 1 and "1 inconclusive" in text and "beyond the threshold" in text


def test_an_unfinished_run_fails(gate):
    status, text = gate(curve(), curve(1.01), unfinished_points=3)
    assert status == 1 and "B is unfinished" in text


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ([gsm8k([True] * 4)], [gsm8k([False] * 4)], "too few questions to tell"),
        ([gsm8k()], [], "A has this eval, and B does not."),
        ([], [gsm8k(status="check_failed")], "It failed in B: check_failed"),
        ([gsm8k()], [gsm8k([None] * 10)], "no answer to the same question"),
    ],
)
def test_doubtful_accuracy_fails(gate, before, after, reason):
    status, text = gate(curve(), curve(), evals=(before, after))
    assert status == 1 and reason in text


@pytest.mark.parametrize(
    "after",
    [
        curve(0.95),
        curve(1.5),
        curve(loads=[1, 2, 4, 8]),
        curve(load='{"seed": 1}'),
    ],
)
def test_noise_gains_and_further_points_pass(gate, after):
    assert gate(curve(), after)[0] == 0


def test_a_run_passes_against_itself_whatever_went_wrong_in_it(gate):
    run = curve(completed=96, failed=4) + curve(loads=[8], status="server_died")
    assert gate(run, run, unfinished_points=1)[0] == 0


@pytest.mark.parametrize(("holds", "steps", "status"), [(59, (32, 59, 62), 0), (40, (32, 40, 42), 1)])
def test_two_searches_are_compared_by_the_load_that_they_found(gate, holds, steps, status):
    found, text = gate(search(60, (32, 60, 61)), search(holds, steps), limits={"p99_ttft_ms": 100})
    assert found == status == text.count("fell from 60 to 40")


@pytest.mark.parametrize(("holds", "status"), [(60, 0), (0, 1)])
def test_a_search_of_too_few_requests_is_compared_by_what_it_seemed_to_hold(gate, holds, status):
    def thin(rows):
        return [row | {"thin_percentiles": ["p99_ttft_ms"]} for row in rows]

    before, after = search(60, (32, 60, 61)), search(holds, (32, 60, 61) if holds else (1, 6, 32))
    assert gate(thin(before), thin(after), limits={"p99_ttft_ms": 100})[0] == status


@pytest.mark.parametrize(("invalid_step", "status"), [(512, 0), (61, 1)])
def test_a_searchs_invalid_step_fails_unless_it_lies_beyond_the_answer(gate, invalid_step, status):
    steps = (32, 60, 61, 512)
    after = [row | {"valid": row["concurrency"] != invalid_step} for row in search(60, steps)]
    assert gate(search(60, steps), after, limits={"p99_ttft_ms": 100})[0] == status


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ((), 0),
        (("--margin", "2%"), 1),
        (("--margin", "0.04"), 0),
        (("--metrics", "median_tpot_ms,p95_ttft_ms"), 1),
        (("--metrics", "p95_ttft_ms", "--margin", "0.3"), 0),
        (("--metrics", "energy_j"), 1),
        (("--metrics", "p96_ttft_ms"), 2),
    ],
)
def test_options_choose_the_metrics_and_the_margin(gate, options, status):
    assert gate(curve(p95_ttft_ms=100), curve(0.97, p95_ttft_ms=120), *options)[0] == status


@pytest.mark.parametrize("margin", ["5", "nan", "wide"])
def test_a_margin_that_nothing_could_fail_is_refused(gate, margin):
    with pytest.raises(SystemExit, match="2"):
        gate(curve(), curve(), "--margin", margin)


def test_a_rehearsed_eval_is_not_compared_with_a_real_one(tmp_path):
    with pytest.raises(UsageError, match="is simulated"):
        compare(save(tmp_path / "a", [], [gsm8k()]), save(tmp_path / "b", [], [gsm8k(simulated=True)]))


def share_that_fails(loss, pairs=1000):
    """Two single runs of 20 points, each point with 1% noise. B loses `loss` at its first point."""
    chance, info, failures = random.Random(0), RunInfo("demo", [], ["baseline"]), 0
    a, b = (
        side_of(Results(Path(), info, curve(loads=range(1, 21), valid=True), [], []), name) for name in "AB"
    )
    for _ in range(pairs):
        for row in a.points + b.points:
            row["output_throughput"] = chance.gauss(1, 0.01)
        b.points[0]["output_throughput"] *= 1 - loss
        failures += bool(findings_of(compare_sides(a, b, criteria_of(info))))
    return failures / pairs


def test_single_runs_that_differ_only_by_noise_rarely_fail():
    assert share_that_fails(loss=0) < 0.01


def test_a_ten_percent_loss_at_one_point_of_a_single_run_is_caught():
    assert share_that_fails(loss=0.1) >= 0.99
