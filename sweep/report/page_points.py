"""The points as the page's script reads them. Texts that many points share are stored once."""

from collections.abc import Sequence
from functools import cache

from sweep.analysis.names import Names, arm_name, axis_values, load_name, workload_name
from sweep.analysis.rows import grouped, in_grid_order, run_of, status_label, succeeded
from sweep.columns import PointRow, ServerRow
from sweep.metrics import metric_of, title_of
from sweep.redact import hide_text
from sweep.report.charts.chart import Json, short
from sweep.report.commands import server_command, shell_line
from sweep.report.formatting import HEADLINE, any_thin, measured
from sweep.status import Status
from sweep.store.results import Results


class PagePoints:
    """The page knows each point by its place in a list, which is far shorter than its id."""

    def __init__(self, results: Results, names: Names) -> None:
        self._run, self._names = results.run, names
        self.rows = in_grid_order(results.points)
        self.places = {row["row_id"]: place for place, row in enumerate(self.rows)}
        self._by_server = grouped(self.rows, lambda row: (run_of(row), row["recipe_id"]))

    def behind(self, rows: Sequence[ServerRow]) -> str:
        """The places of these points. An eval or a boot stands for the points of its server."""
        points: list[ServerRow] = []
        for row in rows:
            server = run_of(row), str(row.get("vouches_for") or row["recipe_id"])
            points += [row] if "point_id" in row else self._by_server.get(server, [])
        return " ".join(map(str, sorted({self.places[row["row_id"]] for row in points})))

    def data(self) -> Json:
        metrics = measured([*HEADLINE, *self._run.deciding_metrics, *self._run.limits], succeeded(self.rows))
        texts: dict[str, int] = {}
        line = cache(shell_line)

        def stored(*some: str) -> list[int]:
            return [texts.setdefault(text, len(texts)) for text in some]

        points = [
            {
                "labels": stored(*self._labels(row).values()),
                "arms": stored(*row["arms"]),
                "values": [
                    short(metric_of(row, name)) if row["status"] == Status.OK else None for name in metrics
                ],
                "thin": [place for place, name in enumerate(metrics) if any_thin([row], name)],
                "panel": stored(
                    _problems(row),
                    line(tuple(server_command(row))),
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
            "metrics": list(map(title_of, metrics)),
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
            "Repeat": str(row["repeat"]),
            "Status": status_label(row),
        }


def _problems(row: PointRow) -> str:
    text = "\n".join(filter(None, [row["error"], *(row["warnings"] or ())]))
    return text and hide_text(text)
