"""`stage`: downloads all that a plan needs into the cache folder, for nodes that share that folder."""

import os
import sys
from collections.abc import Iterator

from sweep.cluster.commits import kernels_for
from sweep.cluster.fleet import stored_pins
from sweep.cluster.kernels import Kernels
from sweep.core.errors import Failure, UsageError
from sweep.core.files import cache_dir
from sweep.measure.harness import Installation, is_harness
from sweep.model import Server
from sweep.model.point import AnyEval
from sweep.plan.plan import Plan
from sweep.runtimes import cached_runtime
from sweep.runtimes.base import NoRoom, own_architecture
from sweep.runtimes.readiness import check_node
from sweep.runtimes.source import find_engine
from sweep.runtimes.staging import Pins, distinct_needs, download_all


def stage_plan(plan: Plan) -> int:
    """One failed download does not stop the others."""
    booted = (work.server for work in plan.works if not work.server.url)
    servers, pins = distinct_needs(booted).values(), stored_pins(plan)
    for findings in check_node(servers, os.environ, pins).values():
        for finding in findings:
            if isinstance(finding, NoRoom):
                raise UsageError(f"{finding.what} {finding.remedy}")
    commits = [server for server in servers if server.runtime.commit and not server.simulated]
    plain = distinct_needs(server.without_commit() if server in commits else server for server in servers)
    steps = [step for server in plain.values() for step in download_all(server, os.environ, pins)]
    kernels = kernels_for(plan)
    steps += [_fetch_commit(server, kernels, pins) for server in commits]
    for repository in plan.refs.repositories:
        repository.mark_staged()
    errors: dict[str, None] = {}
    for step in (*steps, *(_fetch_questions(each, plan) for each in plan.distinct_evals)):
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


def _fetch_commit(server: Server, kernels: Kernels, pins: Pins) -> Iterator[str]:
    """Planning has fetched the commit. Whether it needs a wheel too depends on the installed engine."""
    base, commit = server.without_commit(), server.runtime.commit
    can_run_here = server.cpu_architecture in (None, own_architecture())
    installed = cached_runtime(base, os.environ, pins.image_of(base)) if can_run_here else None
    if not installed:
        yield f"{commit} is here. Its engine cannot start on this machine, so the run will check its kernels."
        return
    parcel = yield from kernels.parcel(server, find_engine(base, installed, os.environ))
    yield f"{commit} is here. It runs on the compiled files of {parcel.kernels}."


def _fetch_questions(eval: AnyEval, plan: Plan) -> Iterator[str]:
    eval.prepare()
    if is_harness(eval):
        yield from Installation(eval, os.environ).stage(plan.timeouts.stall_s)
    yield f"The questions of {eval.name} are here."
