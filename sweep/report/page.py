"""A `Document`, its charts and its points as one HTML file that works offline."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from sweep.analysis.names import Names
from sweep.analysis.statistics import Verdict
from sweep.report.charts.chart import Chart, Json
from sweep.report.charts.curves import Curves
from sweep.report.charts.during import during_points
from sweep.report.charts.sessions import hit_rate_charts, uncached_charts
from sweep.report.commands import script, shell_line
from sweep.report.document import Code, Document, Numeric, signed
from sweep.report.overlay import Published
from sweep.report.page_points import PagePoints
from sweep.report.simulated import marked
from sweep.store.results import Results

_TEMPLATES = Path(__file__).with_name("templates")
_SCRIPTS = ("points.js", "charts.js", "table.js", "panel.js", "filters.js")


def render_page(
    document: Document,
    results: Results,
    names: Names,
    own_charts: Mapping[str, list[Chart]],
    published: Sequence[Published],
) -> str:
    """`own_charts` has the "Changes" and the "Timeline", which one run and several draw differently."""
    points, curves = PagePoints(results, names), Curves(results, names)
    charts: dict[str, list[Chart]] = {
        "Changes": own_charts["Changes"],
        "Throughput": curves.throughput(published),
        "Prefix cache": hit_rate_charts(results, curves),
        "Latency": curves.against_load("median_ttft_ms", "median_tpot_ms"),
        "TTFT of each request": uncached_charts(results, curves),
        "Energy": curves.against_load("energy_per_output_token_j"),
        "Acceptance length": curves.against_load("acceptance_length"),
        "Timeline": own_charts["Timeline"],
    }
    drawn = [chart for group in charts.values() for chart in group]
    for chart in drawn:
        for trace in chart.traces:
            if "customdata" in trace:
                trace["customdata"] = [points.places[row_id] for row_id in trace["customdata"]]
    document = marked(document, drawn)
    during = {points.places[row_id]: found for row_id, found in during_points(results).items()}
    data: Json = points.data() | {
        "charts": list(map(vars, drawn)),
        "during": during,
        "mark": document.mark,
    }
    templates = Environment(loader=PackageLoader("sweep.report"), undefined=StrictUndefined, autoescape=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters |= {
        "script": script,
        "shell_line": shell_line,
        "signed": signed,
        "style": _style,
        "places": points.behind,
    }
    return templates.get_template("report.html.j2").render(
        document=document,
        table_notes=points.notes(),
        charts={title: group for title, group in charts.items() if group},
        data=data,
        stylesheet=(_TEMPLATES / "report.css").read_text(encoding="utf-8"),
        scripts=[_plotly_source(), *((_TEMPLATES / name).read_text(encoding="utf-8") for name in _SCRIPTS)],
    )


def _style(cell: str) -> str:
    if isinstance(cell, Verdict):
        return f"verdict {cell.name.lower()}"
    return "code" if isinstance(cell, Code) else "numeric" if isinstance(cell, Numeric) else ""


def _plotly_source() -> str:
    """Plotly's script. The package is not imported, as that takes longer than a small report does."""
    package = find_spec("plotly")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("The HTML report needs the plotly package.", name="plotly")
    return (Path(package.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
