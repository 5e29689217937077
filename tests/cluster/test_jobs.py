from sweep.cluster.placement import job_for, take_turns
from tests.cluster.sweeps import drill


def turns(*overrides):
    plan = drill(*overrides)
    return plan, take_turns(plan.works, plan.arms)


def test_arms_share_a_slot_and_alternate_abba():
    plan, [works] = turns("+arms.eager.args.enforce-eager=true", "repeats=4")
    letters = dict(zip(plan.arms, "AB", strict=True))
    assert "".join(letters[work.points[0].arms[0]] for work in works) == "ABBAABBA"


def test_only_servers_that_are_compared_share_a_slot():
    _, jobs = turns("+arms.eager.args.enforce-eager=true", "repeats=2", "hardware=[b200,b300]")
    assert sorted([work.server.hardware for work in works] for works in jobs) == [["b200"] * 4, ["b300"] * 4]


def test_repeats_without_arms_may_run_side_by_side():
    _, jobs = turns("repeats=3")
    assert [len(works) for works in jobs] == [1, 1, 1]


def test_a_server_wider_than_a_node_asks_for_several():
    job = job_for(drill("hardware=gb300", "grid.short.tp=8").works, exclusive=False)
    assert (job.gpu_type, job.gpus, job.nodes) == ("gb300", 4, 2)


def test_more_work_is_guessed_to_take_longer():
    plans = [drill(*overrides) for overrides in ([], ["osl=512"], ["concurrency=1..64"])]
    plain, longer, wider = (job_for(plan.works[:1], exclusive=False).seconds for plan in plans)
    assert plain < min(longer, wider)
