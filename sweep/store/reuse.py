"""Whether a saved row can stand for a point or an eval. Each reason ends "Measuring it again, because"."""

from collections.abc import Collection

from sweep.analysis.limits import lacks_burst_figures
from sweep.analysis.validity import is_spoiled
from sweep.config.run import Config
from sweep.core.status import Fault, Status
from sweep.model import PlannedEval, Point
from sweep.store.files import Row


def why_not_the_servers(
    row: Row, item: Point | PlannedEval, builds: Collection[str], only_from: str | None
) -> str | None:
    """Why a row says nothing about this server. An older row may still do."""
    status = Status(row["status"])
    if only_from and row.get("boot_id") != only_from:
        return "the endpoint may have changed since"
    if status.fault and status.fault is not Fault.RECIPE:
        return f"{status} was a fault of the {status.fault.name.lower()}"
    if builds and row.get("engine_build") not in builds:
        return (
            f"the engine's build changed from {row.get('engine_build')} to {' or '.join(sorted(set(builds)))}"
        )
    if item.server.url and status is Status.PROBE_FAILED:  # a wrong key, say; no boot is at stake
        return "the endpoint refused the test request"
    return None


def why_measure_again(row: Row, config: Config) -> str | None:
    """Why this run wants a new row, though the saved one is the server's."""
    if config.retry_failed and row["status"] != Status.OK:
        return "retry_failed is set"
    if "point_id" not in row:
        return None
    if is_spoiled(row):
        return "the saved row is not valid"
    if lacks_burst_figures(row, config.limits):
        return "the saved row has no latencies without the opening burst"
    for name in (*config.limits, *config.verdict.metrics):
        if row.get(name) is None and row.get(name.replace("p95", "p90")) is not None:
            return f"the saved row has no {name}"
    return None
