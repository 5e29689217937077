"""Writes the two reports, of one run or of several."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sweep.analysis.names import Names
from sweep.analysis.verdicts import Criteria, Verdicts, compare_arms
from sweep.core.errors import UsageError
from sweep.core.files import write_text
from sweep.report.charts.changes import history_charts, interval_charts
from sweep.report.charts.chart import Chart
from sweep.report.charts.timeline import timeline_charts
from sweep.report.contents import describe_run, describe_runs
from sweep.report.document import Document
from sweep.report.history import History, combined
from sweep.report.markdown import render_markdown
from sweep.report.overlay import Published, beside, overlay_line, overlay_section
from sweep.report.page import render_page
from sweep.store.results import Results
from sweep.store.runs import side_of


def write_reports(
    results: Results, out: Path | None = None, published: Sequence[Published] = ()
) -> list[Path]:
    names, verdicts = Names(results.points, results.evals, results.run.arms), judge_arms(results)
    document = describe_run(results, verdicts, names)
    charts = {"Changes": interval_charts(verdicts, names), "Timeline": timeline_charts(results, names)}
    return _write(out or results.directory, document, results, names, charts, published)


def judge_arms(results: Results) -> Verdicts:
    """A report has no threshold, so it gives no verdict on a single repeat."""
    criteria = Criteria(results.run.deciding_metrics, results.run.margin)
    return compare_arms(side_of(results, results.run.experiment), criteria).verdicts


def write_history(history: History, out: Path, published: Sequence[Published] = ()) -> list[Path]:
    everything = combined(history.runs)
    names = Names(everything.points, everything.evals)
    charts = {
        "Changes": history_charts(history, names),
        "Timeline": timeline_charts(history.runs[-1].results, names),
    }
    return _write(out, describe_runs(history, everything, names), everything, names, charts, published)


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
