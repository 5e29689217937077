"""What every eval has in common. docs/extending.md shows how to write one.

Planning imports this file and each chosen eval's, so they import slow libraries only where they use them.
"""

import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from hashlib import file_digest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr

from sweep.columns.evals import GradedReply, is_cut_off
from sweep.core.errors import Status, UsageError
from sweep.core.fields import ConfigBlock, Fraction, Positive
from sweep.core.files import absolute
from sweep.core.redact import hide_values
from sweep.core.user_code import choice_of, code_id, file_of, naming_the_line
from sweep.model.conditions import When
from sweep.model.ids import digest

if TYPE_CHECKING:
    from sweep.evals.client import EvalClient
    from sweep.model.server import Server

MAX_FAILED_FRACTION = 0.05
_WHERE_IT_RUNS = {"name", "when", "at", "min_concurrency"}  # the keys that do not change what is asked
_PLAIN_WORD = re.compile(r"(?!null$)[\w./-]+")
_HIDDEN = re.compile(r"\.|__pycache__$")
# A server with no reasoning parser leaves these in the reply. The chat template may have written the first.
_THINKING = re.compile(r"<(?:\w+:)?think>|\[THINK\]|◁think▷")
_THOUGHT = re.compile(r".*(?:</(?:\w+:)?think>|\[/THINK\]|◁/think▷)", re.DOTALL)
# The words in which vLLM and SGLang refuse a request for want of something, and what to do about it.
_REFUSALS = {
    r"tool-call-parser": "It has no tool parser. Give it --enable-auto-tool-choice and --tool-call-parser.",
    r"provide a chat template|chat_template is not set": "It has no chat template. Give it --chat-template.",
    r"not a multimodal model|At most 0 image": (
        "It takes no images. It needs a multimodal model, with no --language-model-only, "
        "and no --limit-mm-per-prompt of 0."
    ),
    r"(maximum|model's) context length|maximum allowed length": (
        "Its context is too short. Raise --max-model-len on vLLM, or --context-length and "
        "--max-total-tokens on SGLang."
    ),
}

Columns = dict[str, Any]  # of the evals table; what was not measured is absent


@dataclass(frozen=True)
class Question:
    text: str  # the whole prompt, worked examples included
    expected: str
    picture: str | None = None  # a data URL
    rehearsed: str | None = None  # what the stand-in server replies, if `expected` alone would not do

    def __post_init__(self) -> None:
        if not (isinstance(self.text, str) and isinstance(self.expected, str)):
            raise TypeError("a question's text and its expected answer must both be str")


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Any  # JSON text, unless the server is at fault


@dataclass(frozen=True)
class Reply:
    text: str = ""
    finish_reason: str | None = None
    error: str | None = None
    turned_away: bool = False  # by a gateway or a full queue
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    prompt_tokens: int | None = None  # as the server counted them
    http_status: int | None = None
    body: bytes = field(default=b"", repr=False)  # the whole response, if its status was a success


class Unsupported(Exception):
    """The server lacks what an eval needs. The message names the flag that would provide it."""


@dataclass(frozen=True)
class Grade:
    columns: Columns
    answers: list[GradedReply] = field(default_factory=list)


