from dataclasses import replace

from sweep.cluster.nodes import nodes_of, slots_on
from sweep.cluster.placement import Placement, job_for, longest_first, place, place_in_turn
from sweep.model.parts import parts_of
from sweep.node.facts import NodeFacts
from tests.cluster.sweeps import drill
from tests.cluster.test_nodes import facts
from tests.cluster.test_placement import job, node, placed


def split(*more):
    sizes = ("tp=1", "prefill.replicas=3", "prefill.tp=2", "decode.replicas=2", "decode.tp=4")
    return drill(*(f"+grid.short.{size}" for size in sizes), *more)


def in_rack(rack, *names):
    return [replace(node(name, 4), facts=NodeFacts(name, name, nvlink_domain=rack)) for name in names]


def test_a_deployment_gets_all_its_gpus_or_none_and_leaves_the_rest_to_others():
    wide, nodes = job_for(split().works, exclusive=False), [node("a"), node("b")]
    assert placed([wide, job("small", 2)], nodes) == {
        wide.id: {"a": list(range(8)), "b": list(range(6))},
        "small": {"b": [6, 7]},
    }
    assert placed([wide], nodes, {"b": {0}}) == {}


def test_workers_on_a_node_share_no_gpu_or_cpu_and_the_router_avoids_the_load_generators():
    plan = split("cluster=ray")
    [machine] = nodes_of(facts(), plan)
    here = [part for part in parts_of(plan.works[0].server) if part.spot.node == 0]
    first, second, router = slots_on(machine, range(8), here)
    assert (first.gpu_ids, second.gpu_ids, router.gpu_ids) == (tuple("0123"), tuple("4567"), ())
    assert set(first.server_cpus).isdisjoint(second.server_cpus)
    assert router.server_cpus and set(router.server_cpus).isdisjoint(first.load_cpus + second.load_cpus)


def test_workers_see_each_others_gpus_only_on_a_node_that_has_both_roles():
    def peers(plan):
        [machine] = nodes_of(facts(), plan)
        here = [part for part in parts_of(plan.works[0].server) if part.spot.node == 0]
        return ["".join(slot.peer_gpu_ids) for slot in slots_on(machine, range(8), here)]

    assert peers(split("cluster=ray")) == ["", "", ""]  # two decode workers, and the router
    pair = ("grid.short.prefill.replicas=1", "grid.short.decode.replicas=1")
    assert peers(split("cluster=ray", *pair)) == ["0123", "45", ""]


def test_a_job_has_room_for_the_arm_with_the_most_gpus():
    assert job_for(drill("+arms.wide.args.pcp=2").works, exclusive=False).gpus == 8


def test_a_job_waits_for_one_nvlink_domain_unless_none_could_hold_it():
    nodes, pair = [*in_rack("x", "a", "b"), *in_rack("y", "c", "d")], job("pair", 4, nodes=2)
    assert list(placed([pair], nodes, {"a": {0}})["pair"]) == ["c", "d"]
    assert placed([pair], nodes, {"a": {0}, "c": {0}}) == {}
    assert len(placed([job("three", 4, nodes=3)], nodes)["three"]) == 3


def test_small_jobs_that_keep_coming_do_not_starve_a_large_one():
    """Four small jobs run, and the oldest ends at each step."""
    nodes, large = [node("a"), node("b")], job("large", 8, nodes=2)
    queue = [job(f"small{number}", 4) for number in range(40)]
    running = place(queue[:4], nodes, {})
    queue = [large, *queue[4:]]
    for _ in range(4):
        running.pop(0)
        for placement in place_in_turn(longest_first(queue), nodes, running):
            queue.remove(placement.job)
            running.append(placement)
    assert [placement.job for placement in running] == [large]


def test_small_jobs_fill_the_nodes_that_a_waiting_job_will_not_need():
    nodes, first = [node("a"), node("b"), node("c")], job("first", 8, nodes=2)
    running = [Placement(first, {"a": range(8), "b": range(8)})]
    [placement] = place_in_turn([job("second", 8, nodes=2), job("small", 4)], nodes, running)
    assert placement.job.id == "small"
