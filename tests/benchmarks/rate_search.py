"""Searches the rate of a server whose capacity is known, through real sockets, and sizes a fleet of it.

python -m tests.benchmarks.rate_search FOLDER TOKENIZER
"""

import asyncio
import heapq
import sys
import time

from sweep.analysis.limits import Capacity
from sweep.cli.main import main
from sweep.store.results import Results
from tests.load.server import Server, healthy

PLACES, SERVICE_S = 4, 0.107
CAPACITY = PLACES / SERVICE_S
SEARCH = "search=true request_rate=1..200 limits.p99_ttft_ms=2000 isl=32 osl=1 prompt_format=ids"
FLEET = "demand.request_rate=1000 hardware=h100 gpus=2 gpu_hour_price.h100=3"


def run(folder, tokenizer):
    free_at = [0.0] * PLACES

    async def in_turn(call):
        """It keeps its own clock, so a late wake-up does not lower its capacity."""
        done_at = max(free_at[0], time.monotonic()) + SERVICE_S
        heapq.heapreplace(free_at, done_at)
        await asyncio.sleep(done_at - time.monotonic())
        await healthy(call)

    server = Server(lambda request: len(request["prompt"]), in_turn)
    where = ["+exp=endpoint", f"url={server.url}", f"tokenizer={tokenizer}", f"results_dir={folder}"]
    status = main([*where, *SEARCH.split(), *FLEET.split()])
    server.stop()
    results = Results.open(folder)
    found = Capacity(results.points, results.run.limits).highest[0]["request_rate"]
    error = found / CAPACITY - 1
    print(f"Found {found:g} req/s in {len(results.points)} points, {error:+.1%} from {CAPACITY:.4g}.")
    return status or abs(error) > 0.05


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:]))
