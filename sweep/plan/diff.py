"""Writes `plan --json`, and describes how a plan differs from one that was saved that way."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from sweep.analysis.names import Names, task_name
from sweep.analysis.settings import differences
from sweep.core.errors import UsageError
from sweep.core.files import read_text
from sweep.core.words import counted
from sweep.model.ids import set_fields
from sweep.plan.plan import Plan

Line = dict[str, Any]
_COLUMNS = ("model", "engine", "image", "requirements", "source", "simulated", "evals")
_PLACE = (
    "point_id",
    "cell_id",
    "arms",
    "repeat",
    "workload",
    "isl",
    "osl",
    "series_id",
    "concurrency",
    "request_rate",
)
_NAMING = (
    "recipe_id",
    "precision",
    "hardware",
    "tp",
    "dp_attention",
    "speculative",
    "fixed_acceptance_length",
)
_NEEDED = {*_PLACE, *_NAMING, *_COLUMNS, "argv", "env", "load", "settings"}


def json_lines(plan: Plan) -> Iterator[str]:
    return (json.dumps(line, ensure_ascii=False) for line in _lines(plan))


def _lines(plan: Plan) -> list[Line]:
    """Each point's columns, with the settings of its search and of the evals that follow it."""
    lines = []
    for point in plan.points:
        more = {"search": set_fields(point.search)} if point.search else {}
        more |= {f"eval {evaluation.name}": evaluation.content for evaluation in point.evals}
        settings = {f"{part} {key}": str(value) for part, keys in more.items() for key, value in keys.items()}
        fit = point.server.fit
        predicted = {"kv_bytes_per_token": fit.kv_bytes_per_token, "predicted_kv_tokens": fit.kv_tokens}
        lines.append(point.columns() | predicted | {"settings": settings})
    return lines


def describe_changes(saved: Path, plan: Plan) -> Iterator[str]:
    earlier, lines = _read(saved), _lines(plan)
    before, after, names = _by_place(earlier), _by_place(lines), Names([*lines, *earlier], arms=plan.arms)
    changed = defaultdict(list)
    for place in [place for place in after if place in before]:
        if changes := tuple(_changes(before[place], after[place])):
            changed[changes].append(after[place])
    added = [line for place, line in after.items() if place not in before]
    removed = [line for place, line in before.items() if place not in after]
    total = sum(map(len, changed.values()))
    unchanged = len(after) - len(added) - total
    yield f"{len(added)} added, {len(removed)} removed, {total} changed, {unchanged} unchanged"
    groups = [("Added", (), added), ("Removed", (), removed)]
    for title, changes, members in [*groups, *(("Changed", *group) for group in changed.items())]:
        if members:
            yield f"\n{title}: {counted(len(members), 'point')}"
            yield from (f"  {change}" for change in changes)
            yield from (f"    {names.boot(line)}  {task_name(line)}" for line in members)


def _read(path: Path) -> list[Line]:
    try:
        texts = read_text(path).split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}.") from None
    return [_parse(text, f"{path}, line {number}") for number, text in enumerate(texts, 1) if text.strip()]


def _parse(text: str, place: str) -> Line:
    with suppress(ValueError):
        if isinstance(line := json.loads(text), dict) and line.keys() >= _NEEDED:
            return line
    raise UsageError(f"{place}, was not written by `plan --json`.")


def _by_place(lines: list[Line]) -> dict[tuple[str, int, str], Line]:
    """One line for each cell, repeat and arm. Unlike a point's id, these outlast a change of flags."""
    single_arm: list[Line] = [line | {"arms": [arm]} for line in lines for arm in line["arms"]]
    return {(line["cell_id"], line["repeat"], line["arms"][0]): line for line in single_arm}


def _changes(before: Line, after: Line) -> Iterator[str]:
    """A line's `settings` are those that no column holds."""
    also = ["evals", *(before["settings"] | after["settings"])]
    for name, old, new in differences([before | before["settings"]], [after | after["settings"]], also):
        if not old:
            yield f"+ {name} {new[0]}".rstrip()
        elif not new:
            yield f"- {name} {old[0]}".rstrip()
        else:
            yield f"~ {name} {old[0]} -> {new[0]}"
