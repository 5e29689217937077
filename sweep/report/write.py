"""Writes a run's two reports."""

from pathlib import Path

from sweep.errors import UsageError
from sweep.report.contents import describe_run
from sweep.report.markdown import render_markdown
from sweep.report.names import Names
from sweep.report.page import render_page
from sweep.report.verdicts import judge_arms
from sweep.store.files import write_text
from sweep.store.results import Results


def write_reports(results: Results) -> list[Path]:
    names = Names(results.points, results.evals)
    verdicts = judge_arms(results)
    document = describe_run(results, verdicts, names)
    reports = {
        results.directory / "report.md": render_markdown(document),
        results.directory / "report.html": render_page(document, results, verdicts, names),
    }
    for path, text in reports.items():
        try:
            write_text(path, text)
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror or error}.") from None
    return list(reports)
