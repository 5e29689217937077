"""For the load generator's benchmarks: a server with a known clock on one core, a client on another."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import pyarrow.parquet as pq

from sweep.runtimes.staging import stage_tokenizer

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "tests/data/metronome.c"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVER_CORE, CLIENT_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Run:
    """One whole command: what it reported, what the server really did, and what it cost."""

    reported: dict
    truth: dict
    seconds: float
    cpu_s: float
    peak_mb: float


class Metronome:
    def __init__(self, port, folder):
        self.url, self._folder = f"http://127.0.0.1:{port}", folder

    def truth(self):
        """What it served since it was last asked."""
        return httpx.get(f"{self.url}/truth", trust_env=False, verify=False).json()

    def sweep(self, tokenizer, *overrides, checkout=ROOT):
        """Runs the code in `checkout`. Python finds it there before any installed copy."""
        results = Path(tempfile.mkdtemp(dir=self._folder))
        where = [f"url={self.url}", f"tokenizer={tokenizer}", f"results_dir={results}"]
        cost = self._run([sys.executable, "-m", "sweep", "+exp=endpoint", *where, *overrides], checkout)
        [row] = pq.ParquetFile(results / "points.parquet").read().to_pylist()
        return Run(row | {"results_dir": results}, self.truth(), *cost)

    def bench_serve(self, program, tokenizer, *flags):
        """vLLM's two clients take the same flags."""
        result = Path(tempfile.mkdtemp(dir=self._folder), "result.json")
        where = [f"--base-url={self.url}", "--model=metronome", f"--tokenizer={tokenizer}"]
        saving = ["--save-result", f"--result-filename={result}"]
        cost = self._run([program, "bench", "serve", *where, *saving, *flags])
        return Run(json.loads(result.read_text()), self.truth(), *cost)

    def sglang_rust(self, extension, tokenizer, *flags):
        """SGLang's Rust client is a Python extension module, which loads without the rest of SGLang."""
        result = Path(tempfile.mkdtemp(dir=self._folder), "result.jsonl")
        where = [f"--base-url={self.url}", "--model=metronome", f"--tokenizer={tokenizer}"]
        program = [sys.executable, "-S", "-c", "import sys, _bench; _bench.run_argv(sys.argv)"]
        cost = self._run([*program, *where, f"--output-file={result}", *flags], Path(extension).parent)
        return Run(json.loads(result.read_text()), self.truth(), *cost)

    def _run(self, argv, folder=None, expected_error=None):
        with tempfile.TemporaryFile("w+") as log:
            began = time.monotonic()
            pinned = ["taskset", "-c", str(CLIENT_CORE), *argv]
            child = subprocess.Popen(pinned, cwd=folder, stdout=log, stderr=log)
            _, child.returncode, used = os.wait4(child.pid, 0)
            log.seek(0)
            said = log.read()
            if child.returncode and not (expected_error and expected_error in said):
                sys.exit(f"{argv[0]} failed:\n{said[-2000:]}")
        return time.monotonic() - began, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6


@contextmanager
def metronome(ttft_ms, gap_ms, tokens_a_chunk=1):
    if SERVER_CORE == CLIENT_CORE:
        sys.exit("This benchmark needs two cores.")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["cc", "-O2", "-o", f"{folder}/metronome", SOURCE], check=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        argv = ["taskset", "-c", SERVER_CORE, f"{folder}/metronome", port, ttft_ms, gap_ms, tokens_a_chunk]
        with subprocess.Popen(map(str, argv)) as process:
            server = Metronome(port, folder)
            try:
                while process.poll() is None:
                    time.sleep(0.05)
                    with suppress(httpx.ConnectError):
                        server.truth()
                        break
                yield server
            finally:
                process.kill()


def tokenizer_folder(name):
    """Every client gets the same folder, so that none is timed while it downloads."""
    steps = stage_tokenizer(str(Path(name).absolute()) if Path(name).exists() else name, os.environ)
    try:
        while True:
            print(next(steps))
    except StopIteration as finished:
        return finished.value


class Targets:
    def __init__(self):
        self.missed = 0

    def check(self, what, holds):
        self.missed += not holds
        print(f"{'met   ' if holds else 'MISSED'}  {what}", flush=True)
