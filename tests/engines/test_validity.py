"""Whether the rows of real SGLang count, on a node that is quiet and on one that other programs fill."""

import os
import re
import subprocess
import sys
import threading

import psutil
import pytest

from sweep.store.results import Results
from tests.engines.sweeps import sweep
from tests.load.test_prefix_cache import conversations, prompts
from tests.load.test_validity import busy
from tests.serve.booting import eventually

pytestmark = [pytest.mark.engines, pytest.mark.slow, pytest.mark.alone, pytest.mark.timeout(1500)]


def test_the_quickstart_is_valid_until_other_programs_fill_the_cpus(tmp_path):
    rivals = []

    def fill_the_cpus_after_the_first_point():
        eventually(lambda: any(tmp_path.glob("requests/*.parquet")), within_s=1200)
        rivals.extend(busy(cpu, is_our_child=False) for cpu in os.sched_getaffinity(0))

    overrides = ("+exp=quickstart", "hardware=cpu", "concurrency=[1,2]", "+server.env.OMP_NUM_THREADS=1")
    threading.Thread(target=fill_the_cpus_after_the_first_point, daemon=True).start()
    try:
        quiet, starved = sweep(tmp_path, *overrides).points
    finally:
        for rival in rivals:
            rival.kill()
        psutil.wait_procs(rivals, timeout=5)
    assert (quiet["valid"], starved["valid"]) == (True, False)
    assert starved["cpu_wait_fraction"] > 0.2 and "waited for a CPU" in starved["invalid_reason"]
    again = sweep(tmp_path, *overrides).points
    assert [row["valid"] for row in again] == [True, True] and again[0]["row_id"] == quiet["row_id"]


def test_sglang_as_an_endpoint_takes_a_cache_salt_and_says_when_it_started(tmp_path):
    argv = [sys.executable, "-m", "sweep"]
    serving = [*argv, "serve", "+exp=quickstart", "hardware=cpu", f"results_dir={tmp_path / 'served'}"]
    with subprocess.Popen(serving, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stdout if (found := re.search(r"http://127[\d.:]+", line)))
            for workload in (prompts, conversations):
                folder, words = tmp_path / workload.__name__, (*workload(tmp_path), "concurrency=1", "osl=4")
                rows = []
                for salt in ("null", "null", "none"):
                    subprocess.run(
                        [
                            *argv,
                            "+exp=endpoint",
                            f"url={url}",
                            *words,
                            f"load.prompt_salt={salt}",
                            f"results_dir={folder}",
                        ],
                        check=True,
                    )
                    rows += Results.open(folder).points
                for name in ("total_input_tokens", "prefix_cache_hit_tokens", "endpoint_id"):
                    assert rows[0][name] == rows[1][name] == rows[2][name]
                assert rows[0]["prompt_salt"] != rows[1]["prompt_salt"]
                assert rows[0]["endpoint_id"] != rows[0]["boot_id"]
        finally:
            server.terminate()
