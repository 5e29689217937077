"""Marks a report of a rehearsal, so that no table or chart of it can be taken for a measurement."""

from collections.abc import Sequence
from dataclasses import replace

from sweep.core.words import SIMULATED
from sweep.report.charts.chart import Chart
from sweep.report.document import Document, ReportSection, Table


def marked_document(document: Document, charts: Sequence[Chart] = ()) -> Document:
    """Each renderer starts with this. The charts are marked in place."""
    if not any(results.simulated for results in document.runs):
        return document
    for chart in charts:
        font = {"size": 44, "color": "rgba(201, 48, 44, 0.16)"}
        centre = {"xref": "paper", "yref": "paper", "x": 0.5, "y": 0.5}
        chart.layout["annotations"] = [{"text": "SIMULATED", "showarrow": False, "font": font, **centre}]
        chart.layout["title"]["text"] += SIMULATED
    return replace(
        document,
        title=document.title + SIMULATED.upper(),
        notice=(
            "Simulated.",
            "A stand-in server produced these results. No real model or hardware was measured.",
        ),
        mark=SIMULATED,
        commands_note="These loads have a rehearsal's few requests, not the plan's.",
        opening=list(map(_marked_section, document.opening)),
        sections=list(map(_marked_section, document.sections)),
    )


def _marked_section(section: ReportSection) -> ReportSection:
    return replace(section, tables=[_marked_table(table) for table in section.tables if table.header])


def _marked_table(table: Table) -> Table:
    return replace(table, header=[table.header[0] + SIMULATED, *table.header[1:]])
