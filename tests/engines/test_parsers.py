"""The engines' own argument parsers read every shipped command."""

import os
from dataclasses import replace

import pytest

from sweep.config.compose import Library
from sweep.engines import get_engine
from sweep.engines.sglang import ATTN_DP_SIZE, MOVED_CLIENT
from sweep.engines.vllm import AUTO_NUMA_BIND
from sweep.plan.plan import make_plan
from sweep.runtimes import stage_runtime
from sweep.runtimes.base import Problem
from sweep.runtimes.engine_parser import learn_dialect, parser_findings
from tests.serve.booting import finish

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1200)]

# The first of each is installed, and the others are laid over it.
PARSED = {"vllm": ("0.36.0",), "sglang": ("1.0.1", "0.5.23")}
DIALECTS = {"1.0.1": {ATTN_DP_SIZE, MOVED_CLIENT}}
VARIANTS = [
    *([f"+exp={name}"] for name in Library().options("exp") if name != "endpoint"),
    ["+exp=quickstart", "hardware=h100", "engine=[vllm,sglang]"],
    ["+exp=minimax_m3_mtp", "engine=[vllm,sglang]", "hardware=gb300"],
    ["+exp=minimax_m3_mtp", "server.acceptance_length=2.83"],
]


@pytest.fixture(scope="module")
def shipped():
    servers = [work.server for overrides in VARIANTS for work in make_plan(overrides).works]
    return [without_dynamo(worker) for server in servers for worker in server.workers]


def without_dynamo(worker):
    """Dynamo's worker takes its own flag out, and gives the others to the engine's parser."""
    if worker.router != "dynamo":
        return worker
    flags = {name: value for name, value in worker.flags.items() if name != "disaggregation-mode"}
    return replace(worker, router=None, program=get_engine(worker.engine).command, flags=flags)


def cpu_server(engine, *overrides):
    return make_plan(["+exp=quickstart", "hardware=cpu", f"engine={engine}", *overrides]).works[0].server


def assert_only_a_misspelt_flag_is_refused(shipped, like):
    installed = finish(stage_runtime(like, os.environ))
    servers = [replace(one, runtime=like.runtime) for one in shipped if one.engine == like.engine]
    misspelt = replace(like, flags={**like.flags, "no-such-flag": True})
    findings = list(parser_findings([*servers, misspelt], lambda _: installed, os.environ))
    assert sum({server.argv: server.nodes for server in servers}.values()) > 20
    assert any(server.nodes > 1 for server in servers) and any(s.layout.dp_attention for s in servers)
    assert [type(finding) for finding in findings] == [Problem], findings
    assert findings[0].what.endswith('"unrecognized arguments: --no-such-flag"')
    return learn_dialect(like, installed, os.environ)


@pytest.mark.parametrize(("engine", "version"), [(name, each) for name in PARSED for each in PARSED[name]])
def test_the_real_parser_accepts_every_shipped_command(shipped, engine, version):
    like, release = cpu_server(engine), f"{engine}=={version}"
    if release not in like.runtime.requirements:
        like = cpu_server(engine, f"server.packages={release} orjson==3.13.0")  # SGLang 1.0 dropped orjson
    dialect = assert_only_a_misspelt_flag_is_refused(shipped, like)
    assert dialect - {AUTO_NUMA_BIND} == DIALECTS.get(version, set())  # that one depends on the node
