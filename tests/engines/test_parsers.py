"""The engines' own parsers read every shipped command. They catch unknown flags, not bad values."""

import json
import os
import subprocess

import pytest

from sweep.engines import get_engine
from sweep.engines.base import Rendezvous
from sweep.plan.compose import Library
from sweep.plan.plan import make_plan
from sweep.serve.runtimes import stage_runtime
from sweep.serve.runtimes.base import Launch
from tests.serve.booting import finish

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1200)]

PARSERS = {
    "vllm": """
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = FlexibleArgumentParser()
ServeSubcommand().subparser_init(parser.add_subparsers())
skip = 1
""",
    "sglang": """
import argparse
from sglang.srt.server_args import ServerArgs
parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)
skip = 3
""",
}
JUDGE = """
import json, sys
def accepts(argv):
    try:
        return bool(parser.parse_args(argv[skip:]))
    except SystemExit:
        return False
print(json.dumps([argv for argv in json.load(sys.stdin) if not accepts(argv)]))
"""
VARIANTS = [
    *([f"+exp={name}"] for name in Library().options("exp") if name != "endpoint"),
    ["+exp=quickstart", "hardware=h100", "engine=[vllm,sglang]"],
    ["+exp=minimax_m3_mtp", "engine=[vllm,sglang]", "hardware=gb300"],
    ["+exp=minimax_m3_mtp", "server.acceptance_length=2.83"],
]


def commands_of(name):
    engine = get_engine(name)
    for server in (work.server for overrides in VARIANTS for work in make_plan(overrides).works):
        for rank in range(server.nodes) if server.engine == name else ():
            flags = {"host": "127.0.0.1", "port": 8000}
            if server.nodes > 1:
                flags |= engine.rank_flags(server.layout, Rendezvous(rank, server.nodes, "127.0.0.1", 8001))
            yield (*server.argv, *(word for flag in flags.items() for word in engine.words(*flag)))


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_the_real_parser_accepts_every_shipped_command(name):
    commands = sorted(set(commands_of(name)))
    misspelt = [*commands[0], "--no-such-flag"]
    server = make_plan(["+exp=quickstart", "hardware=cpu", f"engine={name}"]).works[0].server
    env = {"VLLM_TARGET_DEVICE": "cpu", "HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    launch = Launch("parser", server.runtime, ["python3", "-c", PARSERS[name] + JUDGE], env)
    command = finish(stage_runtime(server, os.environ)).command(launch, os.environ)
    judged = subprocess.run(
        command.argv, env=command.env, input=json.dumps([*commands, misspelt]), capture_output=True, text=True
    )
    assert judged.returncode == 0, judged.stderr
    assert len(commands) > 20
    assert json.loads(judged.stdout.splitlines()[-1]) == [misspelt], judged.stderr[-3000:]
