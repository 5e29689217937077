"""The tuning strategy, played against made-up rows."""

import json

import pytest

from sweep.core.errors import UsageError
from sweep.model import Point
from sweep.plan.plan import make_plan
from sweep.strategy.tuning.room import batch_limit
from tests.tuning import landscapes, limited
from tests.tuning.simulation import Simulation, tune_on, with_tune

AXES = ("+axes.args.a=[1,2,3,4,5,6]", "+axes.args.b=[1,2,3,4]")


def plan_of(*overrides):
    return make_plan(["+exp=quickstart", "hardware=h100", "runtime=host", "tune.boots=12", *overrides])


@pytest.fixture(scope="module")
def plan():
    return plan_of(*AXES, "+server.args.a=1", "+server.args.b=1", "concurrency=1..16", "eval=eos")


def values(item):
    return [int(value) for _, value in item.server.axes]


def rising(item):
    """More of `a` is much faster, and `b` changes nothing."""
    if not isinstance(item, Point):
        return {}
    users = item.load.concurrency
    return {"output_throughput": 100 * values(item)[0] * users**0.5, "p99_ttft_ms": users * values(item)[0]}


def booted(simulation):
    return [(*values(work), work.server.repeat) for work in simulation.booted]


def test_it_finds_the_best_and_confirms_it_beside_the_start(plan):
    outcome = (simulation := Simulation(plan, rising)).run()
    a, b = map(int, outcome["winner"]["settings"].values())
    assert (a, outcome["boots"], outcome["finished"]) == (6, 12, True)
    assert booted(simulation)[0] == (1, 1, 0) and len(set(booted(simulation))) == 12
    assert sorted(booted(simulation)[-3:]) == [(1, 1, 1), (6, b, 1), (6, b, 2)]
    assert (outcome["start"]["scores"], outcome["winner"]["scores"]) == ([400, 400], [2400, 2400])


def test_only_a_setting_that_really_does_nothing_gets_a_note(plan):
    assert plan.notes == []  # the axes override `server.args`, but not in the starting recipe
    assert plan_of("tune.boots=null", "tune.seed=1").notes == [
        "tune.seed does nothing, because it needs tune.boots."
    ]


def test_the_seed_decides_the_trials(plan):
    runs = [Simulation(with_tune(plan, seed=seed), rising) for seed in (1, 1, 2)]
    for each in runs:
        each.run()
    assert booted(runs[0]) == booted(runs[1]) != booted(runs[2])


def test_a_killed_run_goes_on_as_if_nothing_had_happened(plan):
    (whole := Simulation(plan, rising)).run()
    first = Simulation(plan, rising)
    assert not first.run(boots=5)["finished"]
    (rest := Simulation(plan, rising, rows=first.rows)).run()
    assert booted(first) + booted(rest) == booted(whole)


def test_so_does_one_that_has_limits():
    plan = plan_of(
        *AXES, "+server.args.a=1", "+server.args.b=1", "concurrency=1..16", "limits.p99_ttft_ms=20"
    )
    (whole := Simulation(plan, rising)).run()
    (first := Simulation(plan, rising)).run(boots=5)
    (rest := Simulation(plan, rising, rows=dict(reversed(first.rows.items())))).run()
    assert booted(first) + booted(rest) == booted(whole)


def test_a_raised_budget_goes_on_and_repeats_nothing(plan):
    (first := Simulation(with_tune(plan, boots=6), rising)).run()
    outcome = (more := Simulation(plan, rising, rows=first.rows)).run()
    assert outcome["tried"] > 3 and outcome["boots"] <= 12 and len(outcome["winner"]["scores"]) == 2
    assert not set(booted(first)) & set(booted(more))


@pytest.mark.parametrize(("boots", "confirmations"), [(2, 0), (3, 1), (4, 1), (5, 2)])
def test_a_small_budget_still_has_two_trials(plan, boots, confirmations):
    outcome = Simulation(with_tune(plan, boots=boots), rising).run()
    assert (outcome["boots"], outcome["tried"], len(outcome["winner"]["scores"])) == (boots, 2, confirmations)


