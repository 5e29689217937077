"""Turns a plan of one point into a plan that profiles it."""

from collections.abc import Sequence
from dataclasses import replace

from sweep.config.run import Config
from sweep.core.errors import UsageError
from sweep.model import Work
from sweep.model.ids import digest


def profiled(works: Sequence[Work], config: Config) -> tuple[Work, ...]:
    """The point gets a series of its own, so that it never replaces a row that was measured in earnest."""
    points, settings = [point for work in works for point in work.points], config.profile
    obstacles = {
        "the trace of a server at url= would stay on its machine": config.url,
        "the stand-in server has no profiler": config.simulated,
        "Dynamo's workers are not asked for profiles": any(work.server.router == "dynamo" for work in works),
        "a search or a tuning run has many points": config.tune.boots
        or any(point.search for point in points),
        f"loadgen={config.loadgen} does not say when its load begins": config.loadgen != "builtin",
    }
    if why := next((text for text, holds in obstacles.items() if holds), None):
        raise UsageError(f"profile.seconds cannot be used here, because {why}.")
    if len(points) != 1:
        raise UsageError(
            f"profile.seconds needs one point, and this plan has {len(points):,}. "
            "Narrow it with overrides such as concurrency=64, repeats=1 and +only.grid_row=NAME."
        )
    [point], tool = points, settings.tool
    members = tuple(replace(m, profiler=tool) if m.is_worker else m for m in point.server.own_members)
    server = replace(point.server, profiler=tool, own_members=members)
    load = replace(point.load, profile=(settings.after_s, settings.seconds or 0))
    point = replace(
        point, server=server, load=load, evals=(), series_id=digest(point.series_id, tool, point.arms)
    )
    return (Work(server, (point,)),)
