"""Finds the runs from which `plan` can estimate a cost, without the slow imports that reading them needs."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sweep.plan.plan import Plan

_MAX_RUNS = 10


def cost_lines(plan: Plan) -> Iterator[str]:
    if directories := _runs_of_its_models(plan):
        from sweep.cli.gpu_hours import describe_cost

        yield from describe_cost(plan, directories)


def _runs_of_its_models(plan: Plan) -> list[Path]:
    """The plan's own results directory, and the newest of those beside it."""
    models, found = {work.server.model.encode() for work in plan.works}, {}
    for boots in plan.results_dir.parent.glob("*/boots.parquet"):
        with suppress(OSError):
            config = boots.with_name("config.yaml").read_bytes()
            if any(model in config for model in models):
                found[boots.parent] = boots.parent == plan.results_dir, boots.stat().st_mtime
    return sorted(found, key=found.__getitem__)[-_MAX_RUNS:]
