"""How often `trend` is right about simulated histories: python -m tests.benchmarks.trend [HISTORIES]"""

import sys

import numpy as np

from tests.report.histories import share_of_drifts_found, share_right

CONDITIONS = {
    "1% noise at each point": {},
    "a tenth of the values missing": {"missing": 0.1},
    "1% noise that a night's points share, and 0.3% of their own": {"noise": 0.003, "night_noise": 0.01},
    "1% noise, but 4% at five other points": {"noise": np.array([0.01] * 15 + [0.04] * 5)},
    "1% noise, and only 10 nights": {"nights": 10},
}

if __name__ == "__main__":
    histories = int(sys.argv[1]) if sys.argv[1:] else 1000
    for name, condition in CONDITIONS.items():
        named = share_right(histories, 0.05, **condition)
        flagged = share_right(histories, 0.1, at=condition.get("nights", 30) - 1, **condition)
        false = 1 - share_right(histories, **condition)
        print(
            f"{name}: 5% step named {named:.1%}, last night flagged {flagged:.1%}, false alarms {false:.1%}"
        )
    for loss in (0.05, 0.1):
        found, whole = share_of_drifts_found(histories, loss)
        print(f"a drift of {loss:.0%} in all: found {found:.1%}, as one drift with its total {whole:.1%}")
