"""A `Document`, its charts and its points as one HTML file that works offline."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from sweep.analysis.best import objective
from sweep.analysis.limits import rate_shortfall
from sweep.analysis.names import Names, arm_name, axis_values, load_name, workload_name
from sweep.analysis.rows import grouped, in_grid_order, run_of, succeeded
from sweep.analysis.statistics import Verdict
from sweep.analysis.validity import is_spoiled
from sweep.columns import PointRow, ServerRow
from sweep.columns.meaning import metric_of, title_of
from sweep.core.redact import hide_text
from sweep.report.charts.chart import Chart, Json
from sweep.report.charts.curves import Curves, hit_rate_charts, uncached_charts
from sweep.report.charts.timeline import during_points
from sweep.report.commands import script, shell_line, start_script
from sweep.report.document import Alert, Code, Document, Numeric, marked_document, note_of, signed
from sweep.report.formatting import (
    HEADLINE,
    JUDGED_NOTE,
    THIN_NOTE,
    any_thin,
    figures,
    limits_label,
    measured,
    share,
    status_label,
    troubles,
)
from sweep.report.long_context import long_context_charts
from sweep.report.overlay import Published
from sweep.report.sections.hardware import SHARES
from sweep.store.results import Results

_TEMPLATES = Path(__file__).with_name("templates")
_SCRIPTS = ("points.js", "search.js", "charts.js", "layout.js", "table.js", "panel.js", "filters.js")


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
        "Long context": long_context_charts(results, names),
        "Timeline": own_charts["Timeline"],
    }
    drawn = [chart for group in charts.values() for chart in group]
    for chart in drawn:
        for trace in chart.traces:
            if "customdata" in trace:
                trace["customdata"] = [points.places[row_id] for row_id in trace["customdata"]]
            if "about" in trace:
                trace["about"] = list(map(points.places_of, trace["about"]))
    document = marked_document(document, drawn)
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
        return "verdict worse" if cell is Verdict.CUT_OFF else f"verdict {cell.name.lower()}"
    return "code" if isinstance(cell, Code) else "numeric" if isinstance(cell, Numeric) else ""


def _plotly_source() -> str:
    """Plotly's script. The package is not imported, as that takes longer than a small report does."""
    package = find_spec("plotly")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("The HTML report needs the plotly package.", name="plotly")
    return (Path(package.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


class PagePoints:
    """The page knows each point by its place in a list, which is far shorter than its id."""

    def __init__(self, results: Results, names: Names) -> None:
        self._run, self._names = results.run, names
        self.rows = in_grid_order(results.points)
        self.places = {row["row_id"]: place for place, row in enumerate(self.rows)}
        self._by_server = grouped(self.rows, lambda row: (run_of(row), row["recipe_id"]))
        metrics = [*HEADLINE, objective(self.rows), *self._run.deciding_metrics, *self._run.limits]
        self._metrics = measured(metrics, succeeded(self.rows))
        self._figures = figures(self._metrics, self.rows, self._run.limits, with_burst=True)
        self._shares = measured(SHARES, succeeded(self.rows))

    def notes(self) -> list[str]:
        notes = [JUDGED_NOTE] if any(figure.is_judged for figure in self._figures) else []
        return [*notes, THIN_NOTE] if any_thin(self.rows, *self._metrics) else notes

    def behind(self, rows: Sequence[ServerRow]) -> str:
        return " ".join(map(str, self.places_of(rows)))

    def places_of(self, rows: Sequence[ServerRow]) -> list[int]:
        """The places of these points. An eval or a boot stands for the points of its server."""
        points: list[ServerRow] = []
        for row in rows:
            server = run_of(row), str(row.get("vouches_for") or row["recipe_id"])
            points += [row] if "point_id" in row else self._by_server.get(server, [])
        return sorted({self.places[row["row_id"]] for row in points})

    def data(self) -> Json:
        texts: dict[str, int] = {}
        line = cache(shell_line)
        by_boot = {(run_of(row), row["recipe_id"], row["boot_id"]): row for row in self.rows}
        scripts = {boot: start_script(row) for boot, row in by_boot.items()}

        def stored(*some: str) -> list[int]:
            return [texts.setdefault(text, len(texts)) for text in some]

        points = [
            {
                "labels": stored(*self._labels(row).values()),
                "arms": stored(*row["arms"]),
                "ids": stored(row["point_id"], row["cell_id"]),
                "values": [figure.text(succeeded([row])) for figure in self._figures]
                + [share(metric_of(row, name)) for name in self._shares],
                "troubles": stored(signed(Alert(note)) if (note := note_of(troubles([row]))) else ""),
                "panel": stored(
                    _problems(row),
                    scripts[run_of(row), row["recipe_id"], row["boot_id"]],
                    line(tuple(row["load_command"] or ())),
                    row["log"] or "",
                ),
            }
            for row in self.rows
        ]
        return {
            "rows": points,
            "texts": list(texts),
            "labels": list(self._labels(self.rows[0])) if self.rows else [],
            "metrics": [figure.title for figure in self._figures] + list(map(title_of, self._shares)),
        }

    def _labels(self, row: PointRow) -> dict[str, str]:
        return {
            "Run": run_of(row),
            "Workload": workload_name(row),
            "GPU type": row["hardware"] or "",
            "Server": self._names.server([row], without=["hardware"]),
            **{f"Axis {name}": axis_values(row).get(name, "") for name in self._names.axes},
            "Arm": arm_name(row),
            "Load": load_name(row),
            "Repeat": str(row["repeat"] + 1),  # as in the names of logs
            "Status": signed(status_label(row)),
            **({"Within the limits": answer} if (answer := limits_label([row], self._run.limits)) else {}),
            **({"Bound by": row["bound_by"] or ""} if self._shares else {}),
        }


def _problems(row: PointRow) -> str:
    invalid = f"Not valid: {row['invalid_reason']}" if is_spoiled(row) else None
    shortfall = f"{clause.capitalize()}." if (clause := rate_shortfall(row)) else None
    text = "\n".join(filter(None, [row["error"], invalid, shortfall, *(row["warnings"] or ())]))
    return text and hide_text(text)
