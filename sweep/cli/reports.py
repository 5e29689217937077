"""The commands that read finished runs. Each one's docstring is its help."""

import json
import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sweep.columns.meaning import METRIC_NAMES
from sweep.core.errors import UsageError, suggest
from sweep.report import compare as comparing
from sweep.report import export as exporting
from sweep.report.compare import ACROSS
from sweep.report.history import names_over, read_history, trend_json
from sweep.report.markdown import render_markdown
from sweep.report.overlay import read_published
from sweep.report.write import describe_trend, write_history, write_reports
from sweep.store.results import Results
from sweep.store.runs import find_runs

_RUNS = "a run, a folder of runs or a glob"
_COMBINED = Path("combined_report")


def report(parser: ArgumentParser, argv: Sequence[str]) -> int:
    """Writes report.md and report.html for one run or for several, from the tables alone."""
    parser.add_argument(
        "paths", nargs="+", metavar="DIR", help=f"{_RUNS}, or InferenceX's results as FILE.json"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help=f"by default the run's own, or {_COMBINED}")
    arguments = parser.parse_intermixed_args(argv)
    files = [text for text in arguments.paths if text.lower().endswith(".json") and not Path(text).is_dir()]
    if not (folders := [text for text in arguments.paths if text not in files]):
        raise UsageError("InferenceX's results are drawn beside a run, so give a results directory too.")
    published = [one for text in files for one in read_published(Path(text))]
    found = find_runs(folders)
    if len(found.directories) > 1 or found.notes:
        written = write_history(read_history(found), arguments.out or _COMBINED, published)
    else:
        written = write_reports(Results.open(*found.directories.values()), arguments.out, published)
    print(*written, sep="\n")
    return 0


def compare(parser: ArgumentParser, argv: Sequence[str]) -> int:
    """Compares the arms of one run, or two runs, and prints Markdown."""
    parser.add_argument("dir_a", type=Path, help="a run with arms, or the baseline of two runs")
    parser.add_argument("dir_b", type=Path, nargs="?", help="the run to judge against the first")
    parser.add_argument(
        "--across", action="append", default=[], metavar="COLUMN", help=f"what differs: {', '.join(ACROSS)}"
    )
    _add_gate(parser, "exit 1 unless each later arm is as good as the first, or B as good as A")
    arguments = parser.parse_intermixed_args(argv)
    metrics = _chosen(arguments.metrics, METRIC_NAMES, "metric")
    across = _chosen(arguments.across, ACROSS, "column to compare across named")
    a = Results.open(arguments.dir_a).with_max_drift(arguments.max_drift)
    if arguments.dir_b:
        b = Results.open(arguments.dir_b).with_max_drift(arguments.max_drift)
        comparison = comparing.compare(a, b, metrics, arguments.margin, across)
    elif across:
        raise UsageError("--across needs two folders. If one run holds both sides, give its folder twice.")
    elif comparing.has_rival_arms(a):
        comparison = comparing.gate_arms(a, metrics, arguments.margin)
    else:
        raise UsageError(f"{a.directory} has no arms with different servers. Give a second run to judge.")
    print(json.dumps(comparison.as_json()) if arguments.json else comparison.markdown)
    return int(comparison.regressed and arguments.fail_on_regression)


def trend(parser: ArgumentParser, argv: Sequence[str]) -> int:
    """Orders runs by when they ran, and finds the first at which something changed. Prints Markdown."""
    parser.add_argument("paths", nargs="+", metavar="DIR", help=_RUNS)
    parser.add_argument("--out", type=Path, metavar="DIR", help="also write the report there, with its chart")
    _add_gate(parser, "exit 1 unless the newest run is as good as the earlier ones")
    arguments = parser.parse_intermixed_args(argv)
    metrics = _chosen(arguments.metrics, METRIC_NAMES, "metric")
    history = read_history(find_runs(arguments.paths), metrics, arguments.margin, arguments.max_drift)
    if absent := set(metrics) - {track.metric for track in history.trend.tracks}:
        raise UsageError(f"No point of these runs has a value of {', '.join(sorted(absent))}.")
    if arguments.out:
        write_history(history, arguments.out)
    names = names_over(history.runs)
    if arguments.json:
        print(json.dumps(trend_json(history, names)))
    else:
        print(render_markdown(describe_trend(history, names)))
    return int(bool(history.findings) and arguments.fail_on_regression)


def export(parser: ArgumentParser, argv: Sequence[str]) -> int:
    """Writes a run's points in another format, or its winner as an override of its published recipe."""
    parser.add_argument("results_dir", type=Path)
    parser.add_argument("--format", required=True, choices=["arrow", "csv", "inferencex", "vllm-recipe"])
    parser.add_argument("--out", type=Path, help="the file to write; without it, a vllm-recipe is printed")
    parser.add_argument("--arm", help="the arm to export as InferenceX's results; by default the baseline")
    parser.add_argument(
        "--recipes", metavar="URL_OR_DIR", help="compare a vllm-recipe with the recipes that are there now"
    )
    arguments = parser.parse_args(argv)
    if arguments.format == "vllm-recipe":
        return _export_override(arguments)
    if arguments.recipes:
        raise UsageError("--recipes is for the vllm-recipe format.")
    if not arguments.out:
        parser.error(f"the {arguments.format} format needs --out")
    print(
        exporting.export(Results.open(arguments.results_dir), arguments.format, arguments.out, arguments.arm)
    )
    return 0


def _export_override(arguments: Namespace) -> int:
    from sweep.recipes.override import vllm_override  # it reads configs, which the other commands need not

    if arguments.arm:
        raise UsageError(
            "--arm is for the inferencex format. A vllm-recipe is of the best server of all arms."
        )
    results = Results.open(arguments.results_dir)
    text = vllm_override(results, arguments.recipes)

    def write(path: Path) -> str:
        path.write_text(text, encoding="utf-8")
        return "the winner's difference from its published recipe"

    print(exporting.save(results, arguments.out, write) if arguments.out else text.rstrip())
    return 0


def _add_gate(parser: ArgumentParser, failing: str) -> None:
    parser.add_argument("--fail-on-regression", action="store_true", help=failing)
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    parser.add_argument(
        "--metrics", action="append", default=[], metavar="NAME[,NAME]", help="the metrics to judge"
    )
    parser.add_argument(
        "--margin", type=_fraction, help="the largest change to tolerate, such as 0.03 or 3%%"
    )
    parser.add_argument("--max-drift", type=_nats, metavar="NATS", help="the largest drift to tolerate")


def _chosen(lists: Sequence[str], known: Sequence[str], noun: str) -> list[str]:
    chosen = [name.strip() for names in lists for name in names.strip("[]").split(",")]
    for name in chosen:
        if name not in known:
            raise UsageError(f"There is no {noun} '{name}'. {suggest(name, known)}")
    return chosen


def _nats(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"'{text}' is not a number of nats, such as 0.05")


def _fraction(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (number := float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)) < 1:
            return number
    raise ArgumentTypeError(f"'{text}' is not a fraction below 1, such as 0.03, or a percentage")
