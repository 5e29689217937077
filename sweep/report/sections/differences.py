"""What differed between the two sides of a comparison: flags, environment, image, versions and load."""

import json
import shlex
from collections.abc import Sequence

from sweep.analysis.matching import Match
from sweep.analysis.rows import distinct, grouped, succeeded
from sweep.columns import PointRow
from sweep.command_line import flags_in
from sweep.redact import hide_argv, hide_values
from sweep.report.document import Code, Numeric, ReportSection, Table

_COLUMNS = "model image source runtime engine_version engine_build gpu_name driver_version sweep_version"


def differences_section(points: Sequence[Match[PointRow]], titles: dict[str, str]) -> ReportSection:
    tables = []
    for arm, title in titles.items():
        differing = [
            (difference, match)
            for match in points
            if match.arm == arm and match.two_sided and not match.same_server
            for difference in differences(match.baseline, match.candidate)
        ]
        found = grouped(differing, lambda item: item[0])
        records = [
            {"Setting": Code(name), "Baseline": before, "Candidate": after, "Points": Numeric(len(where))}
            for (name, before, after), where in found.items()
        ]
        about = [[row for _, match in where for row in match.rows] for where in found.values()]
        tables.append(Table.of(title, records, about=about))
    return ReportSection("What differed", tables=tables)


def differences(
    baseline: Sequence[PointRow], candidate: Sequence[PointRow], also: Sequence[str] = ()
) -> list[tuple[str, str, str]]:
    """Each setting that differed, with its two values. `also` names further columns to look at."""
    before, after = ([_settings(row, also) for row in succeeded(s) or s] for s in (baseline, candidate))
    names = distinct(name for settings in before + after for name in settings)
    found = [(name, _shown(name, before), _shown(name, after)) for name in names]
    return [(name, old, new) for name, old, new in found if old != new]


def _shown(name: str, repeats: Sequence[dict[str, str]]) -> str:
    """A setting's values. There can be several, as a resumed run may have repeats from two versions."""
    values = sorted({settings[name] for settings in repeats if name in settings})
    return Code(", ".join(values)) if values else "not set"


def _role_settings(row: PointRow) -> dict[str, str]:
    """Flags and variables. Those of a prefill worker, a decode worker or a router follow their role."""
    workers = row["workers"] or []
    roles = {f"{w['role']} ": (w["argv"], w["env"]) for w in workers if w["role"] != "aggregated"}
    settings = {
        f"{w['role']} image": w["image"] for w in workers if w["image"] and w["image"] != row["image"]
    }
    roles = roles or {"": (row["argv"] or [], row["env"] or {})}
    for role, (argv, env) in (
        roles | {"router ": (row["router_argv"] or [], row["router_env"] or {})}
    ).items():
        flags = flags_in(hide_argv(argv))
        settings |= {f"{role}{flag}": shlex.join(words) or "set" for flag, words in flags.items()}
        settings |= {f"{role}env {name}": shlex.quote(text) for name, text in hide_values(env).items()}
    return settings


def _settings(row: PointRow, also: Sequence[str]) -> dict[str, str]:
    return {
        **_role_settings(row),
        **{column: str(row.get(column)) for column in (*_COLUMNS.split(), *also) if row.get(column)},
        **({"requirements": shlex.join(row["requirements"])} if row["requirements"] else {}),
        **{f"load {name}": json.dumps(item) for name, item in json.loads(row["load"] or "{}").items()},
    }
