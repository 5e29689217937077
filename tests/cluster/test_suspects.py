import pytest

from sweep.cluster.placement import Node
from sweep.cluster.scheduler import Suspects

BAD, WORSE, GOOD = (Node(name, frozenset(["b200"]), 8) for name in ("bad", "worse", "good"))


def after(failures, working=(GOOD,)):
    suspects = Suspects()
    for node in working:
        suspects.booted(node)
    for node, recipes in failures.items():
        for recipe in recipes:
            suspects.failed(node, recipe)
    return suspects


@pytest.mark.parametrize("recipes", ["xy", "xx"])
def test_a_node_that_keeps_failing_while_a_peer_works_is_set_aside(recipes):
    assert after({BAD: recipes}).set_aside([BAD, GOOD]) == {BAD}


def test_two_broken_nodes_do_not_excuse_each_other():
    assert after({BAD: "xy", WORSE: "xy"}).set_aside([BAD, WORSE, GOOD]) == {BAD, WORSE}


def test_one_failure_is_put_down_to_the_recipe():
    assert not after({BAD: "x"}).resting([BAD, GOOD])


def test_a_node_rests_until_its_peer_has_shown_who_is_to_blame():
    suspects = after({BAD: "xy"}, working=())
    assert (suspects.resting([BAD, GOOD]), suspects.set_aside([BAD, GOOD])) == ({BAD}, set())


def test_a_node_is_cleared_when_the_recipe_fails_on_a_working_one_too():
    assert not after({BAD: "xy", GOOD: "x"}).resting([BAD, GOOD])


def test_a_good_boot_clears_a_node():
    suspects = after({BAD: "xy"})
    suspects.booted(BAD)
    assert not suspects.resting([BAD, GOOD])


def test_when_every_node_fails_none_rests():
    assert not after({BAD: "xy", WORSE: "zw"}, working=()).resting([BAD, WORSE])


@pytest.mark.parametrize("peer", [Node("other", frozenset(["b300"]), 8), Node("small", BAD.gpu_types, 4)])
def test_a_node_stays_in_use_if_no_living_peer_can_do_its_work(peer):
    assert not after({BAD: "xy"}, working=(peer, GOOD)).resting([BAD, peer])
