"""Runs a plan to its tables and reports, and prints its results, its failures and where the files are."""

import shlex
import signal
import sys
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType

import pyarrow as pa

from sweep.analysis.best import objective
from sweep.analysis.limits import failures_among, rate_shortfall
from sweep.analysis.names import Names, commit_name, eval_name, joined, load_name, workload_name
from sweep.analysis.rows import distinct, failed, grouped
from sweep.analysis.statistics import Verdict
from sweep.analysis.validity import is_spoiled
from sweep.cli.explain import print_explanations
from sweep.cli.plan_text import summary
from sweep.cli.progress import Progress
from sweep.cli.status import printable
from sweep.cli.tables import table_lines
from sweep.cluster.recorder import RUNNER_LOG
from sweep.cluster.run import refuse_early, run
from sweep.columns import EvalRow, PointRow
from sweep.columns.bisection import Answer
from sweep.columns.tuning import TuningOutcome
from sweep.core.errors import Fault, RunnerBug, Status, UsageError
from sweep.core.redact import hide_text
from sweep.core.words import counted, marked
from sweep.plan.best_experiment import best_experiment
from sweep.plan.plan import Plan
from sweep.profiles.classes import rules_with
from sweep.report.bisection import Bisection
from sweep.report.commands import shell_line
from sweep.report.compare import gate_arms, has_rival_arms
from sweep.report.document import Numeric, Record, Table, note_of
from sweep.report.explanation import explanations
from sweep.report.formatting import JUDGED_NOTE, SEE_WARNINGS, figures, limits_label, status_label, warned
from sweep.report.profiled import subjects_of
from sweep.report.sections.changes import arm_titles, changes_section, subject_of, tally
from sweep.report.sections.fleet_size import fleet_lines
from sweep.report.sections.problems import progress_lines
from sweep.report.sections.ranking import best_lines, ranking_section, tuning_lines, winners_command
from sweep.report.write import judge_arms, profile_lines, write_reports
from sweep.store.directory import BEST_CONFIG_DIR, BEST_FILE, CannotSave, ResultsDirectory
from sweep.store.ledger import Ledger
from sweep.store.results import Results

_MAX_CAUSES = 10
_METRICS = (
    "output_throughput",
    "output_throughput_per_gpu",
    "output_throughput_per_user",
    "request_throughput",
    "median_ttft_ms",
    "median_tpot_ms",
)


def run_plan(plan: Plan) -> int:
    stop, bug = Stop(), None
    refuse_early(plan)
    _spare_arrow_pandas()
    try:
        with ResultsDirectory(plan.results_dir) as directory:
            ledger = Ledger(plan, directory)
            with Progress(ledger) as progress:
                progress.say(summary(plan))
                try:
                    run(ledger, progress)
                except KeyboardInterrupt:
                    stop.by = stop.by or signal.SIGINT
                except (UsageError, CannotSave):
                    raise
                except Exception as error:
                    bug = RunnerBug("the driver", error, traceback.format_exc())
                    directory.append_log(RUNNER_LOG, bug.traceback)
                if ledger.begun:  # `status` says "finished" only once the reports are there
                    ledger.publish(now=True)
                    write_reports(results := Results.open(plan.results_dir))
                    if results.run.tuning:
                        directory.save_best(_best_yaml(plan, results.run.tuning), plan.user_files)
                    directory.require_in_place()
            if ledger.begun:
                for line in closing_lines(results, ledger.superseded):
                    print(*map(printable, line.split("\n")), sep="\n")
                if plan.config.profile.seconds and (subjects := subjects_of(results, rules_with())):
                    print()
                    print_explanations(explanations(subjects))
                if results.run.tuning and results.run.tuning["winner"]:
                    print(f"Best recipe: {plan.results_dir / BEST_FILE}. Run it with: {_best_command(plan)}")
    except CannotSave as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    if bug:
        print(f"error: {bug}\nLog: {plan.results_dir / RUNNER_LOG}", file=sys.stderr)
        return 1
    if stop.by:
        print("Stopped. What had finished is saved, and the same command resumes.", file=sys.stderr)
        return 128 + stop.by
    if bisection := ledger.strategy.bisection(ledger.done):  # that some commits fail is what it finds out
        return int(bisection["answer"] in (Answer.UNCONFIRMED, Answer.NO_VERDICT, Answer.UNFINISHED))
    outcome = ledger.strategy.outcome(ledger.done)
    return int(_tuning_failed(ledger, outcome) if outcome else bool(ledger.failures()))


