"""How often `bisect` is right about 256 commits, and how many boots it takes. Every figure is simulated.

python -m tests.benchmarks.bisection [--runs N] [--first-seed N] [CASE...]
"""

import argparse
from statistics import median, quantiles

from tests.bisection.simulation import bisect, is_right, random_world

# Unless a case says otherwise: a 5% step, 1% noise, a tenth of the commits cannot boot, and one node.
CASES = {
    "usual": {},
    "no_step": {"steps": ()},
    "noisy": {"noise": 0.02},
    "wild_boots": {"wild": 0.05},
    "four_nodes": {"nodes": 4},
    "unequal_nodes": {"nodes": 4, "node_spread": 0.05},
    "unequal_nodes_no_step": {"nodes": 4, "node_spread": 0.05, "steps": ()},
    "two_steps": {"steps": (0.05, 0.05)},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", default=["usual", "no_step"], metavar="CASE", help=", ".join(CASES)
    )
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=2000)
    options = parser.parse_args()
    for name in options.cases:
        right, wrong, boots, turns = 0, 0, [], []
        for seed in range(options.first_seed, options.first_seed + options.runs):
            world = random_world(seed, **CASES[name])
            outcome, simulation = bisect(world)
            right += is_right(outcome, world)
            wrong += outcome["first_bad"] is not None and outcome["first_bad"] not in world.losses
            boots.append(len(simulation.booted))
            turns.append(simulation.turns)
        print(
            f"Simulated, {name}: right in {right} of {options.runs}, named a wrong commit in {wrong}; "
            f"boots: median {median(boots):g}, p90 {quantiles(boots, n=10)[-1]:.0f}; "
            f"as long as {median(turns):g} boots in a row",
            flush=True,
        )


if __name__ == "__main__":
    main()
