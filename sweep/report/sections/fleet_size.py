"""The answer to `demand.request_rate`: which server, how many GPUs, and what they cost."""

from collections.abc import Iterator
from dataclasses import replace

from sweep.analysis.best import Ranking, rankings
from sweep.analysis.fleet_size import RATE, FleetSize, fleet_sizes
from sweep.analysis.names import Names, load_name
from sweep.analysis.rows import is_open_loop, run_of
from sweep.columns.meaning import title_of
from sweep.core.words import counted
from sweep.report.document import Alert, Numeric, Record, ReportSection, Table, note_of
from sweep.report.formatting import rounded, troubles
from sweep.store.results import Results

_MAY_BE_SMALLER = "fewer may do, as no heavier load is known to miss the limits"


def fleet_lines(results: Results, names: Names) -> Iterator[str]:
    run, chosen = results.run, []
    within = " within the limits" if run.limits else ""
    for ranking, choices in _choices(results):
        goal = f"To serve {run.demand_request_rate:,g} requests a second of {ranking.workload}{within}"
        if not choices:
            yield Alert(f"{goal}, no fleet can be sized, because no server is known to carry any load.")
        for fleet, *_ in choices:
            chosen.append(fleet)
            yield f"{goal}, run {_size(fleet, names)}. {_load(fleet)} {_cost(fleet)}".rstrip()
    if chosen:
        yield _assumptions(chosen, has_limits=bool(run.limits))


def _choices(results: Results) -> Iterator[tuple[Ranking, list[list[FleetSize]]]]:
    run = results.run
    if not run.demand_request_rate:
        return
    for number, ranking in enumerate(rankings(results.points, run.limits, run.tuning)):
        if run.tuning and not number:  # luck flatters the candidates that were not confirmed
            ranking = replace(ranking, entries=[ranking.winner] if ranking.winner else [])
        yield ranking, fleet_sizes(ranking, run.demand_request_rate, run.gpu_hour_price)


def _size(fleet: FleetSize, names: Names) -> str:
    size = f"{fleet.servers:,} x {names.server_and_arm(fleet.rows)}"
    if not fleet.gpus:
        return size
    gpu = f"{fleet.rows[0]['hardware'] or ''} GPU".lstrip()
    return f"{size}, which is {counted(fleet.gpus, gpu)}"


def _load(fleet: FleetSize) -> str:
    asides = [*troubles(fleet.rows), _MAY_BE_SMALLER if fleet.may_be_smaller else None]
    aside = f" ({note_of(asides)})" if any(asides) else ""
    return (
        f"Under a load of {load_name(fleet.rows[0])}, one server finished {rounded(fleet.rate_each)} "
        f"requests a second. Each of the fleet would get {fleet.used_share:.0%} of that{aside}."
    )


def _cost(fleet: FleetSize) -> str:
    if not fleet.gpus:
        return ""
    if not fleet.cost_an_hour:
        name = fleet.rows[0]["hardware"]
        return f"For the cost, add {'' if name else 'hardware=NAME '}gpu_hour_price.{name or 'NAME'}=PRICE."
    hour, million = rounded(fleet.cost_an_hour), rounded(fleet.cost_per_million("output_throughput"))
    return f"It costs {hour} an hour, or {million} for a million output tokens."


def _assumptions(fleets: list[FleetSize], has_limits: bool) -> str:
    sentences = [
        "This assumes steady traffic like the measured workload, spread evenly over servers that do not slow "
        "one another. It leaves nothing spare for peaks or failures."
    ]
    if not has_limits:
        sentences.append("No limits were given, so it accepts any latency.")
    if not all(is_open_loop(fleet.rows[0]) for fleet in fleets):
        sentences.append(
            "The measured users each waited for a reply before they sent again. "
            "Requests that arrive on their own queue more, which a search of request_rate measures."
        )
    return " ".join(sentences)


def fleet_section(results: Results, names: Names) -> ReportSection:
    def record(fleet: FleetSize) -> Record:
        first = fleet.rows[0]
        return {
            "Server": names.server(fleet.rows),
            "Run": run_of(first),
            "Arm": names.arm(first),
            "Load": load_name(first),
            f"{title_of(RATE)}, each": Numeric(rounded(fleet.rate_each)),
            "Servers": Numeric(f"{fleet.servers:,}"),
            "GPUs": Numeric(f"{fleet.gpus:,}") if fleet.gpus else None,
            "Used": Numeric(f"{fleet.used_share:.0%}"),
            "Cost, 1 hour": Numeric(rounded(fleet.cost_an_hour)),
            "Cost, 1M output tokens": Numeric(rounded(fleet.cost_per_million("output_throughput"))),
            "Cost, 1M tokens in and out": Numeric(rounded(fleet.cost_per_million("total_token_throughput"))),
            "Note": note_of([*troubles(fleet.rows), _MAY_BE_SMALLER if fleet.may_be_smaller else None]),
        }

    tables = []
    for ranking, choices in _choices(results):
        fleets = [fleet for alike in choices for fleet in alike]
        about = [fleet.capacity.tried for fleet in fleets]
        tables.append(Table.of(ranking.workload, list(map(record, fleets)), about=about))
    note = (
        "A fleet has whole servers, and its costs include their unused part. So the cheapest fleet need not "
        "be that of the server with the most throughput for each GPU."
    )
    return ReportSection("Fleet size", [note], tables)
