"""`stage`: downloads all that a plan needs into the cache folder, for nodes that share that folder."""

import os
import sys
from collections.abc import Iterator

from sweep.cluster.fleet import stored_pins
from sweep.core.errors import Failure, UsageError
from sweep.core.files import cache_dir
from sweep.model.point import AnyEval
from sweep.plan.plan import Plan
from sweep.runtimes.base import NoRoom
from sweep.runtimes.readiness import check_node
from sweep.runtimes.staging import distinct_needs, download_all


def stage_plan(plan: Plan) -> int:
    """One failed download does not stop the others."""
    servers, pins = distinct_needs(work.server for work in plan.works).values(), stored_pins(plan)
    for findings in check_node(servers, os.environ, pins).values():
        for finding in findings:
            if isinstance(finding, NoRoom):
                raise UsageError(f"{finding.what} {finding.remedy}")
    steps = [step for server in servers for step in download_all(server, os.environ, pins)]
    errors: dict[str, None] = {}
    for step in (*steps, *map(_fetch_questions, plan.distinct_evals)):
        try:
            for line in step:
                print(line, flush=True)
        except (Failure, UsageError, OSError) as error:
            errors[str(error)] = None
    for message in errors:
        print(f"error: {message}", file=sys.stderr)
    if not errors:
        print(f"Everything that {plan.experiment} needs is here. The cache folder is {cache_dir()}.")
    return 2 if errors else 0


def _fetch_questions(eval: AnyEval) -> Iterator[str]:
    eval.prepare()
    yield f"The questions of {eval.name} are here."
