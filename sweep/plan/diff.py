"""`plan --json`, and what has changed since a saved one."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sweep.command_line import flags_in
from sweep.errors import UsageError
from sweep.plan.labels import lengths_label, load_label, server_label
from sweep.plan.plan import Plan
from sweep.words import counted

Line = dict[str, Any]
_COLUMNS = ("model", "engine", "image", "requirements", "source", "simulated", "evals")
_NEEDED = (
    "point_id",
    "cell_id",
    "arms",
    "repeat",
    "argv",
    "env",
    "load",
    "isl",
    "concurrency",
    "request_rate",
    "settings",
    *_COLUMNS,
)


def json_lines(plan: Plan) -> Iterator[str]:
    return (json.dumps(line, ensure_ascii=False) for line in _lines(plan))


def _lines(plan: Plan) -> list[Line]:
    """A point's columns, and the settings of its search and of the checks that follow it."""
    lines = []
    for point in plan.points:
        more = {"search": asdict(point.search)} if point.search else {}
        more |= {f"eval {exam.name}": exam.content for exam in point.evals}
        settings = {f"{part} {key}": str(value) for part, keys in more.items() for key, value in keys.items()}
        lines.append(point.columns() | {"settings": settings})
    return lines


def describe_changes(saved: Path, plan: Plan) -> Iterator[str]:
    before, after = _by_place(_read(saved)), _by_place(_lines(plan))
    changed = defaultdict(list)
    for place in [place for place in after if place in before]:
        if changes := tuple(_changes(before[place], after[place])):
            changed[changes].append(after[place])
    added = [line for place, line in after.items() if place not in before]
    removed = [line for place, line in before.items() if place not in after]
    total = sum(map(len, changed.values()))
    unchanged = len(after) - len(added) - total
    yield f"{len(added)} added, {len(removed)} removed, {total} changed, {unchanged} unchanged"
    groups = [
        ("Added", (), added),
        ("Removed", (), removed),
        *(("Changed", *group) for group in changed.items()),
    ]
    for title, changes, lines in groups:
        if lines:
            yield f"\n{title}: {counted(len(lines), 'point')}"
            yield from (f"  {change}" for change in changes)
            for line in lines:
                server = server_label(line, with_arm=len(plan.arms) > 1)
                yield f"    {server}  {lengths_label(line)} {load_label(line)}"


def _read(path: Path) -> list[Line]:
    lines = []
    try:
        for number, text in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
            if text.strip():
                lines.append(line := json.loads(text))
                if not isinstance(line, dict) or not line.keys() >= set(_NEEDED):
                    raise UsageError(f"{path}, line {number}, is not from `plan --json`.")
    except json.JSONDecodeError:
        raise UsageError(f"{path}, line {number}, is not from `plan --json`.") from None
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot read {path} as UTF-8 text: {error}") from None
    return lines


def _by_place(lines: list[Line]) -> dict[tuple[str, int, str], Line]:
    return {
        (line["cell_id"], line["repeat"], arm): line | {"arms": [arm]}
        for line in lines
        for arm in line["arms"]
    }


def _changes(before: Line, after: Line) -> Iterator[str]:
    old, new = _settings(before), _settings(after)
    for name in old | new:
        if name not in old:
            yield f"+ {name} {new[name]}".rstrip()
        elif name not in new:
            yield f"- {name} {old[name]}".rstrip()
        elif old[name] != new[name]:
            yield f"~ {name} {old[name]} -> {new[name]}"


def _settings(line: Line) -> dict[str, str]:
    settings = {name: " ".join(words) for name, words in flags_in(line["argv"]).items()}
    settings |= {f"env {name}": value for name, value in line["env"].items()}
    settings |= {f"load {name}": str(value) for name, value in json.loads(line["load"]).items()}
    return settings | {name: str(line[name]) for name in _COLUMNS if line[name]} | dict(line["settings"])
