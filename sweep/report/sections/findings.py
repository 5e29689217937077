"""The gate's findings, as a table and as JSON."""

from collections.abc import Sequence
from typing import Any

from sweep.analysis.gate import Finding
from sweep.analysis.names import Names
from sweep.report.document import ReportSection, Table


def subject_of(finding: Finding, names: Names) -> str:
    if not finding.match:
        return finding.frontier or "the whole run"
    rows = finding.match.candidate or finding.match.baseline
    return names.series(rows) if finding.whole_curve else names.point_or_eval(rows[0])


def findings_section(title: str, findings: Sequence[Finding], names: Names, with_arm: bool) -> ReportSection:
    records = [
        {
            "Where": subject_of(one, names),
            "Arm": one.match.arm if one.match and with_arm else None,
            "Reason": one.reason,
        }
        for one in findings
    ]
    return ReportSection(title, tables=[Table.of("", records)])


def finding_json(finding: Finding, names: Names) -> dict[str, Any]:
    match = finding.match
    return {
        "kind": finding.kind,
        "regression": finding.is_regression,
        "point": subject_of(finding, names),
        "cell_id": match.rows[0]["cell_id"] if match and not finding.whole_curve else None,
        "arm": match.arm if match else None,
        "metric": finding.metric,
        "change": finding.change,
        "reason": finding.reason,
    }