class Eval(ConfigBlock, ABC):
    """A file in conf/eval. Its keys are this class's fields, and a subclass may add more.

    The driver calls `load_questions` before any GPU is taken. The questions then travel to the server's node,
    which needs no data files, and `run` is called there.
    """

    name: str
    protocol: str | None = None
    questions: Positive | None = None  # None asks them all
    concurrency: Annotated[Positive, Field(le=4096)] | None = None
    floor: Fraction | None = None
    data: str | None = None  # a file or a folder, which counts in the id by its content
    when: When = When()
    at: Literal["each_server", "highest_and_median"] = "each_server"
    min_concurrency: Positive = 1

    phases: ClassVar[tuple[str, ...]] = ("batch",)  # "serial" asks the questions one at a time
    scored_phases: ClassVar[tuple[str, ...]] = ("batch",)
    default_floor: ClassVar[float | None] = None
    has_own_test: ClassVar[bool] = False  # true if `failure` can fail a server that has no floor
    unused_keys: ClassVar[Mapping[str, str]] = {}  # each with the reason

    _data_digest: str | None = PrivateAttr(None)
    _is_rehearsed: bool = PrivateAttr(False)

    # What to ask, and how to read the replies.

    @abstractmethod
    def load_questions(self) -> Sequence[Question]:
        """Reads or downloads what the eval needs, or raises UsageError. `stage` and `check` call it too."""

    def rehearsal_questions(self) -> Sequence[Question]:
        """An eval that downloads its questions makes some up here."""
        return self.load_questions()

    def request(self, question: Question, context: int | None) -> dict[str, Any]:
        """The request's body, without the model. With `prompt` for `messages`, it is a plain completion."""
        content: Any = question.text
        if question.picture:
            picture = {"type": "image_url", "image_url": {"url": question.picture}}
            content = [picture, {"type": "text", "text": question.text}]
        budget = min(context // 2, 2048) if context else 2048  # a model may think before a short answer
        return {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": budget}

    def read(self, reply: Reply) -> str | None:
        """The answer to compare with the expected one, or None if the reply holds none."""
        return reply.text.strip()

    def readable(self, reply: Reply) -> Reply:
        """The reply as `read` is given it. A model's reasoning is not its answer, so it is kept apart."""
        thought = _THOUGHT.match(reply.text)
        done = thought.end() if thought else 0
        thinking = _THINKING.search(reply.text, done)
        unfinished = thinking.start() if thinking else len(reply.text)
        reasoning = reply.reasoning + reply.text[:done] + reply.text[unfinished:]
        return replace(reply, text=reply.text[done:unfinished], reasoning=reasoning)

    # Running it, and whether it passed.

    def grade(self, questions: Sequence[Question], client: "EvalClient") -> Grade:
        """An exception in a user's own eval fails this one row, and says nothing about the server."""
        try:
            with naming_the_line():
                try:
                    return self.run(questions, client)
                except Unsupported as lack:
                    return Grade({"status": Status.UNSUPPORTED, "error": str(lack)})
        except UsageError as error:
            return Grade({"status": Status.RUNNER_ERROR, "error": str(error)})

    def run(self, questions: Sequence[Question], client: "EvalClient") -> Grade:
        """An eval that has a client or a harness of its own replaces this, and uses `client.target`."""
        requests = self.requests(questions, client.context)
        answers, turned_away = [], 0
        for phase in self.phases:
            replies = client.ask(requests, 1 if phase == "serial" else self.concurrency or 1)
            turned_away += sum(reply.turned_away for reply in replies)
            for number, (question, reply) in enumerate(zip(questions, replies, strict=True)):
                answers.append(self._graded(number, phase, question, reply))
        return self.judge(answers, turned_away)

    def requests(self, questions: Sequence[Question], context: int | None) -> list[dict[str, Any]]:
        requests = [self.request(question, context) for question in questions]
        if self._is_rehearsed:
            for request, question in zip(requests, questions, strict=True):
                request["rehearsed_reply"] = question.rehearsed or question.expected
        return requests

    def judge(self, answers: list[GradedReply], turned_away: int = 0, scores: Columns | None = None) -> Grade:
        """The row that these answers earn. `turned_away` counts the failed ones that no model saw.

        `scores` are given if another program has worked them out.
        """
        scored, defects = answered(answers, *self.scored_phases), Counter(map(_defect, answers))
        columns: Columns = {"questions": len(scored), "correct": _correct(scored)}
        columns["wrong"] = sum(not (answer["correct"] or is_cut_off(answer)) for answer in scored)
        columns |= {defect: defects[defect] for defect in ("truncated", "unparsed", "failed")}
        errors = [answer["error"] for answer in answers if answer["error"] is not None]
        if len(errors) > MAX_FAILED_FRACTION * len(answers):
            # A server that never saw the questions has not failed them, so its points are not marked.
            status = Status.REQUESTS_FAILED if turned_away == len(errors) else Status.CHECK_FAILED
            counts = f"{len(errors)} of {len(answers)} requests failed"
            cause = f"{counts}, so there is no score. The first: {errors[0]}"
            if remedy := remedy_for(errors):
                status, cause = Status.UNSUPPORTED, f"The server cannot take this eval. {remedy} {cause}"
            return Grade({"status": status, "error": cause} | columns, answers)
        columns |= scores or self.scores(answers)
        error = self.failure(columns)
        status = Status.CHECK_FAILED if error else Status.OK
        return Grade({"status": status, "error": error} | columns, answers)

    def scores(self, answers: Sequence[GradedReply]) -> Columns:
        scored = answered(answers, *self.scored_phases)
        low, high = wilson_interval(_correct(scored), len(scored))
        scores = {"score": _correct(scored) / len(scored), "score_low": low, "score_high": high}
        if serial := answered(answers, "serial"):
            scores["serial_score"] = _correct(serial) / len(serial)
        return scores

    def failure(self, columns: Columns) -> str | None:
        """Why the server fails the eval, if it does."""
        return self.below_floor(columns, "score")

    def below_floor(self, columns: Columns, score: str) -> str | None:
        floor = self.default_floor if self.floor is None else self.floor
        if floor is None or columns[score] >= floor:
            return None
        defects = "{truncated} truncated, {unparsed} unparsed, {failed} failed".format_map(columns)
        title = score.replace("_", " ")
        failure = f"The {title} of {columns[score]:.4g} is below the floor of {floor:g} ({defects})."
        return f"{failure} {self.cut_off_note(columns)}".strip()

    def cut_off_note(self, columns: Columns) -> str:
        """Tells the replies that ran out of tokens from the wrong ones, if there are any."""
        if columns.get("wrong") is None:  # a harness's partial marks and a user's own `run` count none
            return ""
        cut_off = columns["questions"] - columns["correct"] - columns["wrong"]
        counts = f"Replies that ran out of tokens: {cut_off}. Wrong ones: {columns['wrong']}."
        return f"{counts} {self.budget_advice()}".strip() if cut_off else ""

    def budget_advice(self) -> str:
        return ""

    @property
    def has_pass_mark(self) -> bool:
        """False if any score would do. The eval then measures the server, but does not pass it."""
        return self.has_own_test or bool(self.default_floor if self.floor is None else self.floor)

    def _graded(self, number: int, phase: str, question: Question, reply: Reply) -> GradedReply:
        """What a truncated reply says after its reasoning is still read."""
        reply = self.readable(reply)
        read = None if reply.error else self.read(reply)
        if not isinstance(read, str | int | None):  # as text, it might never equal the expected answer
            raise UsageError(f"eval.{self.name}: read should return a str, not a {type(read).__name__}.")
        parsed = None if read is None else str(read)
        return {
            "question": number,
            "phase": phase,
            "text": question.text,
            "expected": question.expected,
            "reply": None if reply.error else reply.text,
            "reasoning": reply.reasoning or None,
            "parsed": parsed,
            "finish_reason": reply.finish_reason,
            "error": reply.error,
            "correct": parsed == question.expected,
        }

    # Planning it.

    def planned(self, concurrency: int, floors: Mapping[Any, float]) -> Self:
        """As it runs after a point of this concurrency, on a model whose file sets these `floors`."""
        data = absolute(self.data) if self.data else None
        floor = self.model_floor(floors) if self.floor is None else self.floor
        changes = {"concurrency": self.concurrency or concurrency, "floor": floor, "data": data and str(data)}
        planned = self.model_copy(update=changes)
        planned._data_digest = self.digest_data(data) if data else None
        return planned

    def check_server(self, server: "Server") -> None:
        """Raises Unsupported if the flags of a server that is to be booted show that it lacks something."""

    def model_floor(self, floors: Mapping[Any, float]) -> float | None:
        return None

    def digest_data(self, data: Path) -> str:
        """What cannot be read is left out here. The run reports it when it loads the questions."""
        digests = {}
        for path in data_files(data):
            with suppress(OSError):
                if path.is_file():
                    digests[str(path.relative_to(data))] = _file_digest(path, path.stat().st_mtime_ns)
        return digest(digests)

    def rehearsed(self) -> Self:
        """As it runs on the stand-in server, which is told each question's right reply."""
        rehearsed = self.model_copy()
        rehearsed._is_rehearsed = True
        return rehearsed

    def prepare(self) -> Sequence[Question]:
        with naming_the_line():
            questions = list(self.rehearsal_questions() if self._is_rehearsed else self.load_questions())
        if not (questions and all(isinstance(question, Question) for question in questions)):
            raise UsageError(f"eval.{self.name}: load_questions should give one or more of Question.")
        return questions[: self.questions]

    @property
    def expected_questions(self) -> int:
        """A guess at their number, for estimates of the time left."""
        return self.questions or self.concurrency or 1

    @property
    def kind(self) -> str:
        """The module of a bundled eval, or the `_target_` of a user's own."""
        file = file_of(type(self))
        return f"{file.module}.{type(self).__name__}" if file else self.__module__.rpartition(".")[2]

    @property
    def content(self) -> dict[str, Any]:
        """What counts towards an id. Data and code count by their content, so that they can be moved."""
        content = {"kind": code_id(type(self)) or self.kind, **self._settings()}
        content.pop("data", None)
        return content | {"data_digest": self._data_digest} if self._data_digest else content

    def columns(self) -> Columns:
        """Scores are compared only under one protocol. A user's code and its own keys are one by default."""
        protocol, code = self.protocol, code_id(type(self))
        if code and not protocol:
            own = {key: value for key, value in self._settings().items() if key not in Eval.model_fields}
            protocol = digest(code, own)[:8]
        return {
            "eval": self.name,
            "kind": self.kind,
            "protocol": protocol,
            "concurrency": self.concurrency,
            "floor": self.floor,
            "has_pass_mark": self.has_pass_mark,
        }

    def overrides(self) -> list[str]:
        """The words of a command that runs it again. They need no YAML file of the user's."""
        settings = self._settings()
        if file_of(type(self)):
            name = re.sub(r"[./]", "_", self.name)
            choice = choice_of(type(self), "eval", name)
        else:
            name, preset = self.bundled_file()
            choice = [f"eval={name}"]
            settings = dict.fromkeys(preset) | settings
            settings = {key: value for key, value in settings.items() if value != preset.get(key)}
        return [*choice, *(f"eval.{name}.{key}={_typed(value)}" for key, value in settings.items())]

    def bundled_file(self) -> tuple[str, dict[str, Any]]:
        """The name of the file in conf/eval that has this kind, and what it sets besides a concurrency."""
        return self.kind, {}

    def _settings(self) -> dict[str, Any]:
        return dict(hide_values(self.model_dump(mode="json", exclude=_WHERE_IT_RUNS, exclude_defaults=True)))


def answered(answers: Sequence[GradedReply], *phases: str) -> list[GradedReply]:
    """A request that failed is neither a right answer nor a wrong one."""
    return [answer for answer in answers if answer["phase"] in phases and answer["error"] is None]


def data_files(data: Path) -> list[Path]:
    """A file itself, or those in a folder. What git, Jupyter and Python keep there is no part of the data."""
    if not data.is_dir():
        return [data]
    names = sorted(path.relative_to(data) for path in data.rglob("*") if path.is_file())
    return [data / name for name in names if not any(map(_HIDDEN.match, name.parts))]


def wilson_interval(correct: int, questions: int) -> tuple[float, float]:
    from scipy.stats import binomtest

    low, high = binomtest(correct, questions).proportion_ci(0.95, method="wilson")
    return float(low), float(high)


def remedy_for(errors: Sequence[str]) -> str | None:
    """What the server lacks, if that is why all of these requests failed."""
    for words, remedy in _REFUSALS.items():
        if all(re.search(words, error) for error in errors):
            return remedy
    return None


def _correct(answers: Sequence[GradedReply]) -> int:
    return sum(answer["correct"] for answer in answers)


def _defect(answer: GradedReply) -> str | None:
    """Which one of the three counts of bad replies this one adds to, if any."""
    if answer["error"] is not None:
        return "failed"
    if answer["finish_reason"] == "length":
        return "truncated"
    return "unparsed" if answer["parsed"] is None else None


@lru_cache(maxsize=4096)  # every server's eval asks for the same files
def _file_digest(path: Path, modified: int) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def _typed(value: Any) -> str:
    return value if isinstance(value, str) and _PLAIN_WORD.fullmatch(value) else json.dumps(value)
