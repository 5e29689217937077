"""What `long_context` found at each length and depth, as a table and as a chart."""

from collections.abc import Iterator, Sequence

from sweep.analysis.names import Names
from sweep.analysis.rows import grouped
from sweep.columns import AnswerRow, EvalRow
from sweep.columns.evals import is_cut_off
from sweep.report.charts.chart import BAD, GOOD, MUTED, WARY, Chart, Json, axis, layout, plain
from sweep.report.document import NOT_MEASURED, Alert, ReportSection, Table
from sweep.store.results import Results

Cells = dict[tuple[int, float], list[AnswerRow]]  # by length and depth

_MARKERS = {  # the shapes tell them apart without colour
    "found": (GOOD, "square"),
    "partly found": (WARY, "diamond"),
    "missed": (BAD, "x"),
    "cut off": (MUTED, "circle-open"),
    "failed": (MUTED, "square-open"),
}


def long_context_section(results: Results, names: Names) -> ReportSection:
    tables = []
    for row, cells in _grids(results):
        lengths, depths = _axes(cells)
        records = [
            {"Prompt tokens": f"{length:,}"}
            | {_percent(depth): _text(cells.get((length, depth), [])) for depth in depths}
            for length in lengths
        ]
        tables.append(Table.of(_title(row, names), records, about=[[row]] * len(records)))
    note = "Each column is a depth at which a code was hidden, from the start of the prompt (0%) to its end."
    return ReportSection("Long context", [note], tables)


def long_context_charts(results: Results, names: Names) -> list[Chart]:
    return [_chart(_title(row, names), cells) for row, cells in _grids(results)]


def _chart(title: str, cells: Cells) -> Chart:
    lengths, depths = _axes(cells)
    traces: list[Json] = []
    for outcome, places in grouped(cells, lambda place: _outcome(cells[place])).items():
        colour, symbol = _MARKERS[outcome]
        texts = [f"{at[0]:,} tokens, depth {_percent(at[1])}: {_text(cells[at])}" for at in places]
        traces.append(
            {
                "name": outcome,
                "x": [f"{length:,}" for length, _ in places],
                "y": [_percent(depth) for _, depth in places],
                "hovertext": list(map(plain, texts)),
                "hoverinfo": "text",
                "mode": "markers",
                "marker": {"size": 18, "color": colour, "symbol": symbol},
            }
        )
    x = axis("Prompt tokens", type="category", categoryarray=[f"{length:,}" for length in lengths])
    y = axis("Depth of the code", type="category", categoryarray=list(map(_percent, reversed(depths))))
    return Chart(traces, layout(title, x, y, showlegend=True))


def _grids(results: Results) -> Iterator[tuple[EvalRow, Cells]]:
    for row in results.evals:
        if row["kind"] == "long_context":
            asked = [answer for answer in results.answers(row) if answer["phase"] == "batch"]
            if asked:
                yield row, grouped(asked, lambda answer: (answer["length"] or 0, answer["depth"] or 0))


def _axes(cells: Cells) -> tuple[list[int], list[float]]:
    return sorted({length for length, _ in cells}), sorted({depth for _, depth in cells})


def _title(row: EvalRow, names: Names) -> str:
    return f"{row['eval']}: {names.boot(row)}"


def _percent(depth: float) -> str:
    return f"{depth * 100:g}%"


def _outcome(answers: Sequence[AnswerRow]) -> str:
    finished = [answer for answer in answers if answer["error"] is None and not is_cut_off(answer)]
    if not finished:
        return "cut off" if any(map(is_cut_off, answers)) else "failed"
    found = sum(answer["correct"] for answer in finished)
    return "found" if found == len(answers) else "partly found" if found else "missed"


def _text(answers: Sequence[AnswerRow]) -> str:
    if not answers:
        return NOT_MEASURED
    outcome = _outcome(answers)
    if outcome == "partly found":
        return Alert(f"{sum(answer['correct'] for answer in answers)} of {len(answers)}")
    return outcome if outcome == "found" else Alert(outcome)
