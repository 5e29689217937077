"""Prints what a run's profiles show."""

import json
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from sweep.cli.status import printable
from sweep.cli.tables import table_lines
from sweep.profiles.classes import rules_with
from sweep.report.document import signed
from sweep.report.explanation import Explanation, explanations, explanations_json
from sweep.report.profiled import subjects_at


def explain(parser: ArgumentParser, argv: Sequence[str]) -> int:
    """Says where a profiled step's time goes, or why two arms or runs differ (docs/slow-points.md)."""
    parser.add_argument("dir_a", type=Path, help="a run with profile.seconds, a folder of traces, or a trace")
    parser.add_argument("dir_b", type=Path, nargs="?", help="another, to explain against the first")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    parser.add_argument("--kernels", type=Path, metavar="FILE", help="your own rules for classing kernels")
    arguments = parser.parse_intermixed_args(argv)
    found = explanations(subjects_at(arguments.dir_a, arguments.dir_b, rules_with(arguments.kernels)))
    if arguments.json:
        print(json.dumps(explanations_json(found)))
    else:
        print_explanations(found)
    return int(not found[0].phases)


def print_explanations(found: Sequence[Explanation]) -> None:
    lines = []
    for each in found:
        lines += [*([each.title] if len(found) > 1 else []), signed(each.answer), ""]
        for table in each.tables:
            if table.rows:
                lines += [f"{table.title}:", *table_lines(table)]
        lines += [*map(signed, each.notes), ""]
    print("\n".join(map(printable, lines)).rstrip())
