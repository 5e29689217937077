"""The real strategy, on made-up rows."""

from collections import Counter
from statistics import median

import pytest

from tests.bisection.simulation import NO_BOOT, Simulation, World, bisect, is_right, plan_over, random_world

QUIET = 0.002


def simulate(measure, *overrides, commits=32, **options):
    simulation = Simulation(plan_over(commits, *(overrides or ["concurrency=1"])), measure, **options)
    return simulation.run(), simulation


def test_a_step_among_256_commits_is_found_in_few_boots():
    worlds = list(map(random_world, range(20)))
    runs = list(map(bisect, worlds))
    assert sum(is_right(outcome, world) for (outcome, _), world in zip(runs, worlds, strict=True)) >= 19
    assert median(len(simulation.booted) for _, simulation in runs) <= 28
    assert all(simulation.named == set(simulation.booted) for _, simulation in runs)


def test_without_a_step_no_commit_is_named():
    outcomes = [bisect(random_world(seed, steps=()))[0] for seed in range(30)]
    assert {outcome["first_bad"] for outcome in outcomes} == {None}
    assert sum(outcome["answer"] == "no_difference" for outcome in outcomes) >= 27


def test_it_ends_with_new_pairs_of_the_culprit_and_its_parent():
    outcome, simulation = simulate(World(losses={20: 0.2}, noise=QUIET).measure)
    assert (outcome["answer"], outcome["first_bad"], outcome["candidates"]) == ("found", 20, [20])
    assert simulation.booted[:4] == [0, 32, 32, 0]
    assert sorted(simulation.booted[-4:]) == [19, 19, 20, 20]
    assert outcome["steps"][0]["change"] == pytest.approx(-0.2, abs=0.01)


def test_every_boot_is_sent_the_same_prompts():
    history = plan_over(32, "concurrency=1").history
    assert {history.works_at(n, repeat=n)[0].points[0].sample for n in range(3)} == {0}


@pytest.mark.parametrize("unlucky", range(4, 9))
def test_one_wrong_reading_is_outvoted(unlucky):
    world, boots = World(losses={20: 0.1}, noise=QUIET), []

    def measure(item, position, node):
        boots.append(position)
        opposite = 0 if position >= 20 else 32
        return world.measure(item, opposite if len(boots) == unlucky + 1 else position, node)

    assert simulate(measure)[0]["first_bad"] == 20


@pytest.mark.parametrize("seed", range(5))
def test_a_slow_node_does_not_pass_for_the_regression(seed):
    nodes = (1, 0.95, 1.05, 0.9)
    outcome, simulation = bisect(World(seed, {40: 0.05}, QUIET, nodes=nodes), 64)
    assert outcome["first_bad"] == 40 and simulation.most_at_once > 2
    assert bisect(World(seed, {}, QUIET, nodes=nodes), 64)[0]["answer"] == "no_difference"


def test_commits_that_cannot_boot_beside_the_step_are_all_candidates():
    outcome, simulation = simulate(World(losses={16: 0.2}, noise=QUIET, broken={15, 16}).measure)
    assert (outcome["answer"], outcome["first_bad"], outcome["candidates"]) == (
        "bracketed",
        None,
        [15, 16, 17],
    )
    assert outcome["skipped"] == [15, 16]
    assert simulation.booted.count(15) == simulation.booted.count(16) == 1


def test_a_long_run_of_broken_commits_is_stepped_over():
    outcome, simulation = bisect(World(losses={230: 0.2}, noise=QUIET, broken=range(60, 200)))
    assert outcome["first_bad"] == 230 and len(simulation.booted) < 25


def test_a_loss_that_came_in_steps_lists_each():
    outcome, _ = simulate(World(losses={5: 0.1, 17: 0.15, 26: 0.1}, noise=QUIET).measure)
    assert (outcome["answer"], outcome["first_bad"], outcome["candidates"]) == (
        "several_steps",
        5,
        [5, 17, 26],
    )


def test_a_slow_drift_blames_no_commit():
    outcome, simulation = simulate(World(losses=dict.fromkeys(range(1, 33), 0.003), noise=QUIET).measure)
    assert (outcome["answer"], outcome["first_bad"], len(outcome["candidates"])) == ("unconfirmed", None, 32)
    assert len(simulation.booted) < 60


def test_ends_that_differed_only_by_chance_blame_no_commit():
    world = World(noise=QUIET)

    def measure(item, position, node):
        was_unlucky = position == 32 and item.server.repeat < 2
        return {"output_throughput": 900} if was_unlucky else world.measure(item, position, node)

    outcome, _ = simulate(measure)
    assert (outcome["answer"], outcome["first_bad"]) == ("unconfirmed", None)


