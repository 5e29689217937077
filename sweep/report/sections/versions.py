"""What ran, and on what."""

from sweep.report.document import Code, Section, Table
from sweep.report.names import arm_name
from sweep.report.rows import distinct, grouped
from sweep.store.files import Row
from sweep.store.results import Results


def versions_section(results: Results) -> Section:
    rows = [*results.points, *results.evals]
    # A server that never came up reported no versions.
    booted = {row["recipe_id"] for row in rows if row["status"] == "ok"}
    rows = [row for row in rows if row["status"] == "ok" or row["recipe_id"] not in booted]
    records = [
        {
            "Arm": ", ".join(distinct(map(arm_name, alike))) if len(results.run.arms) > 1 else None,
            **dict(versions),
            "Nodes": ", ".join(sorted(distinct(row["node"] for row in alike))),
        }
        for versions, alike in grouped(rows, lambda row: tuple(_versions(row).items())).items()
    ]
    return Section("Versions and hardware", tables=[Table.of("", records)])


def _versions(row: Row) -> dict[str, str | None]:
    def words(*columns: str) -> str:
        return " ".join(distinct(row[column] for column in columns))

    return {
        "Model": words("model", "precision"),
        "Engine": words("engine", "engine_version"),
        "Build": Code(words("engine_build")),
        "Runtime": row["runtime"],
        "From": Code(" ".join(distinct([row["image"], *(row["requirements"] or ()), row["source"]]))),
        "Hardware": row["gpu_name"] or row["hardware"],
        "Driver": row["driver_version"],
        "inference-sweep": row["sweep_version"],
    }
