"""Sends a user's own prompts, from a file or from their own class.

Each is an OpenAI request or a data set's conversation. docs/extending.md has an example of a class.
"""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import pairwise, takewhile
from os.path import commonprefix
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import PrivateAttr

from sweep.core import json_records
from sweep.core.errors import Failure, Status, UsageError
from sweep.core.json_records import check_size, read_records
from sweep.core.user_code import file_of
from sweep.model import Load, Point, digest
from sweep.workloads.base import DataFile, Row, Run, Workload
from sweep.workloads.files import FileWorkload, Prompt, digest_of, read_requests, reading, text_turns
from sweep.workloads.lines import CHANGE_THE_PROMPT, DATA_SET_KEYS, LeftOut, LineReader

if TYPE_CHECKING:
    from sweep.load.sources import RequestSpec
    from sweep.workloads.requests import RequestMaker

_TEXT_MARGIN = 0.5  # the share of the text that is new gives only a rough share of its tokens

_TRIED_REQUESTS = 8  # while planning, so that a mistake is found before any server boots


class Survey(NamedTuple):
    """What some prompts need of a server."""

    routes: set[str]
    needs_chat_api: bool  # some have tools or images, say, which only the server can turn into tokens
    has_several_replies: bool
    models: tuple[str, ...]

    @classmethod
    def of(cls, prompts: Iterable[Prompt]) -> "Survey":
        routes, models, needs_chat_api, has_several_replies = set(), set(), False, False
        for prompt in prompts:
            routes.add("chat" if prompt.is_chat else "completions")
            if fields := prompt.fields:
                is_text = text_turns(fields.get("messages", [])) is not None
                needs_chat_api |= not (is_text and CHANGE_THE_PROMPT.isdisjoint(fields))
                has_several_replies |= fields.get("n", 1) != 1
                models.add(fields.get("model"))
        return cls(routes, needs_chat_api, has_several_replies, tuple(sorted(filter(None, models))))


class OwnPrompts(Workload):
    """A workload whose prompts are the user's own text. Its `read` must also set `_survey`."""

    has_own_text = True
    _survey: Survey = PrivateAttr()

    @abstractmethod
    def prompt(self, index: int, seed: int) -> Prompt: ...

    def requests(self, maker: "RequestMaker") -> Iterator["RequestSpec"]:
        return (maker.from_prompt(self.prompt(index, maker.seed)) for index in range(maker.load.num_requests))

    @property
    def routes(self) -> set[str]:
        return {"chat"} if self.templated else self._survey.routes

    def problems(self, load: Load) -> Iterator[str]:
        if self.prompt_format == "ids" and self._survey.needs_chat_api:
            source = self.data.path if self.data else "The workload"
            yield f"{source} has tools, images or template settings, which prompt_format=ids cannot send."
        if self.images:
            yield "load.images adds images to random prompts. A prompt file's lines hold their own."

    def new_tokens(self, point: Point, answered: Sequence[Row], template_tokens: int) -> float:
        seed = point.load.seed(point.sample)
        prompts = (self.prompt(row["index"], seed) for row in answered)
        texts = [json.dumps([prompt.text, prompt.messages, prompt.fields]).encode() for prompt in prompts]
        return new_share(texts) * sum(max(row["input_tokens"] - template_tokens, 0) for row in answered)


def new_share(texts: Sequence[bytes]) -> float:
    """At least this share of the texts' tokens lies after any prefix that two of them have in common."""
    shared = sum(len(commonprefix(pair)) for pair in pairwise(sorted(texts)))  # noqa: RUF071 - no paths
    return _TEXT_MARGIN * (1 - shared / (sum(map(len, texts)) or 1))


class PromptFile(OwnPrompts, FileWorkload):
    _digest_without_models: str | None = PrivateAttr(None)

    def prompt(self, index: int, seed: int) -> Prompt:
        prompt: Prompt = self.records[index]
        return prompt

    def read_file(self, path: Path, run: Run) -> DataFile:
        file, self._survey, self._digest_without_models = _read_prompts(path, path.stat().st_mtime_ns)
        return file

    def content(self, load: Load, served_name: str | None) -> dict[str, Any]:
        """A request that names the served model is the same request as one that names none."""
        if self.data.models == (served_name,):
            return {"file": self._digest_without_models}
        return super().content(load, served_name)


