"""What `eval=drift` and 200 GSM8K questions say of SmolLM2 on a real engine, with and without faults.

    python -m tests.benchmarks.drift DIR --engine vllm --python PYTHON --checkpoint FOLDER [--fault NAME]
    python -m tests.benchmarks.drift DIR

The first form boots one server and adds its answers to DIR. The second judges all that DIR holds.
"""

import argparse
import json
import time
from itertools import combinations, product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from sweep.analysis.divergence import MAX_DRIFT, drift_of
from sweep.analysis.statistics import mcnemar
from sweep.evals.client import EvalClient
from sweep.evals.drift import Drift
from sweep.evals.gsm8k import Gsm8k
from tests.benchmarks.planted_faults import FAULTS, FLAGS, serving
from tests.reference import REFERENCE


def measure(out, engine, python, checkpoint, fault, batches, questions, gsm8k, flags=()):
    evals = [Drift(name="drift", questions=questions, concurrency=users) for users in batches]
    if gsm8k:
        data = str(REFERENCE / "gsm8k")
        evals.append(Gsm8k(name="gsm8k", protocol="sglang", questions=200, concurrency=128, data=data))
    out.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory() as folder,
        serving(engine, python, checkpoint, Path(folder), fault, flags) as target,
    ):
        for each in evals:
            start = time.monotonic()
            grade = each.grade(each.prepare(), EvalClient(target, 2048, 300))
            saved = {"engine": engine, "fault": fault, "flags": flags, "seconds": time.monotonic() - start}
            saved |= each.columns() | grade.columns
            print(saved, flush=True)
            (out / f"{time.time_ns()}.json").write_text(json.dumps(saved | {"answers": grade.answers}))


def judge(out):
    rows = [json.loads(path.read_text()) for path in sorted(out.glob("*.json"))]
    unchanged = {}
    for engine in FLAGS:
        own = [row for row in rows if (row["engine"], row["eval"]) == (engine, "drift")]
        unchanged[engine] = [row for row in own if not (row["fault"] or row["flags"])]
        if len(unchanged[engine]) < 2:
            continue
        print(f"{engine}: a run took {median(row['seconds'] for row in own):.0f} s")
        summarize("unchanged", combinations(unchanged[engine], 2))
        for row in (row for row in own if row["fault"] or row["flags"]):
            summarize(row["fault"] or row["flags"], ((baseline, row) for baseline in unchanged[engine]))
    if all(unchanged.values()):
        summarize("vllm against sglang", product(*unchanged.values()))
    scored = {row["fault"]: row for row in rows if row["eval"] == "gsm8k"}
    for fault, row in scored.items():
        marks = [
            (a["correct"], b["correct"]) for a, b in zip(scored[None]["answers"], row["answers"], strict=True)
        ]
        p_value = mcnemar(marks.count((True, False)), marks.count((False, True)))
        print(f"GSM8K, {fault}: {row['correct']} right, p = {p_value:.2g}, in {row['seconds']:.0f} s")


def summarize(title, pairs):
    drifts = [drift_of(before["answers"], after["answers"], MAX_DRIFT) for before, after in pairs]
    sizes, limits = [drift.size for drift in drifts], [drift.limit for drift in drifts]
    failed = sum(bool(drift.paths_beyond_limit) for drift in drifts)
    print(f"  {title}: {failed} of {len(drifts)} drifted. Worst path: {min(sizes):.2g} to {max(sizes):.2g},")
    print(f"    and the limit was {min(limits):.2g} to {max(limits):.2g}. In the first comparison:")
    for path, found in drifts[0].whole.paths.items():
        print(f"    {path}: {found.mean:.2g} over {len(found.places)}, {found.top_changes:.1%} of top tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("--engine", choices=FLAGS)
    parser.add_argument("--python", help="the engine's own")
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--fault", choices=FAULTS)
    parser.add_argument("--batches", type=int, nargs="+", default=[24], help="drift runs once at each")
    parser.add_argument("--questions", type=int, default=24)
    parser.add_argument("--flags", nargs=argparse.REMAINDER, default=[], help="more for the engine")
    parser.add_argument("--gsm8k", action="store_true")
    given = parser.parse_args()
    if given.engine:
        measure(**vars(given))
    else:
        judge(given.out)