SPOILED = {"valid": False, "invalid_reason": "The client fell behind.", "client_saturated": True}


def test_a_row_that_is_not_valid_wins_nothing(plan):
    def flattered(item):
        return rising(item) | (SPOILED if rising(item) and values(item)[0] == 6 else {})

    outcome = Simulation(with_tune(plan, boots=30), flattered).run()
    assert (outcome["winner"]["settings"]["args.a"], outcome["failed"]) == ("5", 0)


def test_a_trial_whose_heaviest_load_is_not_valid_teaches_nothing_and_gives_no_gain(plan):
    def slow_client(item):
        is_spoiled = rising(item) and values(item) == [1, 1] and item.load.concurrency == 16
        return rising(item) | (SPOILED | {"output_throughput": 50} if is_spoiled else {})

    outcome = (simulation := Simulation(plan, slow_client)).run()
    scores, failed = simulation.strategy._turn(simulation.rows).standings.observations
    assert outcome["start"]["recipe_id"] not in (*scores, *failed)
    assert outcome["start"]["scores"] == [] and outcome["winner"]["scores"][0] == 2400


def test_sessions_are_tuned_for_all_their_tokens(plan):
    def more_input_with_less_output(item):
        if not rising(item):
            return {}
        total = 1000 * (7 - values(item)[0]) * item.load.concurrency
        return rising(item) | {"sessions_played": 4, "total_token_throughput": total}

    winner = Simulation(plan, more_input_with_less_output).run()["winner"]
    assert (winner["settings"]["args.a"], winner["scores"][0]) == ("1", 96_000)


def test_a_candidate_that_no_node_could_stage_costs_no_boot(plan):
    def unstaged(item):
        return {"status": "setup_failed", "boot_id": None} if values(item)[0] == 6 else rising(item)

    outcome = (simulation := Simulation(plan, unstaged)).run()
    assert sum(a < 6 for a, _, _ in booted(simulation)) == outcome["boots"] == 12 < len(simulation.booted)


def test_a_hopeless_candidate_gets_one_point_and_no_eval(plan):
    def falling(item):
        return {"output_throughput": item.load.concurrency * 10 ** -values(item)[0]} if rising(item) else {}

    outcome = (simulation := Simulation(plan, falling)).run()
    rows = simulation.rows.values()
    slow = [(row["concurrency"], row.get("eval")) for row in rows if row["axes"]["args.a"] != "1"]
    assert set(slow) == {(16, None)} and outcome["ended_early"] == len(slow)


def test_the_score_is_the_best_load_within_the_limits():
    plan = plan_of(
        *AXES, "+server.args.a=1", "+server.args.b=1", "concurrency=1..16", "+limits.p99_ttft_ms=20"
    )
    outcome = Simulation(plan, rising).run()
    assert (outcome["winner"]["settings"]["args.a"], outcome["winner"]["scores"]) == ("5", [1000, 1000])


def test_it_works_with_a_latency_search():
    limits = ("search=true", "+limits.p99_ttft_ms=18")
    plan = plan_of(*AXES, "+server.args.a=1", "+server.args.b=1", "concurrency=1..16", *limits)
    outcome = (simulation := Simulation(plan, rising)).run()
    best = next(row for row in simulation.rows.values() if row["row_id"] == outcome["winner"]["row_id"])
    assert (best["axes"]["args.a"], best["concurrency"]) == ("6", 3)


def test_it_works_with_a_search_of_the_rate():
    def measure(item):
        load = item.load.request_rate / values(item)[0]
        served = {"request_throughput": item.load.request_rate, "output_throughput": item.load.request_rate}
        return served | {"p99_ttft_ms": 10 * load}

    search = ("search=true", "request_rate=1..64", "+limits.p99_ttft_ms=20")
    winner = Simulation(plan_of(*AXES, "+server.args.a=1", "+server.args.b=1", *search), measure).run()[
        "winner"
    ]
    assert winner["settings"]["args.a"] == "6" and winner["scores"][0] == pytest.approx(12, rel=0.05)