@lru_cache(maxsize=8)  # every cell asks for the same file
def _read_prompts(path: Path, modified: int) -> tuple[DataFile, Survey, str | None]:
    prompts, notes = read_requests(path, partial(prompt_in, reader=LineReader(path.parent)))
    survey = Survey.of(prompts)
    if survey.has_several_replies:
        notes.append(f"{path} asks for several replies to a request (n), whose tokens count as one reply's.")
    file = DataFile(str(path), digest_of(prompts), prompts, tuple(notes), survey.models)
    return file, survey, digest_of(map(_without_model, prompts)) if len(survey.models) == 1 else None


def _without_model(prompt: Prompt) -> Prompt:
    fields = {key: item for key, item in (prompt.fields or {}).items() if key != "model"}
    return replace(prompt, fields=fields)


def prompt_in(record: Any, reader: LineReader) -> tuple[Prompt | None, list[str]]:
    """A request is sent whole. Of a data set's conversation, only what comes before the first reply is."""
    if not (line := reader.read(record)):
        return None, []
    messages, fields, unused = line.messages, line.fields, list(line.rest)
    if line.source in DATA_SET_KEYS:
        messages = list(takewhile(lambda message: message["role"] != "assistant", messages))
        if line.later or len(messages) < len(line.messages):
            unused.append(f"the other turns of {line.source}")
    is_plain = all(
        each.keys() == {"role", "content"} and isinstance(each["content"], str) for each in messages
    )
    turns = tuple((each["role"], each["content"]) for each in messages) if is_plain else ()
    if not is_plain:
        fields["messages"] = messages
    elif isinstance(line.prompt, list):
        fields["prompt"] = line.prompt
    text = line.prompt if isinstance(line.prompt, str) else None
    return Prompt(text, turns, line.max_tokens, fields=fields or None), unused


class CustomWorkload(OwnPrompts):
    """Define `request`, and declare each setting as a field with its type and its default."""

    _notes: list[str] = PrivateAttr()

    @abstractmethod
    def request(self, index: int, random: Random) -> dict[str, Any]:
        """Request number `index`, as a line of a prompt file would give it.

        It must depend only on the settings, `records` and its arguments, as it may be asked for again.
        """

    @property
    def records(self) -> Sequence[Any]:
        """The JSON records of `load.file`, if there is one."""
        return self.data.records if self.data else ()

    def prompt(self, index: int, seed: int) -> Prompt:
        return self._checked_request(index, seed)[0]

    def read(self, run: Run) -> None:
        if self.file:
            with reading(self.file) as path:
                self._data = _read_records(path, path.stat().st_mtime_ns)
        try:
            tried = [self._checked_request(index, seed=0) for index in range(_TRIED_REQUESTS)]
        except Failure as failure:
            raise UsageError(failure.message) from None
        left_out = LeftOut()
        left_out.keys.update(key for _, unused in tried for key in unused)
        self._survey = Survey.of(prompt for prompt, _ in tried)
        self._notes = left_out.notes(f"workload={run.workload_name}")

    def unused_settings(self) -> dict[str, str]:
        return dict.fromkeys(("isl", "input_bounds"), "the workload gives the prompts")

    def notes(self) -> Sequence[str]:
        return self._notes

    def _checked_request(self, index: int, seed: int) -> tuple[Prompt, list[str]]:
        place = f"Request {index} of {type(self).__name__}"
        try:
            request = self.request(index, Random(f"{seed} {index}"))
        except Exception as error:  # a user's code can raise anything
            file = file_of(type(self))
            raise Failure(
                Status.BAD_PROMPTS, f"{place} failed. {file.explain(error) if file else error}"
            ) from None
        try:
            prompt, unused = prompt_in(request, LineReader(Path()))
        except (ValueError, TypeError) as error:  # the second is for a value that JSON cannot hold
            raise Failure(Status.BAD_PROMPTS, f"{place} cannot be sent: {error}.") from None
        if prompt is None:
            raise Failure(Status.BAD_PROMPTS, f"{place} cannot be sent: it has no user's message.")
        return prompt, unused


@lru_cache(maxsize=8)  # every cell asks for the same file
def _read_records(path: Path, modified: int) -> DataFile:
    check_size(path, [path], json_records.MAX_BYTES)
    records = [record for _, record in read_records(path, json_records.MAX_BYTES)]
    return DataFile(str(path), digest(records), records)
