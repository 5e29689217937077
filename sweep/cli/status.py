"""The `status` command: what a sweep is doing, or how it ended. It only reads."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import msgspec

from sweep.analysis.names import Names
from sweep.cli.status_failures import failure_causes
from sweep.cli.status_text import printable, status_lines
from sweep.core.errors import UsageError
from sweep.store.live import RunSnapshot, Tally, read_heartbeat


def status(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m sweep status",
        description="Shows the progress, the time left and the failures of a running or finished sweep.",
        allow_abbrev=False,
    )
    parser.add_argument("results_dir", type=Path)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args(argv)
    directory = arguments.results_dir
    if not directory.is_dir():
        raise UsageError(f"There is no folder {directory}. A sweep makes its results_dir when it starts.")
    run = read_heartbeat(directory) or _from_tables(directory)
    if arguments.json:
        print(msgspec.json.format(msgspec.json.encode(run)).decode())
    else:
        print(*map(printable, status_lines(run, directory)), sep="\n")
    return 0


def _from_tables(directory: Path) -> RunSnapshot:
    """For a folder that was written by an earlier release, or copied without its hidden files."""
    from sweep.analysis.failures import failures_among
    from sweep.store.results import Results

    results = Results.open(directory)
    run, rows = results.run, [*results.points, *results.evals]
    # A search counts as one point, however many steps it took.
    points = len({(r["series_id"], r["server_id"]) if r["search"] else r["row_id"] for r in results.points})
    return RunSnapshot(
        experiment=run.experiment,
        simulated=any(row["simulated"] for row in rows),
        state="stopped" if run.unfinished_points or run.unfinished_checks else "finished",
        updated_at=max(filter(None, (row["finished_at"] for row in (*rows, *results.boots))), default=None),
        points=Tally(points, points + run.unfinished_points),
        evals=Tally(len(results.evals), len(results.evals) + run.unfinished_checks),
        failures=failure_causes(
            failures_among(rows, run.limits), Names(results.points, results.evals, run.arms)
        ),
    )