def test_a_recipe_that_fails_an_eval_does_not_win(plan):
    def wrong_at_the_top(item):
        return rising(item) or ({"status": "check_failed"} if values(item)[0] == 6 else {})

    outcome = Simulation(with_tune(plan, boots=16), wrong_at_the_top).run()
    assert outcome["failed"] and outcome["winner"]["settings"]["args.a"] == "5"


def test_it_learns_what_runs_out_of_memory(plan):
    def too_large(item):
        return {"status": "boot_failed"} if values(item)[0] > 3 else rising(item)

    outcome = (simulation := Simulation(plan, too_large)).run()
    assert outcome["winner"]["settings"]["args.a"] == "3"
    failed = [(a, b) for a, b, _ in booted(simulation) if a > 3]
    for place, (a, b) in enumerate(failed):  # none is as large as two that had already failed
        assert sum(a >= earlier[0] and b >= earlier[1] for earlier in failed[:place]) < 2


def test_a_lucky_trial_loses_to_the_start(plan):
    def lucky_once(item):
        speed = 100 if values(item) == [1, 1] else 90 if item.server.repeat else 120
        return {"output_throughput": speed}

    outcome = Simulation(plan, lucky_once).run()
    assert outcome["winner"] == outcome["start"] and outcome["leader"]["scores"] == [90, 90]


def start_is_best(item):
    return {"output_throughput": 100 if values(item) == [1, 1] else 90} if isinstance(item, Point) else {}


@pytest.mark.parametrize("gpus", [1, 8])
def test_boots_that_confirming_does_not_need_go_to_trials(plan, gpus):
    outcome = Simulation(with_tune(plan, boots=7), start_is_best, gpus).run()
    assert (outcome["boots"], outcome["tried"], outcome["finished"]) == (7, 7, True)
    assert outcome["winner"] == outcome["start"]


def with_trial(number, speed, before=start_is_best):
    """The candidate whose trial has this number has this speed."""
    order = {}

    def measure(item):
        place = order.setdefault(item.server.recipe_id, len(order) + 1)
        return {"output_throughput": speed} if place == number and isinstance(item, Point) else before(item)

    return measure


@pytest.mark.parametrize("gpus", [1, 8])
def test_a_late_trial_that_leads_is_confirmed_with_the_boots_that_are_left(plan, gpus):
    outcome = Simulation(with_tune(plan, boots=7), with_trial(5, 150), gpus).run()
    assert (outcome["tried"], outcome["winner"]["scores"], outcome["start"]["scores"]) == (
        5,
        [150],
        [100] * 2,
    )


@pytest.mark.parametrize(("speed", "fresh_boots"), [(152, [150, 150]), (200, [])])
def test_the_last_boot_displaces_a_confirmed_winner_only_by_more_than_luck(plan, speed, fresh_boots):
    measure = with_trial(6, speed, before=with_trial(2, 150))
    (first := Simulation(with_tune(plan, boots=6), measure)).run()
    outcome = Simulation(with_tune(plan, boots=9), measure, rows=first.rows).run()
    assert (outcome["boots"], outcome["tried"], outcome["winner"]["scores"]) == (9, 6, fresh_boots)


@pytest.mark.parametrize(("speed", "start_wins"), [(103, True), (110, False)])
def test_nor_does_it_displace_the_starting_recipe_by_less(plan, speed, start_wins):
    outcome = Simulation(with_tune(plan, boots=7), with_trial(7, speed)).run()
    assert (outcome["tried"], outcome["finished"]) == (7, True)
    assert (outcome["winner"] == outcome["start"]) == start_wins


BATCHES = ("engine=vllm", "+axes.args.max-num-seqs=[32,96,256]", "concurrency=[16,96,128]", "isl=64")


def batched(item):
    users = item.load.concurrency
    return {"output_throughput": min(users, int(item.server.flags.get("max-num-seqs", users))) ** 0.5}


def loads_with_a_batch_of(size, simulation):
    rows = simulation.rows.values()
    return [row["concurrency"] for row in rows if row["axes"].get("args.max-num-seqs") == str(size)]


