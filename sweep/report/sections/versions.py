"""Which software ran, and on which hardware."""

from sweep.analysis.names import arm_name
from sweep.analysis.rows import distinct, grouped
from sweep.columns import ServerRow
from sweep.core.status import Status
from sweep.report.document import Code, Record, ReportSection, Table
from sweep.store.results import Results


def versions_section(results: Results) -> ReportSection:
    rows: list[ServerRow] = [*results.points, *results.evals]
    # A server that never came up reported no versions.
    booted = {row["recipe_id"] for row in rows if row["status"] == Status.OK}
    rows = [row for row in rows if row["status"] == Status.OK or row["recipe_id"] not in booted]
    setups = grouped(rows, lambda row: tuple(_versions(row).items()))
    records = [
        {
            "Arm": ", ".join(distinct(map(arm_name, alike))) if len(results.run.arms) > 1 else None,
            **dict(versions),
            "Nodes": ", ".join(
                sorted(distinct(node for row in alike for node in (row["node"] or "").split(",")))
            ),
        }
        for versions, alike in setups.items()
    ]
    return ReportSection("Versions and hardware", tables=[Table.of("", records, about=list(setups.values()))])


def _versions(row: ServerRow) -> Record:
    def words(*parts: str | None) -> str:
        return " ".join(distinct(parts))

    return {
        "Model": words(row["model"], row["precision"]),
        "Engine": words(row["engine"], row["engine_version"]),
        "Build": Code(words(row["engine_build"])),
        "Runtime": row["runtime"],
        "From": Code(words(row["image"], *(row["requirements"] or ()), row["source"])),
        "Hardware": row["gpu_name"] or row["hardware"],
        "Driver": row["driver_version"],
        "inference-sweep": row["sweep_version"],
    }
