"""Random prompts of `isl` tokens, which may begin with one of a few shared prefixes."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, islice
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from sweep.core.fields import Positive
from sweep.model import Point
from sweep.model.load import Lengths, Load
from sweep.workloads.base import Row, Workload, lengths_of

if TYPE_CHECKING:
    from sweep.load.sources import RequestSpec
    from sweep.workloads.requests import RequestMaker

_BATCH = 256  # requests for each prefix, whose lengths are drawn at once in an open-ended point


class RandomPrompts(Workload):
    shared_prefix_fraction: Annotated[float, Field(ge=0, lt=1)] = 0
    shared_prefixes: Annotated[Positive, Field(le=100_000)] = 1

    def requests(self, maker: "RequestMaker") -> Iterator["RequestSpec"]:
        load = maker.load
        if not load.open_ended:
            return self._requests_of(maker, maker.draw_lengths(load.num_requests))
        size = self.shared_prefixes * _BATCH if self._shared_tokens(load) else _BATCH
        batches = (self._requests_of(maker, maker.draw_mirrored_lengths(size)) for _ in count())
        # Skipping one starts the requests that follow the ramp on a whole pair of lengths.
        return islice(chain.from_iterable(batches), (load.concurrency or 1) % 2, None)

    def lengths(self) -> tuple[Lengths, Lengths]:
        return lengths_of(self.isl, self.input_bounds), lengths_of(self.osl, self.output_bounds)

    def cached_tokens(self, load: Load) -> float | None:
        assert load.input_tokens and load.output_tokens
        return fmean(load.input_tokens) + fmean(load.output_tokens) - self._shared_tokens(load)

    def content(self, load: Load, served_name: str | None) -> dict[str, Any]:
        shared = self._shared_tokens(load)
        return {"shared_prefix_tokens": shared, **self.changed(["shared_prefixes"])} if shared else {}

    def unused_settings(self) -> dict[str, str]:
        return {} if self.shared_prefix_fraction else {"shared_prefixes": "load.shared_prefix_fraction is 0"}

    def new_tokens(self, point: Point, answered: Sequence[Row], template_tokens: int) -> float:
        assert point.load.input_tokens
        shortest = point.load.input_tokens[0]
        return len(answered) * max(shortest - self._shared_tokens(point.load) - template_tokens, 0)

    def _shared_tokens(self, load: Load) -> int:
        assert load.input_tokens
        return int(load.input_tokens[0] * self.shared_prefix_fraction)

    def _requests_of(
        self, maker: "RequestMaker", lengths: Iterable[tuple[int, int]]
    ) -> Iterator["RequestSpec"]:
        shared = self._shared_tokens(maker.load)
        for index, (inputs, outputs) in enumerate(lengths):
            draws = maker.draw_tokens(inputs)
            if shared:
                draws[:shared] = maker.shared_block(index % self.shared_prefixes, shared)
            yield maker.from_draws(draws, outputs)