def test_a_batch_that_is_too_small_for_the_load_is_tried_last():
    plan = plan_of(*BATCHES, "+axes.args.b=[1,2,3,4]", "tune.boots=7")
    for seed in range(3):
        (simulation := Simulation(with_tune(plan, seed=seed), batched)).run()
        assert loads_with_a_batch_of(256, simulation) and not loads_with_a_batch_of(32, simulation)


@pytest.mark.parametrize(
    ("at_96", "loads"),
    [({}, {96}), ({"mean_concurrency": 20}, {96, 128}), (SPOILED, {96, 128})],
    ids=["full", "users pause", "not valid"],
)
def test_of_the_loads_beyond_a_batch_only_the_lightest_is_measured(at_96, loads):
    def measure(item):
        return batched(item) | (at_96 if item.load.concurrency == 96 else {})

    (simulation := Simulation(plan_of(*BATCHES), measure)).run()
    assert set(loads_with_a_batch_of(32, simulation)) - {16} == loads
    assert 128 in loads_with_a_batch_of(96, simulation)


@pytest.mark.parametrize(("queued", "loads"), [(True, {96}), (False, {96, 128})])
def test_a_load_beyond_the_predicted_cache_stands_for_heavier_ones_only_if_it_queued(tmp_path, queued, loads):
    small = ("+server.args.max-total-tokens=4096", "concurrency=[96,128]", "+axes.args.a=[1,2]")
    simulation = Simulation(
        plan_of(*checkpoint(tmp_path, 2, 512, 1024, 4), *small),
        lambda item: batched(item) | {"queued_for_kv": queued},
    )
    simulation.run()
    assert {row["concurrency"] for row in simulation.rows.values()} == loads


def checkpoint(folder, *shape):
    (folder / "config.json").write_text(json.dumps(limited.Model(*shape).config))
    return f"model.smollm2_135m.checkpoint={folder}", "model.smollm2_135m.weights_gb=null"


@pytest.mark.parametrize(
    ("layout", "limit"),
    [
        (
            (
                "engine=vllm",
                "+server.args.max-num-seqs=8",
                "+grid.small.tp=4",
                "+grid.small.dp_attention=true",
            ),
            32,
        ),
        (("+server.args.max-running-requests=8", "+grid.small.tp=4", "+grid.small.dp_attention=true"), 8),
        (("+server.args.max-running-requests=8", "+grid.small.replicas=3"), 24),
        ((), None),
    ],
)
def test_each_engine_counts_its_batch_in_its_own_way(layout, limit):
    [work] = plan_of(*layout, "tune.boots=null", "+rules.model_fits=null").works
    assert batch_limit(work.server) == limit


def test_candidates_that_differ_by_spelling_out_a_default_are_one():
    axes = ("+axes.args.enforce-eager=[false,true]", "+axes.args.kv-cache-dtype=[null,auto,fp8]")
    plan = plan_of("engine=vllm", *axes)
    assert "Tuning skips 3 servers" in plan.notes[-1]
    outcome = (simulation := Simulation(plan, lambda item: {"output_throughput": 1})).run()
    flags = [work.server.flags for work in simulation.booted]
    meant = {(each.get("enforce-eager", False), each.get("kv-cache-dtype") == "fp8") for each in flags}
    assert len(flags) == len(meant) == outcome["candidates"] == 4
    assert "enforce-eager" not in flags[0]  # the starting recipe, which still teaches the optimiser
    assert outcome["start"]["settings"]["args.enforce-eager"] == "false"


def test_what_cannot_fit_is_left_out_and_what_probably_cannot_goes_last(tmp_path):
    model = (*checkpoint(tmp_path, 80, 8192, 28672, 8), "engine=vllm")  # of 141 GB
    rows = [f"+grid.tp{tp}={{tp:{tp},isl:64,osl:16,concurrency:1}}" for tp in (2, 4)]
    plan = plan_of(*model, *rows, "+axes.args.gpu-memory-utilization=[0.5,0.85,0.95]", "tune.boots=20")
    assert any(note.startswith("grid.small is left out.") for note in plan.notes)
    (simulation := Simulation(plan, lambda item: {"output_throughput": 1}, gpus=4)).run()
    order = [(w.server.gpus, w.server.flags.get("gpu-memory-utilization")) for w in simulation.booted]
    assert (order[0], order[-1], len(order)) == ((2, None), (2, "0.85"), 6)
    with pytest.raises(UsageError, match="do not fit"):
        plan_of(*model, *AXES)


