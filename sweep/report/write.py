"""Writes the two reports, of one run or of several."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sweep.analysis.names import Names
from sweep.errors import UsageError
from sweep.report.charts.chart import Chart
from sweep.report.charts.history import history_charts
from sweep.report.charts.intervals import interval_charts
from sweep.report.charts.timeline import timeline_charts
from sweep.report.contents import describe_run
from sweep.report.document import Document
from sweep.report.history.combined import combined, describe_runs
from sweep.report.history.trend import Trend
from sweep.report.markdown import render_markdown
from sweep.report.overlay import Published, beside, overlay_line, overlay_section
from sweep.report.page import render_page
from sweep.report.verdicts import judge_arms
from sweep.store.files import write_text
from sweep.store.results import Results


def write_reports(
    results: Results, out: Path | None = None, published: Sequence[Published] = ()
) -> list[Path]:
    names, verdicts = Names(results.points, results.evals, results.run.arms), judge_arms(results)
    document = describe_run(results, verdicts, names)
    charts = {"Changes": interval_charts(verdicts, names), "Timeline": timeline_charts(results, names)}
    return _write(out or results.directory, document, results, names, charts, published)


def write_history(trend: Trend, out: Path, published: Sequence[Published] = ()) -> list[Path]:
    """The trend's runs must be `labelled`."""
    everything = combined(trend.runs)
    names = Names(everything.points, everything.evals)
    charts = {
        "Changes": history_charts(trend, names),
        "Timeline": timeline_charts(trend.runs[-1].results, names),
    }
    return _write(out, describe_runs(trend, everything, names), everything, names, charts, published)


def _write(
    out: Path,
    document: Document,
    results: Results,
    names: Names,
    charts: dict[str, list[Chart]],
    published: Sequence[Published],
) -> list[Path]:
    if shown := published:
        shown = beside(published, results.points)
        summary = [*document.summary, overlay_line(published, shown)]
        document = replace(document, summary=summary, sections=[*document.sections, overlay_section(shown)])
    reports = {
        out / "report.md": render_markdown(document),
        out / "report.html": render_page(document, results, names, charts, shown),
    }
    for path, text in reports.items():
        try:
            write_text(path, text)
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror or error}.") from None
    return list(reports)
