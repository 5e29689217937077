"""Plays 64 sessions of 200,000 tokens at 20 requests a second, on one core, and measures what that costs.

    python -m tests.benchmarks.sessions [--agentx PATH] [--only CASE]

Needs two idle cores and taskset. Exits 1 if a target is missed.
"""

import argparse
import json
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from tests.benchmarks.metronome import TOKENIZER, Targets, tokenizer_folder
from tests.benchmarks.session_server import session_server

SESSIONS, RATE, PROMPT_BLOCKS, NEW_BLOCKS, OUTPUT_TOKENS = 64, 20, 200_000 // 64, 8, 101
FIRST_TOKEN_S, TOKEN_S = 0.1, 0.005
TURNS = 16


@contextmanager
def traces(turns):
    """Each call replaces the end of the prompt. A session's first pause is its place in the stagger."""
    reply_s, period_s = FIRST_TOKEN_S + TOKEN_S * (OUTPUT_TOKENS - 1), SESSIONS / RATE
    kept = list(range(PROMPT_BLOCKS - NEW_BLOCKS))

    def call(turn, offset_s):
        ids = kept + [PROMPT_BLOCKS + NEW_BLOCKS * turn + n for n in range(NEW_BLOCKS)]
        times = {"t": turn and turn * period_s + offset_s, "api_time": reply_s}
        return {"type": "s", "model": "model", "in": 200_000, "out": OUTPUT_TOKENS, "hash_ids": ids} | times

    with tempfile.TemporaryDirectory() as folder:
        for number in range(SESSIONS):
            session = {"id": str(number), "models": ["model"], "block_size": 64, "hash_id_scope": "local"}
            session["requests"] = [call(turn, number / RATE) for turn in range(turns)]
            Path(folder, f"{number:02}.json").write_text(json.dumps(session))
        yield folder


def play(server, options, folder, *overrides):
    load = (
        "workload=sessions",
        f"load.file={folder}",
        f"concurrency={SESSIONS}",
        f"cache_dir={folder}/.cache",
    )
    return server.sweep(options.tokenizer, *load, *overrides)


def punctuality(server, options, targets):
    with traces(TURNS) as folder:
        ours = play(server, options, folder)
        requests = pq.read_table(ours.reported["results_dir"] / "requests").to_pylist()
        staggered = [request for request in requests if request["turn"]]
        delays, starts = (np.array([one[name] for one in staggered]) for name in ("send_delay_ms", "start_s"))
        on_time, (middle, p99) = np.mean(delays <= 10), np.percentile(delays, [50, 99])
        completed, rate = ours.reported["completed"], len(starts) / np.ptp(starts)
        targets.check(
            f"{completed:,} calls succeeded, at {rate:.1f} a second",
            completed == SESSIONS * TURNS and rate > 0.98 * RATE,
        )
        targets.check(
            f"{on_time:.1%} left within 10 ms (median {middle:.1f} ms, p99 {p99:.1f} ms); at least 99%",
            on_time >= 0.99,
        )
        targets.check(f"peak memory is {ours.peak_mb:.0f} MB; under 1,000", ours.peak_mb < 1000)
        if not options.agentx:
            return print(f"It took {ours.cpu_s:.1f} s of CPU. To compare that, add --agentx PATH.")
        once = (f"--concurrency={SESSIONS}", f"--num-conversations={SESSIONS}")
        at_the_start = ("--trajectory-start-min-ratio=0", "--trajectory-start-max-ratio=0")
        theirs = server.harness(options.agentx, options.tokenizer, folder, *once, *at_the_start)
    return targets.check(
        f"CPU: {ours.cpu_s:.1f} s, against {theirs.cpu_s:.1f} s for {len(theirs.truth):,} calls by agentx",
        ours.cpu_s < theirs.cpu_s,
    )


def memory(server, options, targets):
    """The pauses are cut to a quarter, since memory goes by the calls and not by the time."""
    peaks = {}
    for turns in (TURNS // 2, 10 * TURNS // 2):
        with traces(turns) as folder:
            run = play(server, options, folder, "load.speed=4")
        peaks[run.reported["completed"]] = run.peak_mb
    (few, low), (many, high) = peaks.items()
    targets.check(
        f"{many:,} calls took {high:.0f} MB, and {few:,} took {low:.0f} MB: {high / low:.2f}x; at most 1.5x",
        many == 10 * few and high <= 1.5 * low,
    )


def main():
    cases = {case.__name__: case for case in (punctuality, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--agentx", metavar="PATH", help="the command of agentx-harness")
    parser.add_argument("--only", choices=cases)
    parser.add_argument("--tokenizer", default=TOKENIZER, type=tokenizer_folder, metavar="NAME_OR_DIR")
    options, targets = parser.parse_args(), Targets()
    with session_server(FIRST_TOKEN_S, TOKEN_S) as server:
        for name in [options.only] if options.only else cases:
            cases[name](server, options, targets)
    return int(targets.missed > 0)


if __name__ == "__main__":
    sys.exit(main())