def test_a_tenth_of_the_boots_finds_a_good_recipe_with_and_without_limits():
    assert all(tune_on(each, seed=1)[0] in each.good for each in limited.development(2))


def test_the_whole_budget_is_searched_while_nothing_works(plan):
    outcome = Simulation(plan, lambda item: {"status": "boot_failed"}).run()
    assert (outcome["winner"], outcome["failed"], outcome["finished"]) == (None, 12, True)


def test_trials_fill_the_cluster_whatever_their_widths():
    rows = [f"+grid.tp{tp}={{tp:{tp},isl:64,osl:16,concurrency:1}}" for tp in (2, 8)]
    plan = plan_of(*AXES, "+server.args.a=1", "+server.args.b=1", *rows, "tune.boots=24")

    def wide_is_best(item):
        return {"output_throughput": item.server.gpus**1.2 * values(item)[0]}

    outcome = (simulation := Simulation(plan, wide_is_best, gpus=16)).run()
    assert outcome["winner"]["settings"]["gpus"] == "8"
    assert simulation.in_use[0] == 16 and min(simulation.in_use[:10]) > 16 - 8
    (capped := Simulation(with_tune(plan, parallel=1), wide_is_best, gpus=16)).run(boots=3)
    assert max(capped.in_use) <= 8


def test_the_start_is_the_recipe_as_it_stands_even_if_the_axes_miss_it():
    plan = plan_of(*AXES, "concurrency=1")
    assert len(plan.works) == 25 and "--a" not in plan.works[0].server.argv
    outcome = Simulation(
        plan, lambda item: rising(item) if item.server.axes else {"output_throughput": 50}
    ).run()
    assert (outcome["start"]["scores"], outcome["winner"]["scores"]) == ([50, 50], [600, 600])


@pytest.mark.parametrize("at_once", [1, 4])
def test_it_mostly_finds_a_good_recipe_where_random_search_mostly_does_not(at_once):
    runs = [(each, seed) for each in landscapes.development(4) for seed in range(3)]
    assert sum(tune_on(each, seed, at_once)[0] in each.good for each, seed in runs) >= 10


@pytest.mark.parametrize(
    "overrides",
    [
        ("num_requests=100", "limits.p99_ttft_ms=50"),
        ("num_requests=99", "limits.median_ttft_ms=50", "limits.p99_itl_ms=50"),
        ("concurrency=[1,16]", "load.requests_per_user=10", "limits.p99_ttft_ms=50"),
        ("concurrency=1", "load.measure=steady", "limits.p99_ttft_ms=50"),
        ("num_requests=8", "limits.p99_ttft_ms=50", "cluster=rehearsal"),
    ],
)
def test_one_load_that_can_decide_the_limits_is_enough(overrides):
    assert len(plan_of(*AXES, *overrides).works) == 25


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((), "only one server"),
        (("+axes.args.kv-cache-dtype=[null,auto]",), "only one server"),
        ((*AXES, "tune.boots=1"), "tune.boots"),
        ((*AXES, "repeats=2"), "its own repeats"),
        ((*AXES, "isl=[64,128]"), "one workload"),
        ((*AXES, "+arms.x.args.c=1"), "not arms"),
        ((*AXES, "num_requests=99", "limits.p99_ttft_ms=50"), "than 99 requests.*limits.p99_ttft_ms"),
        ((*AXES, "concurrency=[1,8]", "load.requests_per_user=10", "limits.p99_tpot_ms=5"), "than 80 "),
    ],
)
def test_what_cannot_be_tuned_is_refused(overrides, message):
    with pytest.raises(UsageError, match=message):
        plan_of(*overrides)
