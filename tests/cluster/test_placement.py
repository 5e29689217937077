from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweep.cluster.placement import Job, Node, longest_first, place, share_cpus


def node(name, gpus=8, gpu_type="b200"):
    return Node(name, frozenset([gpu_type]), gpus)


def job(name, gpus, seconds=1, gpu_type="b200", **more):
    return Job(name, gpu_type, gpus, seconds, **more)


def placed(jobs, nodes, busy=None):
    placements = place(longest_first(jobs), nodes, busy or {})
    return {p.job.id: {name: list(group) for name, group in p.taken.items()} for p in placements}


def test_halves_are_packed_so_that_a_whole_node_stays_free():
    assert placed([job("x", 4), job("y", 4)], [node("a"), node("b")]) == {
        "x": {"a": [0, 1, 2, 3]},
        "y": {"a": [4, 5, 6, 7]},
    }
    assert placed([job("x", 4)], [node("a"), node("b")], {"b": {0, 1, 2, 3}}) == {"x": {"b": [4, 5, 6, 7]}}


def test_a_wide_job_is_not_starved_by_longer_narrow_ones():
    narrow = [job(f"narrow{number}", 4, seconds=100) for number in range(5)]
    assert list(placed([*narrow, job("wide", 8)], [node("a")])) == ["wide"]


def test_the_longest_goes_first():
    assert list(placed([job("short", 8, 1), job("long", 8, 2)], [node("a")])) == ["long"]


@pytest.mark.parametrize(
    ("gpus", "busy", "group"),
    [(4, {0, 1, 6, 7}, None), (4, {2}, [4, 5, 6, 7]), (2, {0}, [2, 3]), (3, {0}, [4, 5, 6]), (1, {0}, [1])],
)
def test_groups_are_aligned(gpus, busy, group):
    assert placed([job("x", gpus)], [node("a")], {"a": busy}) == ({"x": {"a": group}} if group else {})


@pytest.mark.parametrize("whole", [job("x", 2, exclusive=True), job("x", 0)])
def test_an_exclusive_job_or_one_without_gpus_takes_an_empty_node_whole(whole):
    assert placed([whole], [node("a"), node("b")], {"a": {7}}) == {"x": {"b": list(range(8))}}


def test_a_job_across_nodes_gets_all_of_them_or_none():
    wide, nodes = job("x", 4, nodes=2), [node("a", 4), node("b", 4)]
    assert placed([wide], nodes) == {"x": {"a": [0, 1, 2, 3], "b": [0, 1, 2, 3]}}
    assert placed([wide, job("y", 1)], nodes, {"b": {0}}) == {"y": {"b": [1]}}


def test_each_card_has_its_own_queue():
    jobs = [job("x", 8, 3), job("y", 8, 2), job("z", 8, 1, gpu_type="b300")]
    where = placed(jobs, [node("new", gpu_type="b300"), node("old")])
    assert {name: list(nodes) for name, nodes in where.items()} == {"x": ["old"], "z": ["new"]}


def test_a_job_that_avoids_a_node_has_first_choice_of_the_others():
    where = placed([job("x", 8, 9), job("moved", 8, avoid=frozenset("a"))], [node("b"), node("a")])
    assert {name: list(nodes) for name, nodes in where.items()} == {"moved": ["b"], "x": ["a"]}


_CARDS = st.sampled_from(["b200", "b300"])


@given(
    st.lists(st.tuples(st.sampled_from([1, 4, 6, 8]), _CARDS, st.sets(st.integers(0, 7))), max_size=5),
    st.lists(st.tuples(st.integers(1, 8), st.integers(1, 9), _CARDS, st.integers(1, 2), st.booleans())),
)
def test_placements_are_sound_and_leave_nothing_waiting_that_fits(machines, wishes):
    nodes = {str(n): node(str(n), gpus, gpu_type) for n, (gpus, gpu_type, _) in enumerate(machines)}
    busy = {str(n): set(used) for n, (_, _, used) in enumerate(machines)}
    jobs = [job(str(n), *wish[:3], nodes=wish[3], exclusive=wish[4]) for n, wish in enumerate(wishes)]

    placements = place(longest_first(jobs), nodes.values(), busy)

    for placement in placements:
        assert len(placement.taken) == placement.job.nodes
        for name, group in placement.taken.items():
            assert placement.job.gpu_type in nodes[name].gpu_types
            assert len(group) >= placement.job.gpus and group.stop <= nodes[name].gpus
            assert group.start % next(size for size in (1, 2, 4, 8) if size >= len(group)) == 0
            assert busy[name].isdisjoint(group)
            busy[name].update(group)
    waiting = set(jobs) - {placement.job for placement in placements}
    assert len(waiting) + len(placements) == len(jobs)
    assert not any(place([each], nodes.values(), busy) for each in waiting)


def test_cpus_are_near_their_gpus_and_never_shared():
    sockets = [set(range(32))] * 4 + [set(range(32, 64))] * 4
    groups = [range(2), range(2, 4), range(4, 8)]
    shares = [share_cpus(range(64), sockets, group) for group in groups]
    for group, (server, load) in zip(groups, shares, strict=True):
        assert len(server) > len(load) > 0
        assert len(server + load) == 8 * len(group)
        assert set(server + load) <= sockets[group.start]
    assert all(set(a).isdisjoint(b) for a, b in combinations([cpus for s in shares for cpus in s], 2))


@pytest.mark.parametrize("near", [[set(), set()], [set(range(12)), set(range(4, 16))], [{0, 1}, {90, 91}]])
def test_without_a_usable_topology_cpus_are_divided_evenly(near):
    assert share_cpus(range(16), near, range(1, 2)) == (tuple(range(8, 14)), (14, 15))


def test_too_few_cpus_are_left_to_the_kernel():
    assert share_cpus(range(8), [set()] * 8, range(2)) == ((), ())
