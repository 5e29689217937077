"""A concurrency that is a formula of the deployment's GPUs."""

import pytest

from sweep.core.errors import UsageError
from sweep.plan.plan import make_plan

SMALL = ["+exp=quickstart", "hardware=b200", "engine=vllm"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["concurrency=[1,$(4 * gpus)]", "+axes.replicas=[1,3]"], {1: [1, 4], 3: [1, 12]}),
        (["concurrency=$(gpus / 2)..$(max(gpus, 8))", "+grid.small.replicas=3"], {3: [2, 4, 8]}),
        (
            ["concurrency=$(gpus)", "+grid.small.prefill.replicas=2", "+grid.small.decode.replicas=3"],
            {5: [5]},
        ),
    ],
)
def test_each_deployment_gets_the_loads_of_its_size(words, expected):
    works = make_plan([*SMALL, *words]).works
    assert {work.server.gpus: [point.load.concurrency for point in work.points] for work in works} == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*SMALL, "concurrency=$(isl)"], "a formula of gpus alone, not of isl"),
        ([*SMALL, "concurrency=$(gpus - 1)"], "with gpus=1, .* should give a number from 1"),
        ([*SMALL, "concurrency=8..$(gpus)"], "does not go down"),
        (["+exp=endpoint", "url=http://127.0.0.1:1", "concurrency=$(gpus)"], "gpus=N"),
    ],
)
def test_a_formula_that_gives_no_load_is_refused(words, message):
    with pytest.raises(UsageError, match=message):
        make_plan(words)