def _spare_arrow_pandas() -> None:
    """Arrow imports pandas, which is slow, to see whether its first list is a Series. It tries only once."""
    finders, sys.meta_path = sys.meta_path, []
    try:
        pa.array([])
    finally:
        sys.meta_path = finders


class Stop:
    """Makes SIGTERM, which schedulers send, stop a run as cleanly as Ctrl-C does."""

    def __init__(self) -> None:
        self.by: int | None = None
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for background jobs
        signal.signal(signal.SIGTERM, self._on_terminate)

    def _on_terminate(self, number: int, frame: FrameType | None) -> None:
        repeated, self.by = self.by, number
        interrupt = signal.getsignal(signal.SIGINT)  # asyncio's own, while a loop runs
        if callable(interrupt) and not repeated:
            interrupt(signal.SIGINT, frame)


def _best_yaml(plan: Plan, outcome: TuningOutcome) -> str | None:
    if not outcome["winner"]:
        return None
    what = "The best recipe that tuning found" + " so far" * (not outcome["finished"])
    what = marked(what, plan.config.simulated)
    experiment = best_experiment(plan, outcome["winner"]["recipe_id"])
    return f"# {what}. To run it:\n#   {_best_command(plan)}\n{experiment}"


def _best_command(plan: Plan) -> str:
    return f"python -m sweep --config-dir {shlex.quote(str(plan.results_dir / BEST_CONFIG_DIR))} +exp=best"


def _tuning_failed(ledger: Ledger, outcome: TuningOutcome) -> bool:
    """That some candidates do not work is what tuning finds out. It is a failure only if none does."""
    faults = {Status(row["status"]).fault for row in ledger.failures()}  # a row that is not valid has none
    return not outcome["winner"] or bool(faults - {Fault.RECIPE})


def closing_lines(results: Results, superseded: int = 0) -> Iterator[str]:
    directory, run = results.directory, results.run
    names = Names(results.points, results.evals, run.arms)
    simulated = ": simulated by a stand-in server, not measured" if results.simulated else ""
    yield f"\n{run.experiment}{simulated}"
    if run.bisection:
        yield from _bisection(results, names)
        return
    yield from tuning_lines(results, names)
    if command := winners_command(results):
        yield f"Its command:\n  {command}\n"
    if names.in_common:
        yield names.in_common
    yield from _commits([*results.points, *results.evals], names)
    yield from _points(results.points, run.limits, names)
    yield from table_lines(Table.of("", [_eval(row, names) for row in results.evals]))
    for table in ranking_section(results, names).tables:
        yield f"Within the limits, for {table.title}:"
        yield from table_lines(table)
    if not run.tuning:
        yield from best_lines(results, names)
    yield from fleet_lines(results, names)
    yield from _warnings(results.points, names)
    yield from _invalid(results.points, names)
    yield from _failures(results)
    yield from progress_lines(results)
    yield from profile_lines(results)
    if superseded:
        yield f"This run replaced {counted(superseded, 'earlier row')}, now in {directory / 'superseded'}."
    yield from _files(directory)
    is_only_profiled = results.profiled and not results.points
    if has_rival_arms(results) and not is_only_profiled:
        yield from _verdict(results, names)


def _verdict(results: Results, names: Names) -> Iterator[str]:
    """The report's verdicts, and then the answer of `compare`, unless a single repeat leaves it in doubt."""
    verdicts, titles = judge_arms(results), arm_titles(results.run.arms)
    yield ""
    for table in changes_section(verdicts, names, titles, paired=True).tables:
        if table.rows:
            yield marked(table.title, results.simulated)
            yield from table_lines(table)
    yield from tally(verdicts, titles)
    if Verdict.ONE_REPEAT in verdicts.all() and Verdict.DRIFTED not in verdicts.all():
        return
    gate = gate_arms(results)
    for finding in gate.findings[:_MAX_CAUSES]:
        yield f"{subject_of(finding, names)}: {hide_text(finding.reason)}"
    yield f"{marked('Verdict', results.simulated)}: {gate.answer}"


