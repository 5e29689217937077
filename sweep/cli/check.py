"""`check`: prints every problem that a run would meet, with its remedy."""

from collections import defaultdict

from sweep.cli.plan_text import summary
from sweep.cluster.check import HERE, check
from sweep.core.words import counted, some
from sweep.plan.plan import Plan
from sweep.runtimes.base import Caution, Download, Finding, Problem, Unchecked

_HEADINGS = {
    Problem: "Problems:",
    Caution: "Warnings:",
    Download: "Still to download:",
    Unchecked: "Not checked:",
}


def check_plan(plan: Plan) -> int:
    print(summary(plan), flush=True)
    nodes: dict[Finding, list[str]] = defaultdict(list)
    for node, finding in check(plan):
        if node not in nodes[finding]:
            nodes[finding].append(node)
    for kind, heading in _HEADINGS.items():
        if lines := [_line(finding, names) for finding, names in nodes.items() if isinstance(finding, kind)]:
            print("", heading, *lines, sep="\n")
    problems = sum(isinstance(finding, Problem) for finding in nodes)
    print(f"\nFound {counted(problems, 'problem')}." if problems else "\nFound no problem.")
    return 2 if problems else 0


def _line(finding: Finding, nodes: list[str]) -> str:
    start = "- " if nodes == [HERE] else f"- On {some(nodes, most=4)}: "
    match finding:
        case Problem(what, remedy):
            return f"{start}{what}\n  {remedy}".rstrip()
        case Download(name, folder, size):
            return f"{start}{name}{f', {size / 1e9:,.2f} GB,' if size else ''} into {folder}"
    return start + finding.what
