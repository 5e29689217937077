"""A snapshot of a run in words, for the `status` command, the live panel and the progress lines."""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from sweep.core.errors import UsageError
from sweep.core.words import counted, marked, some
from sweep.store.live import INVALID, RunningServer, RunSnapshot, read_heartbeat

_ADVICE = {
    "stopped": "What had finished is saved, and the same command resumes.",
    "killed": "The driver ended with no warning. What had finished is saved, and the same command resumes.",
}


def status(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    """Shows the progress, the time left and the failures of a running or finished sweep."""
    parser.add_argument("results_dir", type=Path)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args(argv)
    directory = arguments.results_dir
    if not directory.is_dir():
        raise UsageError(f"There is no folder {directory}. A sweep makes its results_dir when it starts.")
    if not (run := read_heartbeat(directory)):
        from sweep.cluster.tracker import snapshot_of
        from sweep.store.results import Results

        run = snapshot_of(Results.open(directory))
    if arguments.json:
        print(msgspec.json.format(msgspec.json.encode(run)).decode())
    else:
        print(*map(printable, status_lines(run, directory)), sep="\n")
    return 0


def printable(line: str) -> str:
    """A server's words may hold line breaks or a terminal's control codes."""
    return "".join(character if character.isprintable() else " " for character in line)


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def counts_and_times(run: RunSnapshot) -> str:
    """For example: `2/24 servers, 9/122 points, 31 min 5 s so far, about 2 h 40 min left`."""
    tallies = {"servers": run.servers, "points": run.points, "evals": run.evals}
    parts = [f"{tally.done}/{tally.total} {noun}" for noun, tally in tallies.items() if tally and tally.total]
    if failed := sum(len(cause.rows) for cause in run.failures if cause.status != INVALID):
        parts.append(f"{failed:,} failed")
    if invalid := sum(len(cause.rows) for cause in run.failures if cause.status == INVALID):
        parts.append(f"{invalid:,} not valid")
    if run.elapsed_s is not None:
        parts.append(f"{clock(run.elapsed_s)} so far" if run.is_live else f"ran for {clock(run.elapsed_s)}")
    return ", ".join([*parts, _time_left(run)] if run.is_live else parts)


def server_line(server: RunningServer) -> str:
    gpus = f", GPUs {','.join(server.gpu_ids)}" if server.gpu_ids else ""
    place = f" on {server.node}{gpus}" if server.node else ""
    return f"{server.server}{place}: {_doing(server)}"


def progress_line(run: RunSnapshot) -> str:
    phases = Counter(server.phase for server in run.running)
    doing = ", ".join(f"{number} {phase}" for phase, number in phases.items())
    if len(run.running) == 1:
        doing = _doing(run.running[0])
    return f"Progress: {counts_and_times(run)} ({doing or run.state.replace('running', 'waiting')})"


def status_lines(run: RunSnapshot, directory: Path) -> Iterator[str]:
    driver = f" on {run.driver}" if run.driver and run.is_live else ""
    when = f" at {run.updated_at:%Y-%m-%d %H:%M:%S} UTC" if run.updated_at and not run.is_live else ""
    yield f"{marked(run.experiment, run.simulated)}: {run.state}{driver}{when}"
    yield counts_and_times(run)
    if run.message:
        yield f"Last message: {run.message}"
    if run.state in _ADVICE:
        yield _ADVICE[run.state]
    if run.running:
        yield from ("", "Running:" if run.is_live else "Running at the last heartbeat:")
    for server in run.running:
        yield f"  {server_line(server)}"
        yield from _log(directory, server.log)
    if run.failures:
        yield from ("", "Failed:")
    for cause in run.failures:
        rows = f"{counted(len(cause.rows), 'row')} ({some(cause.rows)})" if cause.rows else "tried again"
        yield f"  {cause.server}{f' on {cause.node}' if cause.node else ''}: {cause.status}, {rows}"
        yield f"    {cause.error}"
        yield from _log(directory, cause.log)


def _time_left(run: RunSnapshot) -> str:
    if run.seconds_left is None:
        return "time left not known yet"
    if run.may_grow and run.overdue_in_s != 0:
        return f"about {clock(run.seconds_left)} left, unless a verdict needs more repeats"
    if run.overdue_in_s != 0:
        return f"about {clock(run.seconds_left)} left"
    return f"at least {clock(run.seconds_left)} left" if run.seconds_left else "time left not known (overdue)"


def _doing(server: RunningServer) -> str:
    return " ".join(filter(None, [server.phase, server.current, f"for {clock(server.seconds)}"]))


def _log(directory: Path, log: str | None) -> list[str]:
    return [f"    Log: {directory / log}"] if log else []
