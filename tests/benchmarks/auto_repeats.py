"""The simulated boots and errors of `repeats=auto`: python -m tests.benchmarks.auto_repeats [RUNS]"""

import sys
from statistics import fmean, median

from tests.report.pairs import simulate

CONDITIONS = [  # the change at one point, the points, and the noise
    (0, 1, 0.01),
    (0.1, 1, 0.01),
    (-0.1, 1, 0.01),
    (-0.06, 1, 0.01),
    (-0.03, 1, 0.01),
    (0, 5, 0.01),
    (-0.1, 5, 0.01),
    (0, 1, 0.03),
]

if __name__ == "__main__":
    runs = int(sys.argv[1]) if sys.argv[1:] else 1000
    for seed, (change, points, noise) in enumerate(CONDITIONS):
        outcomes = list(simulate(runs, change, points, noise, seed))
        boots = [each.boots for each in outcomes]
        print(
            f"change {change:+.0%}, points {points}, noise {noise:.0%}: "
            f"median {median(boots):g} boots, mean {fmean(boots):.1f}, "
            f"found {fmean(each.found for each in outcomes):.1%}, "
            f"false verdicts {fmean(each.is_false for each in outcomes):.1%}, "
            f"fails the gate {fmean(not each.passes for each in outcomes):.1%} (simulated)",
            flush=True,
        )