def test_only_the_clearest_point_is_followed():
    def measure(item, position, node):
        loss = {2: 0.1, 16: 0.3}.get(item.load.concurrency, 0)
        return World(position + item.server.repeat, {9: loss}, QUIET).measure(item, position, node)

    outcome, simulation = simulate(measure, "concurrency=1..64")
    assert outcome["first_bad"] == 9
    between = {row["concurrency"] for row in simulation.rows.values() if row["arm"] not in ("0", "32")}
    assert between == {16}
    assert Counter(row["concurrency"] for row in simulation.rows.values())[64] == 2


def test_a_latency_that_rises_is_bad():
    def measure(item, position, node):
        return {"median_ttft_ms": 100 + 50 * (position >= 7) + item.server.repeat / 10}

    assert simulate(measure, "concurrency=1", "verdict.metrics=[median_ttft_ms]")[0]["first_bad"] == 7


def test_invalid_rows_do_not_count():
    world = World(losses={20: 0.2}, noise=QUIET)

    def measure(item, position, node):
        spoiled = {"output_throughput": 1, "valid": False, "invalid_reason": "The client was saturated."}
        return spoiled if position == 16 else world.measure(item, position, node)

    outcome, simulation = simulate(measure)
    assert (outcome["first_bad"], outcome["skipped"], simulation.booted.count(16)) == (20, [16], 2)


def test_a_bad_end_that_does_not_boot_is_bisected_by_booting():
    outcome, _ = simulate(World(broken=range(11, 33)).measure)
    assert (outcome["first_bad"], outcome["symptom"]["kind"], outcome["skipped"]) == (11, "fails", [])


def test_a_crash_under_load_is_not_confused_with_a_failed_boot():
    def measure(item, position, node):
        if position == 16:
            return NO_BOOT
        return {"status": "server_died"} if position >= 25 else {"output_throughput": 100}

    outcome, _ = simulate(measure)
    assert (outcome["first_bad"], outcome["skipped"]) == (25, [16])


def test_dropped_requests_are_bad():
    def measure(item, position, node):
        return {"output_throughput": 100, "completed": 95, "failed": 5 * (position >= 3)}

    outcome, _ = simulate(measure)
    assert (outcome["first_bad"], outcome["symptom"]["kind"]) == (3, "drops_requests")


@pytest.mark.parametrize("checks_only", [False, True])
def test_a_loss_of_accuracy_is_followed_by_its_eval_alone(checks_only):
    def correct(position):
        return 60 if position >= 13 else 90

    def measure(item, position, node):
        if "eval" in item.columns():
            return {"score": correct(position) / 100, "questions": 100}
        return {"output_throughput": 100}

    def answers(row):
        same = {"expected": "1", "phase": "batch", "error": None, "finish_reason": "stop"}
        return [same | {"question": n, "correct": n < correct(int(row["arm"]))} for n in range(100)]

    overrides = ("concurrency=1", "eval=gsm8k_sglang", f"checks_only={checks_only}")
    outcome, simulation = simulate(measure, *overrides, answers=answers)
    assert (outcome["first_bad"], outcome["symptom"]["kind"]) == (13, "less_accurate")
    assert sum("point_id" in row for row in simulation.rows.values()) == (0 if checks_only else 2)


@pytest.mark.parametrize(
    ("result", "where", "most_boots"),
    [
        (NO_BOOT, {0}, 2),
        ({"status": "setup_failed"}, {32}, 2),
        ({"valid": False, "invalid_reason": "It waited for a CPU."}, {0, 32}, 12),
    ],
)
def test_ends_that_cannot_be_compared_give_no_verdict(result, where, most_boots):
    outcome, simulation = simulate(lambda item, at, node: result if at in where else {"output_throughput": 1})
    assert (outcome["answer"], outcome["candidates"]) == ("no_verdict", [])
    assert outcome["ends"]["reason"] and len(simulation.booted) <= most_boots


def test_it_stops_when_the_cluster_measures_nothing_more():
    world = World(losses={20: 0.2}, noise=QUIET)

    def measure(item, position, node):
        return world.measure(item, position, node) if item.server.repeat < 3 else {"status": "node_lost"}

    outcome, simulation = simulate(measure)
    assert (outcome["answer"], outcome["first_bad"], len(simulation.booted)) == ("unfinished", None, 11)


def test_it_resumes_from_any_boot_and_loses_at_most_half_a_pair():
    plan, measure = plan_over(32, "concurrency=1"), World(losses={20: 0.2}, noise=QUIET).measure
    whole = Simulation(plan, measure)
    whole.run()
    for boots in range(1, len(whole.booted)):
        killed = Simulation(plan, measure)
        assert killed.run(boots)["answer"] == "unfinished"
        resumed = Simulation(plan, measure, rows=killed.rows)
        assert resumed.run()["first_bad"] == 20
        assert boots + len(resumed.booted) <= len(whole.booted) + 1
