"""Plays recorded agent sessions or conversations. `concurrency` counts sessions."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, Self

from pydantic import AfterValidator

from sweep.core.fields import Amount, Fraction, Several
from sweep.core.words import counted
from sweep.model import Point
from sweep.model.load import MAX_REQUESTS, Counts, HeaderName, Load
from sweep.workloads.base import DataFile, Row, Run, UserLimit
from sweep.workloads.files import FileWorkload
from sweep.workloads.prompts import new_share
from sweep.workloads.trace import Pace

if TYPE_CHECKING:
    from sweep.core.tokenizer import Tokenizer
    from sweep.workloads.requests import RequestMaker
    from sweep.workloads.sender import Clients, Sender

_Span = Annotated[tuple[Fraction, Fraction], AfterValidator(lambda ends: (min(ends), max(ends)))]


class Sessions(Pace, FileWorkload):
    start_within: _Span | None = None
    max_idle_s: Amount = 10
    max_session_idle_s: Amount = 300
    session_headers: Several[HeaderName] = ("X-Correlation-ID", "X-Session-ID", "X-SMG-Routing-Key")

    has_own_text = True

    @property
    def pause_scale(self) -> float:
        return 0 if self.pace == "closed" else 1 / self.speed

    def requests(self, maker: "RequestMaker") -> NoReturn:
        raise NotImplementedError(
            "A call depends on how earlier ones ended, so sessions have their own sender."
        )

    def sender(self, point: Point, model: str, tokenizer: "Tokenizer", clients: "Clients") -> "Sender":
        from sweep.workloads.sessions.sender import SessionSender

        return SessionSender(self, point, model, tokenizer, clients)

    def read_file(self, path: Path, run: Run) -> DataFile:
        from sweep.workloads.sessions.files import read_sessions

        assert self.file
        return read_sessions(self.file, run.cache_dir)

    def rehearsed(self) -> Self:
        from sweep.workloads.sessions.files import made_up_sessions

        rehearsed = super().rehearsed()
        rehearsed._data = made_up_sessions(self.data.path)
        return rehearsed

    def request_counts(self, usual: Counts, exactly: int | None) -> Counts:
        if self.duration_s or self.measure == "steady":
            return usual
        calls = self.records.calls or MAX_REQUESTS  # none are known before a download
        return Counts(at_least=min(exactly or calls, calls))

    def user_limit(self) -> UserLimit | None:
        if self.duration_s or self._is_rehearsed or not self.records:
            return None
        users = len(self.records)
        held = f"{self.data.path} holds only {counted(users, 'session')}."
        return UserLimit(users, f"{held} Set load.duration_s to play them repeatedly.")

    def content(self, load: Load, served_name: str | None) -> dict[str, Any]:
        pauses = {} if self.pause_scale == 1 else {"pause_scale": self.pause_scale}
        own = self.changed(["start_within", "max_idle_s", "max_session_idle_s", "session_headers"])
        return super().content(load, served_name) | pauses | own

    def unused_settings(self) -> dict[str, str]:
        return {
            **super().unused_settings(),
            **self.unused_speed(),
            "requests_per_user": "the sessions give the number of calls",
            "client_processes": "one process plays all the sessions",
        }

    def problems(self, load: Load) -> Iterator[str]:
        if load.request_rate:
            yield "Sessions set their own pace, so they take a concurrency and no request_rate."
        if self.api != "chat":
            yield "Sessions are sent as messages, so they need load.api=chat."
        if load.is_steady:
            yield "Sessions have no steady state. In place of load.measure=steady, set load.duration_s."
        if self.images:
            yield "load.images adds images to random prompts, not to sessions."
        if self.start_within and not self.duration_s:
            yield "load.start_within needs load.duration_s."

    def new_tokens(self, point: Point, answered: Sequence[Row], template_tokens: int) -> float:
        """A call may find its stream's last prompt and reply. Two conversations may also begin alike."""
        total, last_turns = 0, {}
        held: dict[object, int] = {}  # by stream
        for row in answered:
            stream = (row["play"], row["subagent"])
            if stream in held or not row["turn"]:  # otherwise it follows the warm-up, or a failure
                known = max(held.get(stream, 0), row["ideal_cached_tokens"])
                total += max(row["input_tokens"] - known - template_tokens, 0)
            held[stream] = row["input_tokens"] + row["output_tokens"]
            last_turns[row["play"]] = row["turn"]
        texts = [self.records[play % len(self.records)].text_up_to(turn) for play, turn in last_turns.items()]
        return new_share(texts) * total
