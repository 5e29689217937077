"""Every shipped experiment pins the engine and the router that a test runs or parses."""

import re

import pytest

from sweep.config.compose import Library
from sweep.engines.routers.dynamo import TESTED_RELEASES
from sweep.plan.plan import make_plan
from tests.engines.test_image_parsers import LAUNCH_BUILD_EXPERIMENTS, VLLM_BEHIND_DYNAMO
from tests.engines.test_parsers import PARSED

EXPERIMENTS = [name for name in Library().options("exp") if name != "endpoint"]
CHOICES = [
    *(f"+exp={name}" for name in EXPERIMENTS),
    "+exp=quickstart hardware=h100 engine=vllm router=dynamo",
]


def engine_release(worker):
    if worker.runtime.in_container:
        return re.fullmatch(r".*:v(\d+\.\d+\.\d+)(-cu\d+)?", worker.runtime.image)[1]
    return worker.runtime.requirements[0].removeprefix(f"{worker.engine}==")


@pytest.mark.parametrize("words", CHOICES)
def test_its_engine_and_its_router_are_tested_releases(words):
    plan = make_plan(words.split())
    workers = [worker for work in plan.works for worker in work.server.workers]
    assert workers
    for worker in workers:
        if worker.router == "dynamo":
            assert worker.runtime.packages[0] == f"ai-dynamo=={TESTED_RELEASES[-1]}"
            assert engine_release(worker) == VLLM_BEHIND_DYNAMO
        elif plan.experiment in LAUNCH_BUILD_EXPERIMENTS:
            assert worker.runtime.image.endswith(":minimax-m3")
        else:
            assert engine_release(worker) in PARSED[worker.engine]
