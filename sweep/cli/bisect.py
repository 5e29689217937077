"""Runs a bisection for a script: its answer is one JSON object, and all else goes to standard error."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from sweep.analysis.names import Names
from sweep.plan.plan import Plan
from sweep.report.bisection import Bisection
from sweep.store.results import Results

_STDOUT, _STDERR = 1, 2


@contextmanager
def output_on_stderr() -> Iterator[None]:
    """That of child processes too, such as the heartbeat."""
    sys.stdout.flush()
    kept = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, _STDOUT)
        os.close(kept)


def print_json(plan: Plan) -> None:
    """A run that was stopped before it saved anything has no answer."""
    if not (plan.results_dir / "points.parquet").exists():
        return
    results = Results.open(plan.results_dir)
    if results.run.bisection:
        print(json.dumps(Bisection(results, Names(results.points, results.evals)).json()))
