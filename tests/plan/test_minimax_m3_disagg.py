"""The shipped experiment, and an import of its entry, against the six srt-slurm recipes that they replace."""

import json

import pytest
import yaml

from sweep.plan.plan import make_plan
from tests.plan.commands import flags_of

# The settings that are the runner's. Everything else must be equal.
RUNNERS = {
    "data-parallel-rpc-port",  # ports are chosen at launch, or workers on one node would collide
    "VLLM_NIXL_SIDE_CHANNEL_PORT",
    "data-parallel-hybrid-lb",  # it shares a worker's load among its nodes, and these workers have one
    "migration-limit",  # the router must not retry
}


def comparable(settings):
    def value_of(value):
        try:
            return json.loads(value) if isinstance(value, str) else value
        except ValueError:
            return value

    return {name: value_of(value) for name, value in settings.items() if name not in RUNNERS}


def their_worker(recipe, role):
    flags = {
        name: value for name, value in recipe["backend"]["vllm_config"][role].items() if value is not False
    }
    assert flags.pop("pipeline-parallel-size", 1) == 1
    flags |= {"model": recipe["model"]["path"], "disaggregation-mode": role}  # srt-slurm adds these
    env = recipe["backend"][f"{role}_environment"]
    return role, recipe["resources"][f"gpus_per_{role}"], comparable(flags), comparable(env)


@pytest.fixture
def theirs(shared_reference):
    files = (shared_reference / "inferencex_disagg/recipes").rglob("*.yaml")
    recipes = [yaml.safe_load(file.read_text()) for file in files]
    assert len(recipes) == 6
    return {int(users): r for r in recipes for users in r["benchmark"]["concurrencies"].split("x")}


@pytest.fixture(params=["shipped", "imported"])
def plan(request, cli, shared_reference, tmp_path):
    if request.param == "shipped":
        return make_plan(["+exp=minimax_m3_disagg"])
    master, key = shared_reference / "inferencex_disagg/master.yaml", "minimaxm3-fp4-b200-dynamo-vllm"
    assert cli("import-inferencex", master, key, "--out", tmp_path / "exp/imported.yaml")[0] == 0
    return make_plan(["+exp=imported"], tmp_path)


def test_the_nine_points_have_the_recipes_workers_and_flags(plan, theirs):
    points = plan.points
    assert [point.columns()["concurrency"] for point in points] == sorted(theirs)
    for point in points:
        row, members = point.columns(), point.server.members
        recipe = theirs[row["concurrency"]]
        assert [
            (worker["role"], worker["gpus"], comparable(flags_of(worker["argv"])), comparable(worker["env"]))
            for worker in row["workers"]
        ] == [
            their_worker(recipe, role)
            for role in ("prefill", "decode")
            for _ in range(recipe["resources"][f"{role}_workers"])
        ]
        assert comparable(flags_of(row["router_argv"])) == recipe["frontend"].get("args", {})
        assert (row["router"], row["hardware"]) == (
            recipe["frontend"]["type"],
            recipe["resources"]["gpu_type"],
        )
        assert (row["isl"], row["osl"]) == (recipe["benchmark"]["isl"], recipe["benchmark"]["osl"])
        assert row["chat_template"]  # srt-slurm's default
        resources = recipe["resources"]
        spread = resources["prefill_nodes"] + resources["decode_nodes"]
        assert row["nodes"] == (spread if resources.get("spread_workers") else 1)
        # The recipes' image has expired, and their Dynamo is a development build of 1.3.0.
        pins = {
            "minimax_m3_disagg": ("vllm/vllm-openai:v0.31.0", "ai-dynamo==1.6.1"),
            "imported": (recipe["model"]["container"], "ai-dynamo==1.3.1"),
        }
        for member in members[:-1]:  # the last is etcd
            assert (member.runtime.image, member.runtime.packages[0]) == pins[plan.experiment]
