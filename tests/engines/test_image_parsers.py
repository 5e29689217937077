"""The parsers of Dynamo, and of the older vLLMs in shipped images, read the commands that are for them."""

import os
from dataclasses import replace

import pytest

from sweep.engines.routers import dynamo
from sweep.plan.plan import make_plan
from sweep.runtimes import stage_runtime
from sweep.runtimes.base import Problem
from sweep.runtimes.engine_parser import parser_findings
from tests.serve.booting import finish

pytestmark = [pytest.mark.engines, pytest.mark.slow, pytest.mark.timeout(1800)]

VLLM_BEHIND_DYNAMO = "0.31.0"
# The images tagged minimax-m3 are no release. This is the first release that has the model.
NEAREST_TO_LAUNCH_BUILD = "0.24.0"
LAUNCH_BUILD_EXPERIMENTS = ("minimax_m3", "minimax_m3_mtp", "minimax_m3_marlin")


def servers_of(*overrides):
    return [work.server for work in make_plan(overrides).works]


def findings_of(servers, *packages):
    """The environment is what vLLM's image holds, with torch for CUDA. Its torchvision needs that one."""
    environ = {name: value for name, value in os.environ.items() if name != "UV_FIND_LINKS"}
    requirements = f"server.requirements=vllm=={VLLM_BEHIND_DYNAMO}"
    [like] = servers_of("+exp=quickstart", "hardware=h100", "engine=vllm", requirements)
    like = replace(like, runtime=replace(like.runtime, packages=packages))
    installed = finish(stage_runtime(like, environ))
    return list(parser_findings(servers, lambda _: installed, environ))


def test_the_disaggregated_experiment_is_accepted_and_the_flags_of_vllms_own_server_are_not():
    image, one = f"server.image=vllm/vllm-openai:v{VLLM_BEHIND_DYNAMO}", "+only.concurrency=1"
    disaggregated = ("+exp=minimax_m3_disagg", one)
    servers = [
        *servers_of("+exp=minimax_m3_disagg"),
        *servers_of(*disaggregated, "grid.1p1d.decode={tp:16,ep:16,dp_attention:true}"),
        *servers_of(*disaggregated, "grid.1p1d.decode.tp=16"),
        *servers_of("+exp=minimax_m3_agentic", "router=dynamo", image, "hardware=b200", one, "+only.tp=8"),
        *servers_of(*disaggregated, "+server.when.role=router", "+server.args.no-such-flag=true"),
    ]
    findings = findings_of(servers, *servers[0].runtime.packages)
    assert [type(finding) for finding in findings] == [Problem, Problem], findings
    worker, frontend = (finding.what for finding in findings)
    assert "unrecognized arguments: --enable-auto-tool-choice --tool-call-parser" in worker
    assert "--no-such-flag" in frontend


def test_a_worker_that_cannot_import_its_vllm_is_a_problem():
    servers = servers_of("+exp=minimax_m3_disagg", "+only.concurrency=1")
    [finding] = findings_of(servers, *dynamo.tested_packages("1.1", "vllm"))
    assert isinstance(finding, Problem) and "works with only a few of vllm" in finding.what


def test_the_release_nearest_to_the_models_launch_image_accepts_the_commands_for_it():
    servers = [server for name in LAUNCH_BUILD_EXPERIMENTS for server in servers_of(f"+exp={name}")]
    misspelt = replace(servers[0], flags={**servers[0].flags, "no-such-flag": True})
    [finding] = findings_of([*servers, misspelt], f"vllm=={NEAREST_TO_LAUNCH_BUILD}")
    assert finding.what.endswith('"unrecognized arguments: --no-such-flag"')
