"""How well and how fast servers are placed. No server runs: the clock is simulated.

python -m tests.benchmarks.scheduling
"""

import heapq
import sys
import time
from collections import defaultdict
from dataclasses import replace
from statistics import median

from sweep.cluster.placement import Node, job_for, longest_first, place, take_turns
from sweep.model import Work
from sweep.plan.plan import make_plan

MOST_OVER_BOUND = 1.10
MOST_PLACING_S = 2

# The simulated truth. The scheduler does not know it, and orders its queue by guesses of its own.
BOOT_S = 600
CHECK_S = 240
STEP_S, STEP_S_PER_STREAM_PER_GPU = 0.006, 0.0006
PREFILL_TOKENS_PER_GPU_S = 5000


def true_seconds(work):
    seconds = BOOT_S + CHECK_S * len(work.evals)
    for point in work.points:
        streams, gpus = point.load.concurrency, work.server.gpus
        requests = point.load.num_requests + point.load.warmup_requests
        step_s = STEP_S + STEP_S_PER_STREAM_PER_GPU * streams / gpus
        seconds += requests * (point.osl * step_s / streams + point.isl / PREFILL_TOKENS_PER_GPU_S / gpus)
    return seconds


def cluster(each):
    return [
        Node(f"{gpu_type}-{n}", frozenset([gpu_type]), 8)
        for gpu_type in ("b200", "b300")
        for n in range(each)
    ]


def timed_jobs(groups, exclusive=False):
    return {
        replace(job_for(works, exclusive), id=str(number)): sum(map(true_seconds, works))
        for number, works in enumerate(groups)
    }


def finish_time(jobs, nodes):
    """The scheduler's loop: whenever a job ends, whatever fits is started."""
    queue, running, busy, clock = dict(jobs), [], defaultdict(set), 0
    while queue or running:
        for placement in place(longest_first(queue), nodes, busy):
            heapq.heappush(running, (clock + queue.pop(placement.job), placement.job.id, placement.taken))
            for node_id, group in placement.taken.items():
                busy[node_id].update(group)
        clock, _, taken = heapq.heappop(running)
        for node_id, group in taken.items():
            busy[node_id].difference_update(group)
    return clock


def lower_bound(jobs, nodes):
    """No order can beat the longest job, or a gpu_type's work spread evenly over its GPUs."""
    spread = defaultdict(float)
    for job, seconds in jobs.items():
        spread[job.gpu_type] += (
            seconds * job.gpus / sum(node.gpus for node in nodes if job.gpu_type in node.gpu_types)
        )
    return max(*spread.values(), *jobs.values())


def packing():
    plan, nodes = make_plan(["+exp=minimax_m3_mtp"]), cluster(2)
    jobs = timed_jobs(take_turns(plan.works, plan.arms))
    apart = [[Work(point.server, (point,))] for point in plan.points]
    apart += [[Work(check.server, (), (check,))] for check in plan.evals]
    bound, ours = lower_bound(jobs, nodes), finish_time(jobs, nodes)
    naive = finish_time(timed_jobs(apart, exclusive=True), nodes)
    print(f"The MTP grid on 2 B200 and 2 B300 nodes, simulated, with boots of {BOOT_S} s:")
    for name, seconds in {
        "lower bound": bound,
        f"packed, {len(plan.works)} boots": ours,
        f"exclusive nodes, {len(apart)} boots": naive,
    }.items():
        print(f"  {name:28} {seconds / 3600:5.2f} h  {seconds / bound:.3f} x the bound")
    return ours / bound <= MOST_OVER_BOUND


def speed():
    plan, nodes = make_plan(["+exp=minimax_m3_mtp", "repeats=82"]), cluster(64)
    runs = []
    for _ in range(3):
        began = time.perf_counter()
        finish_time(timed_jobs(take_turns(plan.works, plan.arms)), nodes)
        runs.append(time.perf_counter() - began)
    size = f"{len(plan.points):,} points of {len(plan.works):,} servers on {len(nodes)} nodes"
    print(f"Every placement of {size}: {median(runs):.2f} s (median of {len(runs)})")
    return median(runs) <= MOST_PLACING_S


if __name__ == "__main__":
    targets = {f"within {MOST_OVER_BOUND} x the bound": packing(), f"placed in {MOST_PLACING_S} s": speed()}
    missed = [target for target, met in targets.items() if not met]
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)
