"""Real vLLM on the CPU."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from sweep.analysis.validity import is_spoiled
from sweep.node.process import Command, Process
from sweep.serve.claim import Claim
from sweep.store.results import Results
from tests.engines.sweeps import SMALL, assert_counts_are_the_servers_own, sweep
from tests.reference import REFERENCE
from tests.serve.booting import eventually, new_slot

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1500)]

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4, "prompt_lookup_min": 2}
GSM8K = REFERENCE / "gsm8k"


@pytest.fixture(scope="module")
def ngram_ab(tmp_path_factory, vllm_cpu):
    checks = ["eval=eos"]
    if GSM8K.is_dir():
        checks = [
            "eval=[eos,gsm8k_sglang]",
            "eval.gsm8k_sglang.questions=4",
            f"eval.gsm8k_sglang.data={GSM8K}",
        ]
    arm = f"+arms.ngram.args.speculative-config={json.dumps(NGRAM)}"
    overrides = ("+exp=quickstart", *vllm_cpu, *SMALL, "concurrency=[1,4]", "load.chat_template=true")
    return sweep(tmp_path_factory.mktemp("ab"), *overrides, arm, *checks)


def test_vllm_with_and_without_ngram_speculation(ngram_ab):
    assert [boot["arm"] for boot in ngram_ab.boots] == ["baseline", "ngram"]
    for row in ngram_ab.points:
        assert_counts_are_the_servers_own(row)
        assert (row["total_input_tokens"], row["cache_reset"], row["checks_passed"]) == (4 * 64, "ok", True)
    lengths = {
        arm: [r["acceptance_length"] for r in ngram_ab.points if r["arm"] == arm] for arm in ngram_ab.run.arms
    }
    assert lengths["baseline"] == [None, None] and max(filter(None, lengths["ngram"])) >= 1


@pytest.fixture
def free_port():
    """A port that SGLang's sweeps, which may be running beside these, will leave alone."""
    with Claim(new_slot(), wait_s=0) as claim:
        yield claim.port


@pytest.mark.slow
def test_the_reports_commands_run_when_pasted(ngram_ab, tmp_path, vllm_cpu, free_port):
    report = (ngram_ab.directory / "report.md").read_text()
    report = re.sub(r"(--port |127\.0\.0\.1:)\d+", rf"\g<1>{free_port}", report)
    lines = [
        line for block in re.findall(r"```\w*\n(.*?)```", report, re.DOTALL) for line in block.splitlines()
    ]
    serve = next(line for line in lines if "--speculative-config" in line and "--port" in line)
    url = f"http://127.0.0.1:{shlex.split(serve)[-1]}"
    later = [line for line in lines[lines.index(serve) :] if f"url={url}" in line]
    load, check = (next(line for line in later if word in line) for word in ("num_requests=", "eval=eos"))
    quiet = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    env = os.environ | quiet | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def paste(line):
        subprocess.run(["bash", "-c", line], cwd=tmp_path, env=env, check=True)
        return Results.open(tmp_path / re.search(r"results_dir=(\S+)", line)[1])

    def is_up():
        assert server.exit_status() is None, server.cause()
        with suppress(httpx.HTTPError):
            return httpx.get(f"{url}/health", trust_env=False).is_success

    with Process(Command(["bash", "-c", serve], env), stop_s=10) as server:
        eventually(is_up, within_s=400)
        [ours] = paste(load).points
        assert [row["status"] for row in paste(check).evals] == ["ok"]
        runtime = shlex.join(["runtime=venv", *(word for word in vllm_cpu if word.startswith("server."))])
        [theirs] = paste(f"{load} loadgen=vllm {runtime}").points
    assert_counts_are_the_servers_own(ours)
    assert (theirs["loadgen"], theirs["status"]) == ("vllm", "ok")
    assert theirs["total_output_tokens"] == ours["total_output_tokens"] == 4 * 16
    assert theirs["total_input_tokens"] == pytest.approx(ours["total_input_tokens"], rel=0.05)
    resume = ["bash", "-c", report.strip().splitlines()[-1]]
    resumed = subprocess.run(resume, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True)
    # A test on the other core may starve the server, and a run exits 1 if a row is not valid.
    is_starved = any(map(is_spoiled, Results.open(ngram_ab.directory).points))
    assert "Resuming" in resumed.stdout and resumed.returncode == is_starved
