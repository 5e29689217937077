"""A `Document`, its charts and its points as one HTML file that works offline."""

from importlib.util import find_spec
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from sweep.columns import PointRow
from sweep.metrics import metric_of, title_of
from sweep.redact import hide_text
from sweep.report.charts.chart import Chart, Json
from sweep.report.charts.curves import Curves
from sweep.report.charts.intervals import interval_charts
from sweep.report.charts.timeline import timeline_charts
from sweep.report.commands import script, server_command, shell_line
from sweep.report.document import Code, Document, Numeric
from sweep.report.formatting import HEADLINE, THIN_NOTE, any_thin, measured
from sweep.report.names import Names, arm_name, axis_values, load_name, workload_name
from sweep.report.rows import in_grid_order, status_label, succeeded
from sweep.report.statistics import Verdict
from sweep.report.verdicts import Verdicts
from sweep.status import Status
from sweep.store.results import Results

_TEMPLATES = Path(__file__).with_name("templates")


def render_page(document: Document, results: Results, verdicts: Verdicts, names: Names) -> str:
    points = in_grid_order(results.points)
    curves = Curves(results, names)
    charts: dict[str, list[Chart]] = {
        "Changes": interval_charts(verdicts, names),
        "Throughput": curves.throughput(),
        "Latency": curves.against_load("median_ttft_ms", "median_tpot_ms"),
        "Energy": curves.against_load("energy_per_output_token_j"),
        "Acceptance length": curves.against_load("acceptance_length"),
        "Timeline": timeline_charts(results, names),
    }
    drawn = [chart for group in charts.values() for chart in group]
    places = {row["row_id"]: place for place, row in enumerate(points)}  # far shorter than the ids
    for chart in drawn:
        for trace in chart.traces:
            if "customdata" in trace:
                trace["customdata"] = [places[row_id] for row_id in trace["customdata"]]
        if document.simulated:
            chart.mark_as_simulated()
    table = _point_table(points, results, names)
    templates = Environment(loader=PackageLoader("sweep.report"), undefined=StrictUndefined, autoescape=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters |= {"script": script, "shell_line": shell_line, "style": _style}
    return templates.get_template("report.html.j2").render(
        document=document,
        thin_note=THIN_NOTE if any(point["thin"] for point in table["points"]) else "",
        charts={title: group for title, group in charts.items() if group},
        data={"charts": list(map(vars, drawn)), "simulated": document.simulated, **table},
        stylesheet=(_TEMPLATES / "report.css").read_text(encoding="utf-8"),
        scripts=[_plotly_source(), (_TEMPLATES / "report.js").read_text(encoding="utf-8")],
    )


def _point_table(points: list[PointRow], results: Results, names: Names) -> Json:
    metrics = measured([*HEADLINE, *results.run.deciding_metrics, *results.run.limits], succeeded(points))
    servers: dict[tuple[str, ...], int] = {}  # many points share one long command
    axes = {name: f"Axis {name}" for name in names.axes}
    table = [
        {
            "labels": {
                "Workload": workload_name(row),
                "GPU type": row["hardware"] or "",
                "Server": names.server([row], gpu_type=False),
                **{title: axis_values(row).get(name, "") for name, title in axes.items()},
                "Arm": arm_name(row),
                "Load": load_name(row),
                "Repeat": str(row["repeat"]),
                "Status": status_label(row),
            },
            "values": [metric_of(row, name) if row["status"] == Status.OK else None for name in metrics],
            "thin": [place for place, name in enumerate(metrics) if any_thin([row], name)],
            "server": servers.setdefault(tuple(server_command(row)), len(servers)),
            "load": shell_line(row["load_command"] or []),
            "problems": hide_text("\n".join(filter(None, [row["error"], *(row["warnings"] or ())]))),
            "log": row["log"],
        }
        for row in points
    ]
    titles = list(map(title_of, metrics))
    return {
        "points": table,
        "metrics": titles,
        "axes": list(axes.values()),
        "servers": list(map(shell_line, servers)),
    }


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
