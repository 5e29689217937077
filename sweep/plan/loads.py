"""Works out a cell's loads, and finds those that cannot work and the load settings that do nothing."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product
from math import prod

from sweep.config.compose import Written
from sweep.config.kinds import TARGET
from sweep.config.load_settings import EXACT_COUNTS
from sweep.config.run import Config, validated
from sweep.core.errors import UsageError
from sweep.core.files import absolute, cache_dir
from sweep.core.redact import hide_values
from sweep.core.user_code import choice_of, code_id
from sweep.engines.base import as_word
from sweep.model import Point
from sweep.model.load import MAX_REQUESTS, Counts, Load, LoadSettings, Varied
from sweep.model.point import Search
from sweep.model.server import Server
from sweep.plan.cells import Cell
from sweep.workloads import KINDS
from sweep.workloads.base import Run, Workload, workload_of

_REHEARSAL_REQUESTS = Counts(per_user=2, at_least=8)
MAX_REQUEST_PIXELS = 2**27  # about 100 MB of JPEG
_SHORT_KEYS = ("isl", "osl", "num_requests", "warmup_requests")  # these can be given without `load.`
_FOR_PLANNING = {"name", TARGET, "prompts", *EXACT_COUNTS, *EXACT_COUNTS.values()}  # and no kind's own
_RANGES = {"concurrency": "1..1024", "request_rate": "1..50", "load.speed": "1..16"}

Reasons = dict[str, str]  # by key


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
        has_speeds = len(set(block.speed or ())) > 1 and "speed" in self.workload.given()
        if has_speeds and not (self.search and self._is_paced):
            raise UsageError("load.speed takes a range only with search=true, and a trace at its own pace.")

    def levels(self) -> Iterator[tuple[int | None, float | None]]:
        """The concurrency and the request rate of each load."""
        users, rates = self.cell.concurrencies, self.cell.swept.request_rate or ()
        if self._is_paced:  # a row's concurrency is meant for the other workloads
            users = users if self.config.concurrency else ()
        elif not (users or rates):
            raise UsageError(f"grid.{self.cell.row_name} needs a concurrency or a request_rate.")
        elif not (rates or self.search):
            users = self._reachable(users)
        if self.search:
            return iter([(max(users, default=None), max(rates, default=None))])
        return product(users or (None,), rates or (None,))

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
        count = self.requests.at(concurrency, rate)
        if not 0 < count <= MAX_REQUESTS:
            raise UsageError(
                f"{self.cell}: a point would send {count:,} requests, but it must send from 1 to "
                f"{MAX_REQUESTS:,}. Set num_requests or load.requests_per_user."
            )
        return count

    def _search(self) -> Search:
        cell, limits = self.cell, tuple(sorted(self.config.limits.items()))
        if not limits:
            raise UsageError("search=true needs limits, such as limits.p99_ttft_ms=2000.")
        if cell.concurrencies and cell.swept.request_rate and not self._is_paced:
            raise UsageError(
                f"grid.{cell.row_name}: search=true varies a concurrency or a request_rate. Give only one."
            )
        varies, levels = self._searched()
        if len(set(levels)) < 2:
            example = f"{varies}={_RANGES[varies]}"
            raise UsageError(f"grid.{cell.row_name}: search=true needs a range, such as {example}.")
        if varies == "concurrency":
            self._require_reachable(max(cell.concurrencies))
        return Search(limits, min(levels), max(levels), varies)

    def _searched(self) -> tuple[Varied, tuple[float, ...]]:
        if self._is_paced:
            return "load.speed", self.cell.load.speed or ()
        if rates := self.cell.swept.request_rate:
            return "request_rate", rates
        return "concurrency", self.cell.concurrencies

    def _require_reachable(self, highest: int) -> None:
        row, limit = f"grid.{self.cell.row_name}", self.planned.user_limit()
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


def _workload_of(cell: Cell, config: Config) -> Workload:
    """Gives the kind those keys that are its own, and has it read its file."""
    kind = cell.load.kind
    given = {name: value for name, value in cell.load.given().items() if name in kind.model_fields}
    if "speed" in given:
        given["speed"] = max(given["speed"])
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


def requests_that_fit(point: Point) -> int | None:
    """How many of its requests should fit at once in the KV caches of the workers that decode them."""
    decoding = [worker.fit for worker in point.server.decoders]
    if any(fit.kv_tokens is None for fit in decoding):
        return None
    tokens = workload_of(point.load).cached_tokens(point.load)
    return sum(fit.requests(tokens) or 0 for fit in decoding) if tokens else None


def load_problems(cell: Cell, server: Server, load: Load) -> Iterator[str]:
    workload = workload_of(load)
    yield from workload.problems(load)
    if load.input_tokens:
        yield from _length_problems(cell, server)
    is_realistic = workload.has_own_text or workload.templated or server.fixed_acceptance_length
    if server.speculative and not (is_realistic or workload.allow_raw_speculation):
        yield (
            f"{cell}: raw random prompts distort the acceptance rate of speculative decoding. "
            "Add load.chat_template=true, or add load.allow_raw_speculation=true to measure them anyway."
        )
    if workload.prompt_format == "ids":
        if workload.api == "chat":
            yield "prompt_format=ids needs load.api=completions, because the chat API takes only text."
        router = server.routed_by
        if router and not router.takes_token_ids:
            yield f"{cell}: {router.name} refuses prompts that are token ids. Add prompt_format=text."
    if not load.is_steady and workload.changed(["tolerance"]):
        yield "load.tolerance needs load.measure=steady."
    if workload.images and workload.api != "chat":
        yield "load.images needs load.api=chat, because the completions API takes no images."
    pixels = workload.images * prod(workload.image_size)
    if pixels > MAX_REQUEST_PIXELS:
        yield (
            f"load.images x load.image_size is {pixels:,} pixels, and a request may have "
            f"{MAX_REQUEST_PIXELS:,}, which is the limit."
        )
    if load.loadgen != "builtin":
        yield from _engine_client_problems(server, load, workload)


def _length_problems(cell: Cell, server: Server) -> Iterator[str]:
    """`isl` and `osl` label the rows, so they have to be what is sent."""
    body, (shortest, longest) = cell.load.body, cell.load.output_bounds
    prompt = int(cell.isl * cell.load.input_bounds[1])
    total, context = prompt + int(cell.osl * longest), server.context
    if context and total > context:
        yield f"{cell}: prompt and reply need up to {total} tokens, over the context ({context} tokens)."
    for key in filter(body.get, ("max_tokens", "max_completion_tokens")):
        if not body[key] == cell.osl * shortest == cell.osl * longest:
            yield (
                f"load.body.{key} would replace the length of the replies, in rows that say osl={cell.osl}. "
                f"Set osl={body[key]} in its place."
            )
    kept = body.get("truncate_prompt_tokens")
    if isinstance(kept, int) and 0 < kept < prompt:
        yield (
            f"load.body.truncate_prompt_tokens would cut the prompts, in rows that say isl={cell.isl}. "
            f"Set isl={kept} in its place."
        )


def _engine_client_problems(server: Server, load: Load, settings: LoadSettings) -> Iterator[str]:
    name = f"loadgen={load.loadgen}"
    if server.engine not in (None, load.loadgen) and server.runtime.kind != "host":
        yield f"{name} runs in the server's runtime, which has only {server.engine}. Use loadgen=builtin."
    is_vllm, ids = load.loadgen == "vllm", settings.prompt_format == "ids"
    spreads = {low / high for low, high in (settings.input_bounds, settings.output_bounds)}
    cannot = {
        "send anything but plain random prompts": load.own_content or settings.images,
        "add load.body or load.headers": settings.body or settings.sent_headers,
        "use a route outside /v1": server.url and server.url.endswith("/completions"),
        "send these prompts as token ids": ids and (is_vllm or settings.templated),
        "measure for a time or until a point is steady": load.open_ended,
        "let a reply end early": is_vllm and not settings.ignore_eos,
        "space requests evenly": not is_vllm and load.request_rate and settings.arrival == "even",
        "spread input and output lengths differently": not is_vllm and len(spreads) > 1,
    }
    yield from (f"{name} cannot {what}. Use loadgen=builtin." for what, wanted in cannot.items() if wanted)


def unused_load_settings(
    loads: Iterable[tuple[Cell, Load]], config: Config, written: Written
) -> Iterator[str]:
    """A setting that suits only some of the rows or workloads is no mistake, unless another overrides it."""
    notes: dict[str, None] = {}
    unsuited: dict[str, str] = {}
    used = set()
    for cell, load in {(cell.workload, cell.row_name): (cell, load) for cell, load in loads}.values():
        in_workload = {key: f"workload.{cell.workload}.{key}" for key in cell.load.given()}
        given = {key: name for key, name in in_workload.items() if name in written}
        given |= {key: f"load.{key}" for key in (*cell.row.load.given(), *config.load.given())}
        overridden = {key: why for key, why in _overridden(cell, config).items() if key in given}
        notes |= dict.fromkeys(f"{given[key]} does nothing {why}" for key, why in overridden.items())
        given |= {key: key for key in ("isl", "osl") if getattr(config, key)}
        reasons = _unsuited(cell, load, config)
        unsuited |= {name: reasons[key] for key, name in given.items() if key in reasons}
        used |= {name for key, name in given.items() if key not in reasons}
    yield from notes
    yield from (f"{name} does nothing, because {why}." for name, why in unsuited.items() if name not in used)


def _overridden(cell: Cell, config: Config) -> Reasons:
    reasons = {
        key: f"where {key} is also given. To change every row, set {key} in its place."
        for key in _SHORT_KEYS
        if getattr(cell.swept, key) is not None
    }
    for per_user, exact in EXACT_COUNTS.items():
        if getattr(cell.load, exact) is not None:
            reasons[per_user] = f"where {exact} gives the exact number."
    if TARGET in cell.load.given():
        reasons["prompts"] = "where _target_ names the workload's class."
    if not config.simulated:
        return reasons
    sizes = (*EXACT_COUNTS, *EXACT_COUNTS.values())
    return reasons | dict.fromkeys(sizes, "in a rehearsal, which sends only a few requests.")


def _unsuited(cell: Cell, load: Load, config: Config) -> Reasons:
    workload = workload_of(load)
    foreign = cell.load.given().keys() - type(workload).model_fields.keys() - _FOR_PLANNING
    reasons = dict.fromkeys(foreign, f"workload={cell.workload} has no such setting")
    if not load.concurrency:
        reasons["requests_per_user"] = "an open loop with no concurrency has no users"
    if load.is_steady:
        reasons |= dict.fromkeys(EXACT_COUNTS, "load.measure=steady sets the counts")
    elif workload.duration_s:
        reasons["requests_per_user"] = "load.duration_s ends each point"
    if not load.request_rate:
        reasons["arrival"] = "there is no request_rate"
    if not workload.images:
        reasons["image_size"] = "load.images is 0"
    if config.loadgen != "builtin":
        ours = ("client_processes", "running_usage", "max_prompt_error", "sample_s")
        reasons |= dict.fromkeys(ours, f"loadgen={config.loadgen} has no such setting")
    return reasons | workload.unused_settings()


def request_notes(points: Iterable[Point], config: Config) -> Iterable[str]:
    return dict.fromkeys(note for point in points for note in _notes_on(point, config))


def _notes_on(point: Point, config: Config) -> Iterator[str]:
    load, workload, available = point.load, workload_of(point.load), point.requests.available
    yield from workload.notes()
    if file := workload.data:
        if available and not load.open_ended and point.requests.at_least > available:
            yield f"num_requests is lowered to {available}, because {file.path} holds no more requests."
        if file.models not in ((), (point.server.served_name,)) and "model" not in workload.body:
            yield (
                f"{file.path} names the model of its requests ({', '.join(file.models[:5])}). "
                "To send them all to the server's own model instead, add +load.body.model=null."
            )
    least = workload.body.get("min_tokens")
    if load.output_tokens and isinstance(least, int) and least > load.output_tokens[0]:
        yield "load.body.min_tokens is lowered to osl in the requests that ask for a shorter reply."
    routes = {"completions"} if workload.prompt_format == "ids" else workload.routes
    if config.url_api == "chat" and "completions" in routes:
        yield "url names the chat route, but load.api or prompt_format chooses the completions route."
    if config.url_api == "completions" and "chat" in routes:
        yield "url names the completions route, but requests with messages go to the chat route beside it."
