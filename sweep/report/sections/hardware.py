"""How near each point came to its GPUs' limits, and where the boots' time went."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from sweep.analysis.hardware import Bottleneck, bottleneck_of, bound_of
from sweep.analysis.names import Names, load_name, workload_and_gpu_type
from sweep.analysis.rows import average, grouped, in_grid_order, rows_to_show, succeeded
from sweep.columns import BootRow, PointRow, SampleRow
from sweep.columns.meaning import metric_of, title_of
from sweep.core.words import counted
from sweep.report.document import MAX_OPEN_ROWS, Alert, Numeric, Record, ReportSection, Table, note_of
from sweep.report.formatting import share, troubles
from sweep.store.files import DamagedFile
from sweep.store.results import Results

SHARES = ("bandwidth_share", "arithmetic_share")
_SIDES = ("prefill_limit_share", "decode_limit_share")
_BOOT_PHASES = {"Loading weights": "weights_s", "Compiling": "compile_s", "Capturing graphs": "graphs_s"}
_TOO_HIGH = Alert("over 100%, so the estimate or the peak does not suit this server")
_SHARES_NOTE = (
    "Shares are estimates, against the maker's published peaks. They count the weights and the KV cache, "
    "and take tokens to choose any experts evenly. A point is bound by the limit that it is nearer to."
)


def hardware_section(results: Results, names: Names) -> ReportSection:
    def record(repeats: list[PointRow]) -> Record:
        rows = rows_to_show(repeats)
        shares = {name: average(rows, name) for name in (*SHARES, *_SIDES)}
        bottleneck = _bottleneck(results, rows)
        notes = [
            _TOO_HIGH if any(value and value > 1 for value in shares.values()) else None,
            "by the engine's own estimates" if rows[0]["share_source"] == "engine" else None,
            bottleneck and bottleneck.evidence,
        ]
        return {
            "Server": names.server(rows, without=["hardware"]),
            "Arm": names.arm(rows[0]),
            "Load": load_name(rows[0]),
            **{title_of(name): Numeric(share(value)) for name, value in shares.items()},
            "Bound by": bound_of(*(shares[name] for name in SHARES)),
            "Bottleneck": bottleneck and bottleneck.side,
            "Note": note_of([*notes, *troubles(repeats)]),
        }

    points = [
        row for row in in_grid_order(succeeded(results.points)) if row["share_source"] or row["prefill_gpus"]
    ]
    cells = list(grouped(points, lambda row: (row["cell_id"], row["arm"], row["recipe_id"])).values())
    lines = [
        (rows, line) for rows in cells if (line := record(rows))["Bottleneck"] or rows[0]["share_source"]
    ]
    tables = [
        Table.of(
            title,
            [line for _, line in alike],
            folded=len(lines) > MAX_OPEN_ROWS,
            about=[rows for rows, _ in alike],
        )
        for title, alike in grouped(lines, lambda pair: workload_and_gpu_type(pair[0][0])).items()
    ]
    notes = [_SHARES_NOTE] if any(row["share_source"] for row in points) else []
    return ReportSection("The hardware's limit", notes, tables)


def _bottleneck(results: Results, repeats: Sequence[PointRow]) -> Bottleneck | None:
    """That of most of the repeats."""
    found = []
    for row in repeats if repeats[0]["prefill_gpus"] else ():
        samples: list[SampleRow] = []
        with suppress(DamagedFile):
            samples = results.samples(row)
        if bottleneck := bottleneck_of(row, samples):
            found.append(bottleneck)
    sides = Counter(each.side for each in found)
    return max(found, key=lambda each: sides[each.side], default=None)


def boot_phases(boot: BootRow) -> dict[str, float]:
    """The seconds of each phase that the engine logged."""
    seconds = {title: metric_of(boot, column) for title, column in _BOOT_PHASES.items()}
    return {title: value for title, value in seconds.items() if value is not None}


def boots_section(results: Results, names: Names) -> ReportSection:
    boots = [boot for boot in results.boots if boot["ready_at"] and boot_phases(boot)]
    times = [_boot_times(boot) for boot in boots]
    records: list[Record] = [
        {
            "Server": names.boot(boot),
            **{
                f"{title}, s": Numeric(f"{own[title]:,.0f}") if title in own else None
                for title in ("Boot", *_BOOT_PHASES, "The rest")
            },
        }
        for boot, own in zip(boots, times, strict=True)
    ]
    notes = [_boots_note(times), "The rest is starting processes, warming up, and what is not logged."]
    table = Table.of("Each boot", records, folded=True, about=[[boot] for boot in boots])
    return ReportSection("Boots", notes, [table])


def _boot_times(boot: BootRow) -> dict[str, float]:
    assert boot["ready_at"] and boot["started_at"]
    phases, seconds = boot_phases(boot), (boot["ready_at"] - boot["started_at"]).total_seconds()
    rest = seconds - sum(phases.values())
    return {"Boot": seconds, **phases, **({"The rest": rest} if rest >= 0 else {})}  # ranks may overlap


def _boots_note(times: Sequence[dict[str, float]]) -> str:
    total = sum(own["Boot"] for own in times)
    parts = {title: sum(own.get(title, 0) for own in times) for title in _BOOT_PHASES}
    shares = [f"{title.lower()} {seconds / total:.0%}" for title, seconds in parts.items() if seconds]
    return f"{counted(len(times), 'boot')} took {total:,.0f} s: {', '.join(shares)}."
