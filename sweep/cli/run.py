"""Runs a plan to its tables and reports."""

import shlex
import signal
import sys
import traceback
from types import FrameType

import pyarrow as pa

from sweep.cli.closing import closing_lines
from sweep.cli.plan_text import summary
from sweep.cli.progress import Progress
from sweep.cli.status import printable
from sweep.cluster.recorder import RUNNER_LOG
from sweep.cluster.run import refuse_early, run
from sweep.columns.tuning import TuningOutcome
from sweep.core.errors import Fault, RunnerBug, Status, UsageError
from sweep.core.words import marked
from sweep.plan.best_experiment import best_experiment
from sweep.plan.plan import Plan
from sweep.report.write import write_reports
from sweep.store.directory import BEST_CONFIG_DIR, BEST_FILE, CannotSave, ResultsDirectory
from sweep.store.ledger import Ledger
from sweep.store.results import Results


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
