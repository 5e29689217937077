"""How much of the change in a step's time each kind of work accounts for."""

from collections.abc import Mapping

from sweep.report.charts.chart import BAD, GOOD, Chart, Json, axis, layout, plain, short

_ROW_HEIGHT = 28


def causes_chart(title: str, changes_ms: Mapping[str, float]) -> Chart:
    traces = [
        _bars("slower", BAD, {part: ms for part, ms in changes_ms.items() if ms > 0}),
        _bars("faster", GOOD, {part: ms for part, ms in changes_ms.items() if ms <= 0}),
    ]
    order = list(map(plain, changes_ms))[::-1]
    y = axis(type="category", categoryarray=order, showticklabels=True)
    height = 120 + _ROW_HEIGHT * len(changes_ms)
    frame = layout(title, axis("Change in a step, ms"), y, height=height, barmode="overlay", showlegend=True)
    return Chart([trace for trace in traces if trace["x"]], frame, wide=True)


def _bars(name: str, colour: str, changes_ms: Mapping[str, float]) -> Json:
    return {
        "name": name,
        "type": "bar",
        "orientation": "h",
        "x": list(map(short, changes_ms.values())),
        "y": list(map(plain, changes_ms)),
        "marker": {"color": colour},
        "hovertemplate": "%{y}: %{x:+.2f} ms<extra></extra>",
    }
