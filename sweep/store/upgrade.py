"""The one place where a stored row gets what the release that wrote it did not know."""

from sweep.analysis.validity import validity_columns
from sweep.store.files import Row


def upgraded_point(row: Row) -> Row:
    if row.get("valid") is not None:
        return row
    flaws = []
    if row.get("client_saturated"):
        flaws.append("The load generator could not keep up, so the figures include its own delay.")
    if row.get("settled") is False and not row.get("request_rate"):
        flaws.append("The steady point ended before its throughput was known.")
    return row | validity_columns(row, flaws)
