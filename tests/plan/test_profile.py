import pytest

from sweep.cluster.placement import take_turns
from sweep.core.errors import UsageError
from sweep.model.parts import example_wiring
from sweep.plan.plan import make_plan

ONE_POINT = ["+exp=quickstart", "concurrency=4"]


def test_a_profiled_point_has_a_place_of_its_own():
    [plain], [profiled] = (make_plan([*ONE_POINT, *more]).points for more in ([], ["profile.seconds=2"]))
    assert plain.id != profiled.id and plain.cell_id != profiled.cell_id
    assert (plain.columns()["profiled"], profiled.columns()["profiled"]) == (False, True)


@pytest.mark.parametrize("repeats", [4, "auto"])
def test_each_arm_is_profiled_once_and_on_the_same_gpus(repeats):
    arm = "+arms.uncached.args.disable-radix-cache=true"
    plan = make_plan([*ONE_POINT, arm, f"repeats={repeats}", "profile.seconds=2"])
    [job] = take_turns(plan.works, plan.arms)
    assert [point.arms for work in job for point in work.points] == [("baseline",), ("uncached",)]
    assert all(work.server.profiler for work in job) and not plan.config.stopping_rule


@pytest.mark.parametrize(("tool", "profiler"), [("torch", "torch"), ("nsys", "cuda")])
def test_every_vllm_worker_is_told_of_the_profiler(tool, profiler):
    split = "+grid.split={prefill: {tp: 1}, decode: {tp: 1}}"
    overrides = [*ONE_POINT, "engine=vllm", split, "+only.grid_row=split", "profile.seconds=2"]
    [point] = make_plan([*overrides, f"profile.tool={tool}"]).points
    told = [wiring.additions.flags.get("profiler-config.profiler") for wiring in example_wiring(point.server)]
    assert told == [profiler, profiler, None]


VLLM_STACKS, SGLANG_STACKS = "profiler-config.torch_profiler_with_stack", "SGLANG_PROFILE_WITH_STACK"


@pytest.mark.parametrize(
    ("engine", "recipe", "expected"),
    [
        ("vllm", [], {VLLM_STACKS: False}),
        ("vllm", [f"+server.args.{VLLM_STACKS}=true"], {VLLM_STACKS: True}),
        (
            "vllm",
            ['+server.args.profiler-config={"torch_profiler_with_stack": true, "max_iterations": 9}'],
            {VLLM_STACKS: True, "profiler-config.max_iterations": 9},
        ),
        (
            "vllm",
            ['+server.args.profiler-config={"max_iterations": 9}', "profile.tool=nsys"],
            {"profiler-config.max_iterations": 9},
        ),
        ("sglang", [], {SGLANG_STACKS: "false", "SGLANG_PROFILE_RECORD_SHAPES": "false"}),
        ("sglang", [f"+server.env.{SGLANG_STACKS}=1"], {SGLANG_STACKS: "1"}),
    ],
)
def test_pythons_calls_are_recorded_only_if_the_recipe_asks(engine, recipe, expected):
    [point] = make_plan([*ONE_POINT, f"engine={engine}", "profile.seconds=2", *recipe]).points
    [wiring] = example_wiring(point.server)
    assert expected.items() <= {**wiring.additions.flags, **wiring.additions.env}.items()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("concurrency=[1,4]", "this plan has 2"),
        ("simulate=true", "no profiler"),
        ("profile.seconds=61", "60"),
    ],
)
def test_what_cannot_be_profiled_is_refused(override, message):
    with pytest.raises(UsageError, match=message):
        make_plan([*ONE_POINT, "profile.seconds=2", override])
