"""Small sweeps of real SGLang and real vLLM, on the CPU."""

import ipaddress
import json
import os
import re
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from sweep.serve.process import Command, Process
from sweep.store.results import Results
from tests.reference import REFERENCE
from tests.serve.booting import eventually

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1500)]

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4, "prompt_lookup_min": 2}
GSM8K = REFERENCE / "gsm8k"
SMALL = ("hardware=cpu", "isl=64", "osl=16", "num_requests=4", "warmup_requests=1")


def sweep(folder, *overrides):
    """Runs to a clean end, with every listening socket of the run on loopback and no process left."""
    mark = {"MARK": str(folder)}
    argv = [sys.executable, "-m", "sweep", *map(str, overrides), f"results_dir={folder}"]
    listening = set()

    def members():
        everyone = psutil.process_iter(["environ", "name"])
        marked = {p for p in everyone if (p.info["environ"] or {}).get("MARK") == str(folder)}
        with suppress(psutil.Error):  # a process that renames itself overwrites its environment
            marked.update(*(process.children(recursive=True) for process in list(marked)))
        return marked

    with subprocess.Popen(argv, env=os.environ | mark) as run:
        while run.poll() is None:
            pids = {process.pid for process in members()}
            listening |= {
                c.laddr.ip for c in psutil.net_connections() if c.pid in pids and c.status == "LISTEN"
            }
            time.sleep(2)
    assert run.returncode == 0
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening), listening
    eventually(lambda: not members())
    return Results.open(folder)


def assert_counts_are_the_servers_own(row):
    assert (row["status"], row["simulated"], row["failed"]) == ("ok", False, 0)
    assert row["total_input_tokens"] == row["server_input_tokens"]
    assert row["total_output_tokens"] == row["server_output_tokens"]


def test_sglang_serves_random_chat_and_traced_prompts_on_one_boot(tmp_path, conf):
    blocks = [[1, 2], [1, 3], [4], [1, 2], [4, 5]]
    lines = [
        {"timestamp": 0, "input_length": 512 * len(ids), "output_length": 2, "hash_ids": ids}
        for ids in blocks
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    folder = conf(
        exp__mixed=f"""
defaults: [quickstart]
grid:
  small: {{isl: 64, osl: 16, concurrency: [1, 4], num_requests: 4}}
  chat: {{isl: 80, osl: 16, concurrency: 2, num_requests: 4, load: {{api: chat}}}}
  trace:
    concurrency: 1
    num_requests: 5
    load: {{prompts: trace, pace: closed, file: {tmp_path}/trace.jsonl}}
"""
    )
    results = sweep(tmp_path / "r", "--config-dir", folder, "+exp=mixed", "hardware=cpu")
    *random, trace = results.points
    assert len(results.boots) == 1
    for row in results.points:
        assert_counts_are_the_servers_own(row)
        assert (row["engine_version"], row["cache_reset"][:2]) == ("0.5.23", "ok")
    assert [(row["total_input_tokens"], row["total_output_tokens"]) for row in random] == [
        (4 * 64, 4 * 16),
        (4 * 64, 4 * 16),
        (4 * 80, 4 * 16),
    ]
    assert random[1]["prefix_cache_hit_rate"] < 0.02
    assert trace["prefix_cache_hit_tokens"] == pytest.approx(4 * 512, rel=0.01)


def test_sglangs_own_client_fills_the_same_table(tmp_path):
    [row] = sweep(tmp_path, "+exp=quickstart", *SMALL, "concurrency=2", "loadgen=sglang").points
    assert (row["status"], row["completed"], row["total_output_tokens"]) == ("ok", 4, 64)
    assert row["median_tpot_ms"] > 0 and "sglang.bench_serving" in row["load_command"]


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


def test_the_reports_commands_run_when_pasted(ngram_ab, tmp_path, vllm_cpu):
    report = (ngram_ab.directory / "report.md").read_text()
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
    assert "Resuming" in subprocess.check_output(
        ["bash", "-c", report.strip().splitlines()[-1]], cwd=tmp_path, env=env, text=True
    )
