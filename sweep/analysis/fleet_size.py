"""How many servers and GPUs it takes to serve a rate of requests, and what they cost."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil

from sweep.analysis.best import Ranking
from sweep.analysis.limits import Capacity, cost_per_million_tokens, offered_rate
from sweep.analysis.rows import average, grouped
from sweep.columns import PointRow

RATE = "request_throughput"


@dataclass(frozen=True)
class FleetSize:
    """As many copies of one server as the demand needs, each at no more than a load that it carried."""

    capacity: Capacity
    rows: list[PointRow]  # the repeats of that load
    demand: float  # requests a second
    gpu_hour_price: float | None

    @property
    def rate_each(self) -> float:
        """By chance, a point may serve more than its rate. That is no proof that it could go on so."""
        served = average(self.rows, RATE) or 0
        return min(served, offered_rate(self.rows[0]) or served)

    @property
    def servers(self) -> int:
        return ceil(self.demand / self.rate_each)

    @property
    def gpus(self) -> int | None:
        """None for a CPU, and for an endpoint whose GPUs are not known."""
        return self.servers * (self.rows[0]["gpus"] or 0) or None

    @property
    def used_share(self) -> float:
        return self.demand / (self.servers * self.rate_each)

    @property
    def cost_an_hour(self) -> float | None:
        return self.gpus * self.gpu_hour_price if self.gpus and self.gpu_hour_price else None

    def cost_per_million(self, throughput: str) -> float | None:
        """Of the tokens that the demand asks for, so the fleet's spare room is paid for too."""
        if not self.gpus:
            return None
        tokens_a_second = (
            self.demand * (average(self.rows, throughput) or 0) / (average(self.rows, RATE) or 1)
        )
        return cost_per_million_tokens(self.gpu_hour_price, tokens_a_second / self.gpus)

    @property
    def may_be_smaller(self) -> bool:
        """Whether no heavier load is known to miss the limits."""
        is_bounded = self.capacity.next_level and not self.capacity.undecided
        return self.servers > 1 and self.rows == self.capacity.highest and not is_bounded


def fleet_sizes(ranking: Ranking, demand: float, prices: Mapping[str, float]) -> list[list[FleetSize]]:
    """The fleets of the ranked servers, each list with its cheapest first.

    There is one list if all have a price. If not, each GPU type has its own, with the fewest GPUs first.
    """
    fleets = [
        FleetSize(entry.capacity, rows, demand, prices.get(rows[0]["hardware"] or ""))
        for entry in ranking.entries
        if (rows := entry.capacity.peak(RATE))
    ]
    if fleets and all(fleet.cost_an_hour for fleet in fleets):
        return [sorted(fleets, key=lambda fleet: fleet.cost_an_hour or 0)]
    by_type = grouped(fleets, lambda fleet: fleet.rows[0]["hardware"]).values()
    return [sorted(alike, key=lambda fleet: fleet.gpus or fleet.servers) for alike in by_type]