def _commits(rows: Sequence[PointRow | EvalRow], names: Names) -> list[str]:
    """The tables give only the start of each commit's hash."""
    return distinct(joined(names.arm(row), commit_name(row)) for row in rows if row["engine_commit"])


def _bisection(results: Results, names: Names) -> Iterator[str]:
    bisection = Bisection(results, names)
    answer, *evidence = bisection.lines()
    for table in bisection.history().tables:
        yield from table_lines(table)
    yield from _invalid(results.points, names)
    if not bisection.has_candidates:  # or else failures are part of the answer, and the history has them
        yield from _failures(results)
    yield from _files(results.directory)
    for caption, command in bisection.explaining().items():
        yield f"{caption}\n  {shell_line(command)}"
    yield from ("", *map(hide_text, evidence), answer)


def _files(directory: Path) -> Iterator[str]:
    yield f"Results: {directory / 'points.parquet'}"
    yield f"Reports: {directory / 'report.md'} and {directory / 'report.html'}"


def _warnings(points: Sequence[PointRow], names: Names) -> Iterator[str]:
    warned = [(warning, row) for row in points for warning in row["warnings"] or ()]
    for warning, pairs in grouped(warned, lambda item: item[0]).items():
        yield f"warning: {warning} ({_which([row for _, row in pairs], names)})"


def _invalid(points: Sequence[PointRow], names: Names) -> Iterator[str]:
    reasons = list(grouped(filter(is_spoiled, points), lambda row: row["invalid_reason"] or "").items())
    for reason, rows in reasons[:_MAX_CAUSES]:
        yield f"not valid: {hide_text(reason)} ({_which(rows, names)})"
    if others := sum(len(rows) for _, rows in reasons[_MAX_CAUSES:]):
        yield f"not valid: {counted(others, 'more point')}. The reports give each reason."


def _which(rows: Sequence[PointRow], names: Names) -> str:
    place = f"{names.boot(rows[0])}, {workload_name(rows[0])}, {load_name(rows[0])}"
    return f"{len(rows):,} points, such as {place}" if len(rows) > 1 else f"1 point: {place}"


def _failures(results: Results) -> Iterator[str]:
    rows: list[PointRow | EvalRow] = [*results.points, *results.evals]
    failures = failed(failures_among(rows))
    causes = Counter((row["status"], row["error"], row["log"]) for row in failures).most_common()
    for (status, error, log), times in causes[:_MAX_CAUSES]:
        yield f"{counted(times, 'row')} failed, {status}: {error}"
        if log:
            yield f"  Log: {results.directory / log}"
    if others := sum(times for _, times in causes[_MAX_CAUSES:]):
        yield f"{counted(others, 'more row')} failed. The reports give each cause."
    if causes:
        yield "docs/reference/statuses.md explains each status. If you fix the recipe, its rows run again."
        yield "To run the failed rows again as they are, add retry_failed=true.\n"


def _points(rows: Sequence[PointRow], limits: Mapping[str, float], names: Names) -> Iterator[str]:
    columns = figures(distinct([*_METRICS, objective(rows), *limits]), rows, limits)
    records: list[Record] = [
        {
            "server": names.boot(row),
            "workload": workload_name(row),
            "load": load_name(row),
            "status": status_label(row),
            **{figure.title: _number(figure.value([row]), ",.1f") for figure in columns},
            "within the limits": limits_label([row], limits),
            "note": note_of([rate_shortfall(row), SEE_WARNINGS if warned(row) else None]),
        }
        for row in rows
    ]
    yield from table_lines(Table.of("", records))
    if any(figure.is_judged for figure in columns):
        yield f"{JUDGED_NOTE}\n"


def _eval(row: EvalRow, names: Names) -> Record:
    return {
        "server": names.boot(row),
        "eval": eval_name(row),
        "status": row["status"],
        "score": _number(row["score"], ".3f"),
        "truncated": _number(row["truncated"] or None, ","),
        "alone against in a batch, nats": _number(row["own_divergence"], ".2g"),
        "failed requests, not scored": _number(row["failed"] or None, ","),
    }


def _number(number: float | None, style: str) -> Numeric | None:
    return None if number is None else Numeric(format(number, style))
