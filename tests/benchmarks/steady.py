"""How accurate steady points are, and how long they take beside InferenceX's protocol.

python -m tests.benchmarks.steady [--seeds N] [--sockets | --stream-interval TOKENS]

The server is a stand-in with continuous batching, whose steady throughput is known. It runs in virtual time,
or with --sockets behind a real socket, where the whole command measures it.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from sweep.cli.main import main
from sweep.store.results import Results
from tests.load.batching import BatchingServer, Speed, simulate
from tests.load.loads import changed, random_load

TOLERANCE, MIN_WITHIN, MAX_TIME = 0.02, 0.95, 0.4
SHAPES = ((1024, 256), (1024, 1024), (8192, 1024))
USERS, SOCKET_USERS = (1, 4, 16, 64, 256), (1, 16, 64)


def loads(isl, osl, users):
    lengths = ((int(0.8 * isl), isl), (int(0.8 * osl), osl))
    counted = random_load(*lengths, 10 * users, users, 2 * users, prompt_format="ids")
    return counted, changed(counted, measure="steady", num_requests=10**7, warmup_requests=0)


def in_virtual_time(seeds, speed):
    for isl, osl in SHAPES:
        for users in USERS:
            counted, steady = loads(isl, osl, users)
            runs = [simulate(steady, speed, seed) for seed in range(seeds)]
            throughputs, seconds = zip(*((row["output_throughput"], took) for row, took in runs), strict=True)
            yield steady, np.array(throughputs), np.mean(seconds), simulate(counted, speed)[1]


def through_sockets(seeds):
    """The protocol's time is still simulated."""
    server = BatchingServer(lambda request: len(request["prompt"]), Speed())
    for users in SOCKET_USERS:
        counted, steady = loads(*SHAPES[0], users)
        with tempfile.TemporaryDirectory() as folder:
            load = ["workload=inferencex", "load.measure=steady", "load.prompt_format=ids"]
            point = [f"concurrency={users}", f"repeats={seeds}", f"tokenizer={_tokenizer(Path(folder))}"]
            main(["+exp=endpoint", f"url={server.url}", f"results_dir={folder}/results", *load, *point])
            rows = Results.open(Path(folder, "results")).points
        seconds = np.mean([(row["finished_at"] - row["started_at"]).total_seconds() for row in rows])
        throughputs = np.array([row["output_throughput"] for row in rows])
        yield steady, throughputs, seconds, simulate(counted, Speed())[1]


def _tokenizer(folder):
    from tokenizers import Tokenizer, models

    Tokenizer(models.WordLevel({f"w{id_}": id_ for id_ in range(1000)}, "w0")).save(
        f"{folder}/tokenizer.json"
    )
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seeds", type=int, default=20)
    way = parser.add_mutually_exclusive_group()
    way.add_argument("--sockets", action="store_true")
    way.add_argument("--stream-interval", type=int, default=1)
    options = parser.parse_args()
    speed = Speed(stream_interval=options.stream_interval)
    cases = list(through_sockets(options.seeds) if options.sockets else in_virtual_time(options.seeds, speed))
    print("Simulated. isl, osl, users: share within 2%, worst error, share of the protocol's time")
    within = []
    for load, throughputs, seconds, protocol_s in cases:
        errors = abs(throughputs / speed.throughput(load) - 1)
        within.append((errors <= TOLERANCE).mean())
        shape = f"{load.input_tokens[1]:5} {load.output_tokens[1]:5} {load.concurrency:4}"
        print(f"{shape}: {within[-1]:6.1%} {errors.max():6.2%} {seconds / protocol_s:6.1%}")
    share = sum(case[2] for case in cases) / sum(case[3] for case in cases)
    print(f"In all: {np.mean(within):.1%} within 2%, in {share:.1%} of the time.")
    sys.exit(bool(np.mean(within) < MIN_WITHIN or share > MAX_TIME))
