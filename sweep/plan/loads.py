"""Works out a cell's loads. There is one for each concurrency and request rate."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product
from math import ceil

from sweep.config.errors import validated
from sweep.config.kinds import TARGET
from sweep.config.run import Config
from sweep.core.errors import UsageError
from sweep.core.paths import absolute, cache_dir
from sweep.core.redact import hide_values
from sweep.core.user_code import choice_of, code_id
from sweep.engines.base import as_word
from sweep.model.load import MAX_REQUESTS, OPEN_LOOP_S, Counts, Load
from sweep.model.point import Search
from sweep.model.server import Server
from sweep.plan.cells import Cell
from sweep.workloads import KINDS
from sweep.workloads.base import Run, Workload

_REHEARSAL_REQUESTS = Counts(per_user=2, at_least=8)


class Loads:
    """`workload` is as the user asked for it, and `planned` as it will be sent."""

    def __init__(self, cell: Cell, config: Config) -> None:
        self.cell, self.config, block = cell, config, cell.load
        self.notes: list[str] = []
        self.workload = self.planned = _workload_of(cell, config)
        requests = _counts(block.num_requests, block.requests_per_user)
        self.warmups = _counts(block.warmup_requests, block.warmups_per_user)
        if config.simulated:
            self.planned = self.workload.rehearsed()
            if config.warmup_requests is None:
                self.warmups = Counts(at_least=1)
            if config.num_requests is None:
                requests = _REHEARSAL_REQUESTS
        self.limits: tuple[tuple[str, float], ...] = ()
        if block.measure == "steady" or block.duration_s:
            requests = Counts(at_least=block.num_requests or MAX_REQUESTS)
        if block.measure == "steady":  # its ramp warms the server up
            self.warmups = Counts(at_least=block.warmup_requests or 0)
            self.limits = tuple(sorted(config.limits.items()))
        self.requests = self.planned.request_counts(requests, block.num_requests)
        self.input_tokens, self.output_tokens = self.planned.lengths()
        self._is_paced = self.planned.due_s(0) is not None
        self.search = self._search() if config.search else None

    def levels(self) -> Iterator[tuple[int | None, float | None]]:
        """The concurrency and the request rate of each load."""
        swept = self.cell.swept
        concurrencies: tuple[int | None, ...] = swept.concurrency or (None,)
        if self.search:
            concurrencies = (self.search.highest,)
        elif self._is_paced:  # a row's concurrency is meant for the other workloads
            concurrencies = self.config.concurrency or (None,)
        elif not swept.concurrency and not swept.request_rate:
            raise UsageError(f"grid.{self.cell.row_name} needs a concurrency or a request_rate.")
        elif swept.concurrency and not swept.request_rate:
            concurrencies = self._reachable(swept.concurrency)
        return product(concurrencies, swept.request_rate or (None,))

    def load(self, concurrency: int | None, rate: float | None, server: Server) -> Load:
        count = self._num_requests(concurrency, rate)
        load = Load(
            self.planned,
            self.input_tokens,
            self.output_tokens,
            num_requests=count,
            concurrency=concurrency,
            warmup_requests=self.warmups.at(concurrency or 1),
            request_rate=rate,
            loadgen=self.config.loadgen,
            limits=self.limits,
            schedule_s=self.planned.due_s(count - 1),
        )
        return replace(load, own_content=self.planned.content(load, server.served_name) | self._users_content)

    @cached_property
    def _users_content(self) -> dict[str, object]:
        """A user's own class counts in an id by its code, and by each setting that it adds."""
        kind = type(self.workload)
        if not code_id(kind):
            return {}
        settings = self.workload.model_dump(mode="json", include={*kind.users_settings()})
        return {TARGET: code_id(kind), **hide_values(settings)}

    @cached_property
    def overrides(self) -> tuple[str, ...]:
        """The overrides that give `+exp=endpoint` the same workload, so that a point can be repeated."""
        workload, kind = self.workload, type(self.workload)
        settings = workload.model_dump(mode="json", exclude={"isl", "osl"}, exclude_defaults=True)
        words = [f"isl={workload.isl}", f"osl={workload.osl}"]
        words += [f"limits.{name}={limit}" for name, limit in self.limits]
        if code_id(kind):
            words += choice_of(kind, "workload", self.cell.workload)
        elif kind is not KINDS["random"]:
            words += [f"load.prompts={name}" for name in KINDS if KINDS[name] is kind]
        if workload.data:
            settings["file"] = workload.data.path
        for name, limit in settings.pop("goodput", {}).items():
            settings[f"goodput.{name}"] = limit
        settings |= {name: self._users_content[name] for name in kind.users_settings() if name in settings}
        for name, value in hide_values(settings.pop("body", {})).items():
            settings[f"body.{name}"] = json.dumps(value)
        settings.pop("headers", None)
        for name, value in hide_values(dict(workload.sent_headers), "headers").items():
            settings[f"headers.{name}"] = value
        return (*words, *(f"load.{name}={as_word(value)}" for name, value in settings.items()))

    def _reachable(self, concurrencies: tuple[int, ...]) -> tuple[int, ...]:
        """A concurrency that the workload cannot reach would be only a label."""
        limit = self.planned.user_limit()
        if limit is None or limit.users >= max(concurrencies):
            return concurrencies
        self.notes.append(f"concurrency is lowered to {limit.users}, because {limit.reason}")
        return tuple(dict.fromkeys(min(each, limit.users) for each in concurrencies))

    def _num_requests(self, concurrency: int | None, rate: float | None) -> int:
        count = self.requests.at(concurrency)
        if rate and not count:
            count = ceil(rate * OPEN_LOOP_S)
        if not 0 < count <= MAX_REQUESTS:
            raise UsageError(
                f"{self.cell}: a point would send {count:,} requests, but it must send from 1 to "
                f"{MAX_REQUESTS:,}. Set num_requests or load.requests_per_user."
            )
        return count

    def _search(self) -> Search:
        row, concurrencies = f"grid.{self.cell.row_name}", self.cell.swept.concurrency or ()
        if not self.config.limits:
            raise UsageError("search=true needs limits, such as limits.p99_ttft_ms=2000.")
        if len(set(concurrencies)) < 2 or self.cell.swept.request_rate or self._is_paced:
            raise UsageError(
                f"{row}: search=true needs a range, such as concurrency=1..1024. "
                "It cannot be used with a request_rate or with a trace's timestamps."
            )
        highest, limit = max(concurrencies), self.planned.user_limit()
        requests = self._num_requests(highest, None)
        if requests < highest:
            raise UsageError(
                f"{row}: {requests} requests cannot reach a concurrency of {highest}. "
                f"Search up to {requests}, or give more requests."
            )
        if limit and limit.users < highest:
            raise UsageError(
                f"{row}: a search cannot reach a concurrency of {highest}, because {limit.reason}"
            )
        return Search(tuple(sorted(self.config.limits.items())), min(concurrencies), highest)


def _workload_of(cell: Cell, config: Config) -> Workload:
    """Gives the kind those keys that are its own, and has it read its file."""
    kind = cell.load.kind
    given = {name: value for name, value in cell.load.given().items() if name in kind.model_fields}
    workload = validated(kind, given | {"isl": cell.isl, "osl": cell.osl}, "load")
    workload.read(Run(cell.workload, absolute(config.cache_dir) if config.cache_dir else cache_dir()))
    if _implies_chat(workload, cell, config):
        return workload.model_copy(update={"api": "chat", "prompt_format": "text"})
    return workload


def _implies_chat(workload: Workload, cell: Cell, config: Config) -> bool:
    """Images, or a `url` that names the chat route, choose the chat API unless the user has chosen."""
    formats = (config.prompt_format, config.load.prompt_format, cell.row.load.prompt_format)
    if "api" in workload.given() or "ids" in formats:
        return False
    chats_already = workload.routes == {"chat"} or (workload.chat_template and config.loadgen != "builtin")
    return bool(config.url_api == "chat" or workload.images) and not chats_already


def _counts(exactly: int | None, per_user: int) -> Counts:
    return Counts(per_user=per_user) if exactly is None else Counts(at_least=exactly)
