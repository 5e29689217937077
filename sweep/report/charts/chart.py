"""What every chart shares."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

# The page replaces each of these names with its theme's colour, from report.css.
INK, MUTED, GRID, PANEL, CLOUD = "--ink", "--muted", "--grid", "--panel", "--cloud"
GOOD, BAD, WARY = "--good", "--bad", "--wary"
COLOURS = ["#3b76f0", "#ea7317", "#12a06f", "#a855f7", "#0e9fbf", "#e0457b", "#a98726", "#7686a0"]


@dataclass(frozen=True)
class Chart:
    """A trace's `customdata` names each point's row, so that filters and clicks can find it.

    Where a mark stands for several rows, the trace's `about` lists those of each mark, for the filters.
    The page fills `%{text}` in a `hovertemplate` with that point's name.
    """

    traces: list[Json]
    layout: Json
    wide: bool = False

    def leaving_out(self, what: str) -> "Chart":
        """Says under the title what the chart does not show, if there is anything."""
        if what:
            font = {"size": 11, "weight": 400, "color": WARY}
            self.layout["title"]["subtitle"] = {"text": plain(f"Not drawn: {what}"), "font": font}
        return self


def short(number: float | None) -> float | None:
    """More digits would only make the page larger."""
    return number and float(f"{number:.6g}")


def plain(*lines: str) -> str:
    """Escapes the lines of a label, because Plotly would read HTML tags in them."""
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def axis(title: str = "", **options: Any) -> Json:
    label = {"text": plain(title), "standoff": 8, "font": {"color": MUTED}}
    return {"title": label, "gridcolor": GRID, "zerolinecolor": CLOUD, "automargin": True, **options}


def ticks_among(count: int, wanted: Sequence[int], most: int) -> list[int]:
    """About `most` of the places up to `count`: the `wanted` ones, and evenly spaced others not near them."""
    wanted, gap = wanted[:most], (count - 1) / (most - 1)
    even = {round(gap * n) for n in range(most)}
    return sorted({*wanted, *(place for place in even if all(abs(place - one) > gap / 2 for one in wanted))})


def layout(title: str, x: Json, y: Json, *, height: int = 400, **options: Any) -> Json:
    font = {"size": 14, "weight": 600}
    return {
        "title": {"text": plain(title), "x": 0, "xanchor": "left", "pad": {"l": 16}, "font": font},
        "xaxis": x,
        "yaxis": y,
        "height": height,
        "margin": {"l": 60, "r": 16, "t": 48, "b": 48},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
        "paper_bgcolor": PANEL,
        "plot_bgcolor": PANEL,
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": PANEL, "align": "left", "font": {"color": INK}},
        "legend": {"font": {"size": 11}},
        **options,
    }
