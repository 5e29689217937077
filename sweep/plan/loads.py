"""Works out a cell's loads. There is one for each concurrency and request rate."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product
from math import ceil

from sweep.config.load_settings import LoadSettings
from sweep.config.run import Config
from sweep.core.errors import UsageError
from sweep.core.paths import absolute, cache_dir
from sweep.core.redact import hide_values
from sweep.core.words import counted
from sweep.engines.base import as_word
from sweep.model.load import MAX_REQUESTS, OPEN_LOOP_S, Counts, Load
from sweep.model.point import Search
from sweep.model.prompts import PromptFile
from sweep.plan.cells import Cell
from sweep.plan.prompt_files import read_prompt_file
from sweep.plan.sessions.files import read_sessions
from sweep.plan.sessions.rehearsal import rehearsal_sessions

_REHEARSAL_S = 5.0
_REHEARSAL_TOKENS = (32, 8)
_REHEARSAL_REQUESTS = Counts(per_user=2, at_least=8)
_COUNT_KEYS = {"isl", "osl", "num_requests", "warmup_requests", "requests_per_user", "warmups_per_user"}
_PROTOCOL_KEYS = set(LoadSettings.model_fields) - _COUNT_KEYS


class Loads:
    def __init__(self, cell: Cell, config: Config) -> None:
        self.cell, self.config, self.file = cell, config, _file(cell.load, cell.workload, config)
        self.settings = cell.load.model_copy(update=self._implied_chat())
        self.notes: list[str] = []
        self.on_trace_clock = self.settings.prompts == "trace" and self.settings.pace == "trace"
        if self.file and self.on_trace_clock and not self.file.has_timestamps:
            raise UsageError(
                f"{self.file.path} has lines with no timestamp. To send its requests in order, add "
                "load.pace=closed and a concurrency."
            )
        self.warmups = _counts(self.settings.warmup_requests, self.settings.warmups_per_user)
        self.requests = _counts(self.settings.num_requests, self.settings.requests_per_user)
        if config.simulated:
            self.warmups = self.warmups if config.warmup_requests is not None else Counts(at_least=1)
            self.requests = self.requests if config.num_requests else _REHEARSAL_REQUESTS
        self.steady = self.settings.measure == "steady"
        if self.steady or self.settings.duration_s:
            self.requests = Counts(at_least=self.settings.num_requests or MAX_REQUESTS)
        elif self.file and self.file.kind == "sessions":
            calls = self.file.sessions.calls if self.file.sessions else MAX_REQUESTS
            self.requests = Counts(at_least=min(self.settings.num_requests or calls, calls))
        if self.steady:  # its ramp warms the server up
            self.warmups = Counts(at_least=self.settings.warmup_requests or 0)
        self.limits = tuple(sorted(config.limits.items())) if self.steady else ()
        self.search = self._search() if config.search else None

    def __iter__(self) -> Iterator[Load]:
        swept = self.cell.swept
        concurrencies: tuple[int | None, ...] = swept.concurrency or (None,)
        if self.search:
            concurrencies = (self.search.highest,)
        elif self.on_trace_clock:
            if self.config.concurrency or swept.request_rate:
                raise UsageError("A trace sets its own pace. For any other, add load.pace=closed.")
            concurrencies = (None,)
        elif not swept.concurrency and not swept.request_rate:
            raise UsageError(f"grid.{self.cell.row_name} needs a concurrency or a request_rate.")
        elif self.file and swept.concurrency and not swept.request_rate:
            concurrencies = self._reachable(swept.concurrency, self.file)
        template = self._template()
        if template.plays_sessions:
            template = self._with_session_settings(template)
        for concurrency, rate in product(concurrencies, swept.request_rate or (None,)):
            yield replace(
                template,
                concurrency=concurrency,
                request_rate=rate,
                num_requests=self._num_requests(concurrency, rate),
                warmup_requests=self.warmups.at(concurrency or 1),
            )

    @cached_property
    def overrides(self) -> tuple[str, ...]:
        """The overrides that give `+exp=endpoint` the same settings, so that a point can be repeated."""
        settings = self.settings.model_dump(include=_PROTOCOL_KEYS, exclude_defaults=True)
        settings |= {"file": self.file.path} if self.file else {}
        settings |= {f"goodput.{name}": limit for name, limit in settings.pop("goodput", {}).items()}
        body, headers = hide_values(settings.pop("body", {})), settings.pop("headers", None)
        settings |= {f"body.{name}": json.dumps(value) for name, value in body.items()}
        shown = hide_values(dict(self.settings.sent_headers), "headers") if headers else {}
        settings |= {f"headers.{name}": value for name, value in shown.items()}
        lengths = (f"isl={self.cell.isl}", f"osl={self.cell.osl}")
        limits = (f"limits.{name}={limit}" for name, limit in self.limits)
        return (*lengths, *limits, *(f"load.{name}={as_word(value)}" for name, value in settings.items()))

    def _implied_chat(self) -> dict[str, str]:
        """Images, or a `url` that names the chat route, choose the chat API unless the user has chosen."""
        cell, config, settings, file = self.cell, self.config, self.cell.load, self.file
        formats = (config.prompt_format, config.load.prompt_format, cell.row.load.prompt_format)
        if not (config.url_api == "chat" or settings.images) or "api" in settings.given() or "ids" in formats:
            return {}
        if file and file.kind == "prompts":
            chats_already = settings.chat_template or file.chats == len(file.prompts)
        else:
            chats_already = settings.chat_template and config.loadgen != "builtin"
        return {} if chats_already else {"api": "chat", "prompt_format": "text"}

    def _reachable(self, concurrencies: tuple[int, ...], file: PromptFile) -> tuple[int, ...]:
        """Each prompt or session of a file is one user's, so a higher concurrency would be only a label."""
        is_played_once = not (self.settings.duration_s or self.config.simulated)
        users = len(file.sessions) if file.sessions and is_played_once else len(file.prompts)
        if not 0 < users < max(concurrencies):
            return concurrencies
        advice = " Set load.duration_s to play them repeatedly." if file.sessions else ""
        held = counted(users, "session" if file.sessions else "request")
        self.notes.append(
            f"concurrency is lowered to {users}, because {file.path} holds only {held}.{advice}"
        )
        return tuple(dict.fromkeys(min(each, users) for each in concurrencies))

    def _num_requests(self, concurrency: int | None, rate: float | None) -> int:
        count = self.requests.at(concurrency, self.file)
        if rate and not count:
            count = ceil(rate * OPEN_LOOP_S)
        if not 0 < count <= MAX_REQUESTS:
            raise UsageError(
                f"{self.cell}: a point would send {count:,} requests, but it must send from 1 to "
                f"{MAX_REQUESTS:,}. Set num_requests or load.requests_per_user."
            )
        return count

    def _template(self) -> Load:
        """What all the cell's loads have in common. It has no concurrency, rate or request counts yet."""
        settings, isl, osl = self.settings, self.cell.isl, self.cell.osl
        duration_s = settings.duration_s
        if self.config.simulated and (duration_s or self.steady):
            duration_s = min(duration_s or _REHEARSAL_S, _REHEARSAL_S)
        if self.config.simulated:
            isl, osl = min(isl, _REHEARSAL_TOKENS[0]), min(osl, _REHEARSAL_TOKENS[1])
        inputs, outputs = _bounds(isl, settings.input_bounds), _bounds(osl, settings.output_bounds)
        shared = int(inputs[0] * settings.shared_prefix_fraction) if not self.file else 0
        return Load(
            input_tokens=None if self.file else inputs,
            output_tokens=None if settings.prompts == "trace" and not self.config.simulated else outputs,
            num_requests=0,
            arrival=settings.arrival,
            trace_speed=settings.speed if self.on_trace_clock else None,
            api=settings.api,
            prompt_format=settings.prompt_format,
            chat_template=settings.chat_template or settings.api == "chat",
            ignore_eos=settings.ignore_eos,
            running_usage=settings.running_usage,
            shared_prefix_tokens=shared,
            shared_prefixes=settings.shared_prefixes if shared else 1,
            file=self.file,
            seed=settings.seed,
            prompt_salt=settings.prompt_salt,
            goodput=tuple(sorted(settings.goodput.items())),
            max_failed_fraction=settings.max_failed_fraction,
            max_prompt_error=settings.max_prompt_error,
            loadgen="builtin" if self.config.simulated else self.config.loadgen,
            client_processes=settings.client_processes,
            sample_s=settings.sample_s,
            body=json.dumps(settings.body),
            headers=settings.sent_headers,
            images=settings.images,
            image_size=settings.image_size if settings.images else Load.image_size,
            trace_block_tokens=(settings if settings.prompts == "trace" else Load).trace_block_tokens,
            duration_s=duration_s,
            measure=settings.measure,
            tolerance=settings.tolerance,
            limits=self.limits,
        )

    def _with_session_settings(self, load: Load) -> Load:
        settings = self.settings
        return replace(
            load,
            pause_scale=0 if settings.pace == "closed" else 1 / settings.speed,
            start_within=settings.start_within,
            max_idle_s=settings.max_idle_s,
            max_session_idle_s=settings.max_session_idle_s,
            session_headers=settings.session_headers,
        )

    def _search(self) -> Search:
        concurrencies = self.cell.swept.concurrency or ()
        if not self.config.limits:
            raise UsageError("search=true needs limits, such as limits.p99_ttft_ms=2000.")
        if len(set(concurrencies)) < 2 or self.cell.swept.request_rate or self.on_trace_clock:
            raise UsageError(
                f"grid.{self.cell.row_name}: search=true needs a range, such as concurrency=1..1024. "
                "It cannot be used with a request_rate or with a trace's timestamps."
            )
        highest = max(concurrencies)
        if (requests := self._num_requests(highest, None)) < highest:
            raise UsageError(
                f"grid.{self.cell.row_name}: {requests} requests cannot reach a concurrency of {highest}. "
                f"Search up to {requests}, or give more requests."
            )
        if (
            self.file
            and self.file.sessions
            and not self.settings.duration_s
            and len(self.file.sessions) < highest
        ):
            raise UsageError(
                f"grid.{self.cell.row_name}: {len(self.file.sessions)} sessions cannot reach a concurrency "
                f"of {highest}. Search up to their number, or set load.duration_s to play them repeatedly."
            )
        return Search(tuple(sorted(self.config.limits.items())), min(concurrencies), highest)


def _file(settings: LoadSettings, workload: str, config: Config) -> PromptFile | None:
    if settings.prompts == "random":
        if settings.file:
            raise UsageError("load.file needs workload=prompts, workload=trace or workload=sessions.")
        return None
    if not settings.file:
        raise UsageError(f"workload={workload} needs load.file=PATH.")
    if settings.prompts == "sessions":
        file = read_sessions(settings.file, absolute(config.cache_dir) if config.cache_dir else cache_dir())
        return rehearsal_sessions(file.path) if config.simulated else file
    if settings.prompts == "trace":
        return read_prompt_file(settings.file, "trace", settings.trace_block_tokens)
    return read_prompt_file(settings.file, "prompts")


def _counts(exactly: int | None, per_user: int) -> Counts:
    return Counts(per_user=per_user) if exactly is None else Counts(at_least=exactly)


def _bounds(length: int, multiples: tuple[float, float]) -> tuple[int, int]:
    return max(1, int(length * multiples[0])), max(1, int(length * multiples[1]))
