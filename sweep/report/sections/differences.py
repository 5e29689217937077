"""What differed between the two sides of a comparison: flags, environment, image, versions and load."""

from collections.abc import Sequence

from sweep.analysis import settings
from sweep.analysis.matching import Match
from sweep.analysis.rows import grouped, succeeded
from sweep.columns import PointRow
from sweep.report.document import Code, Numeric, ReportSection, Table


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
    # A server that never came up reported no versions.
    found = settings.differences(succeeded(baseline) or baseline, succeeded(candidate) or candidate, also)
    return [(one.name, _shown(one.before), _shown(one.after)) for one in found]


def _shown(values: Sequence[str]) -> str:
    """There can be several, as a resumed run may have repeats from two versions."""
    return Code(", ".join(value or "set" for value in values)) if values else "not set"
