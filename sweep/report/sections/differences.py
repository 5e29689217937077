"""What differed between the two sides of a comparison: flags, environment, image, versions and load."""

import json
import shlex
from collections import Counter
from collections.abc import Sequence

from sweep.redact import hide_argv, hide_values
from sweep.report.document import Code, Figure, Section, Table
from sweep.report.matching import Match
from sweep.report.rows import distinct, succeeded
from sweep.store.files import Row

_COLUMNS = "model image source runtime engine_version engine_build gpu_name driver_version sweep_version"


def differences_section(points: Sequence[Match], titles: dict[str, str]) -> Section:
    tables = []
    for arm, title in titles.items():
        found = Counter(
            difference
            for match in points
            if match.arm == arm and match.two_sided and not match.same_server
            for difference in _differences(match)
        )
        records = [
            {"Setting": Code(name), "Baseline": before, "Candidate": after, "Points": Figure(count)}
            for (name, before, after), count in found.items()
        ]
        tables.append(Table.of(title, records))
    return Section("What differed", tables=tables)


def _differences(match: Match) -> list[tuple[str, str, str]]:
    before, after = ([_settings(row) for row in succeeded(s) or s] for s in (match.baseline, match.candidate))
    names = distinct(name for settings in before + after for name in settings)
    found = [(name, _shown(name, before), _shown(name, after)) for name in names]
    return [(name, old, new) for name, old, new in found if old != new]


def _shown(name: str, repeats: Sequence[dict[str, str]]) -> str:
    """A resumed run can hold repeats from several versions."""
    values = sorted({settings[name] for settings in repeats if name in settings})
    return Code(", ".join(values)) if values else "not set"


def _settings(row: Row) -> dict[str, str]:
    return {
        **_flags(hide_argv(row["argv"] or [])),
        **{f"env {name}": shlex.quote(text) for name, text in hide_values(row["env"] or {}).items()},
        **{column: row[column] for column in _COLUMNS.split() if row[column]},
        **({"requirements": shlex.join(row["requirements"])} if row["requirements"] else {}),
        **{f"load {name}": json.dumps(item) for name, item in json.loads(row["load"] or "{}").items()},
    }


def _flags(argv: Sequence[str]) -> dict[str, str]:
    """The words after each flag, so that the order of the flags makes no difference."""
    flag = "command"
    words: dict[str, list[str]] = {}
    for word in argv:
        if word.startswith("--"):
            flag, equals, attached = word.partition("=")
            words.setdefault(flag, []).extend([attached] if equals else [])
        else:
            words.setdefault(flag, []).append(word)
    return {flag: shlex.join(values) or "set" for flag, values in words.items()}
