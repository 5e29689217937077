"""Stores the log-probabilities with which a server continues some text, alone and in a full batch.

It has no score: `sweep.analysis.divergence` compares what two servers stored. It asks only for those of the
tokens that are written. A decode worker never computes a prompt's own, and a batch of those takes gigabytes.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self
from uuid import uuid4

import msgspec
from pydantic import Field

from sweep.analysis.divergence import own_variation
from sweep.columns.evals import GradedReply
from sweep.core.errors import Status, UsageError
from sweep.core.files import read_text
from sweep.core.json_records import check_size, read_records, refusing_at
from sweep.evals.base import Columns, Eval, Grade, Question, Reply, Unsupported, data_files
from sweep.model.ids import digest

if TYPE_CHECKING:
    from sweep.evals.client import EvalClient

METHOD = "1"  # raise it when the shipped text or the cutting changes, so that old rows stay apart
PROMPTS = 64
TOP_TOKENS = 5  # the most that OpenAI's API allows, and so the most that every router passes on
MAX_OWN_DIVERGENCE = 0.25  # nats; no rounding takes a server this far from itself
_LEAST_BATCH = 32
_MAX_DATA_BYTES = 2**26
_TEXT = Path(__file__).with_suffix(".txt")
_LENGTHS = (60, 120, 240, 480)  # of most prompts, in characters
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly, however many are taken
_FRAGMENT = "\N{REPLACEMENT CHARACTER}"
_REFUSALS = (400, 404, 405, 422, 501)
_HOW_TO_GET_THEM = (
    f"eval=drift needs /v1/completions with logprobs={TOP_TOKENS}. On vLLM, --max-logprobs must be at least "
    f"{TOP_TOKENS}, and --logprobs-mode must be raw_logprobs. "
    "SGLang returns none with --speculative-algorithm UNO."
)


class _Logprobs(msgspec.Struct):
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None  # SGLang writes NaN and infinity as null
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Choice(msgspec.Struct):
    logprobs: _Logprobs | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]
    usage: _Usage | None = None


class _NotANumber(Exception):
    pass


class Drift(Eval):
    """`data` is a text file, a file of JSON records with a `text` or a `prompt`, or a folder of those."""

    tokens: Annotated[int, Field(ge=2, le=4096)] = 16  # of each reply in the batch; alone, half as many

    phases = ("serial", "batch")
    unused_keys: ClassVar[Mapping[str, str]] = {
        "protocol": "it asks no GSM8K questions",
        "floor": "it has no score, and verdict.max_drift says how far two servers may differ",
    }

    def load_questions(self) -> list[Question]:
        text = self._own_text(Path(self.data)) if self.data else read_text(_TEXT)
        return [Question(_cut(text, number), expected="") for number in range(self.expected_questions)]

    def _own_text(self, data: Path) -> str:
        try:
            files = data_files(data)
            check_size(data, files, _MAX_DATA_BYTES)
            text = "\n\n".join(passage for path in files for passage in _passages(path))
        except (OSError, UnicodeDecodeError) as error:
            raise UsageError(f"eval.{self.name}.data: cannot read {data}: {error}.") from None
        if len(text.strip()) < 2 * _LENGTHS[-1]:
            raise UsageError(
                f"eval.{self.name}.data: {data} needs at least {2 * _LENGTHS[-1]} characters of text."
            )
        return text

    def run(self, questions: Sequence[Question], client: "EvalClient") -> Grade:
        asked = [each for each in enumerate(questions) if self._fits(each[1], client.context)]
        if not asked:
            raise UsageError(
                f"eval.{self.name}: no prompt leaves room for {self.tokens} tokens in the context."
            )
        salted, users = _probe(client, asked[0][1]), self.concurrency or 1
        passes = (
            ("serial", asked[: math.ceil(len(asked) / 2)], max(self.tokens // 2, 2), 1),
            ("batch", list(islice(cycle(asked), max(len(asked), users))), self.tokens, users),
        )
        answers, turned_away, not_numbers = [], 0, 0
        for phase, prompts, tokens, concurrency in passes:
            replies = client.ask([_request(each, tokens, salted) for _, each in prompts], concurrency)
            turned_away += sum(reply.turned_away for reply in replies)
            for (number, question), reply in zip(prompts, replies, strict=True):
                answer = self._graded(number, phase, question, reply)
                answer["prompt_tokens"] = reply.prompt_tokens
                try:
                    answer["tokens"], answer["top_logprobs"] = _read(reply)
                except _NotANumber:
                    answer["error"] = "its log-probabilities are not numbers"
                    not_numbers += 1
                answers.append(answer)
        if not_numbers:
            error = f"{not_numbers} of {len(answers)} replies have NaN for a log-probability."
            return Grade({"status": Status.CHECK_FAILED, "error": error, "failed": not_numbers}, answers)
        grade = self.judge(answers, turned_away)
        return Grade(grade.columns | dict.fromkeys(("correct", "wrong", "truncated", "unparsed")), answers)

    def readable(self, reply: Reply) -> Reply:
        return reply

    def read(self, reply: Reply) -> None:
        """No reply is right or wrong."""

    def _fits(self, question: Question, context: int | None) -> bool:
        """Few texts have a token for every two bytes. A cut prompt could not be compared with a whole one."""
        return context is None or len(question.text.encode()) // 2 + self.tokens < context

    def scores(self, answers: Sequence[GradedReply]) -> Columns:
        own = own_variation(answers)
        return {"own_divergence": own.mean, "own_top_changes": own.top_changes}

    def failure(self, columns: Columns) -> str | None:
        if columns["own_divergence"] <= MAX_OWN_DIVERGENCE:
            return None
        return (
            f"The server computes something else in a batch than alone: they diverge by "
            f"{columns['own_divergence']:.2g} nats, where the limit is {MAX_OWN_DIVERGENCE}."
        )

    def planned(self, concurrency: int, floors: Mapping[Any, float]) -> Self:
        return super().planned(max(concurrency, _LEAST_BATCH), floors)

    @property
    def expected_questions(self) -> int:
        return self.questions or PROMPTS

    @property
    def content(self) -> dict[str, Any]:
        return super().content | {"protocol": METHOD}

    def columns(self) -> Columns:
        """Rows of other text have nothing to compare."""
        return super().columns() | {"protocol": digest(METHOD, self._data_digest)[:8] if self.data else None}


def _passages(path: Path) -> Iterator[str]:
    if not {".json", ".jsonl"} & set(path.suffixes):
        yield read_text(path)
        return
    for place, record in read_records(path, _MAX_DATA_BYTES):
        with refusing_at(path, place):
            text = record.get("text", record.get("prompt")) if isinstance(record, dict) else record
            if not isinstance(text, str):
                raise ValueError("it needs a 'text' or a 'prompt' that is text")
            text.encode()  # raises for text that cannot be sent
        yield text


def _cut(text: str, number: int) -> str:
    """A stretch of the text. A few are long, for the faults that only a long context shows."""
    length = _LENGTHS[number % len(_LENGTHS)]
    if number % 16 == 15:
        length = 12_000 if number % 64 == 31 else 2_400
    length = min(length, len(text) * 9 // 10)
    end = length + int((number + 1) * _GOLDEN % 1 * (len(text) - length))
    # Half a word, or a word with its closing space, is text that a model has seldom seen.
    return re.sub(r"\A\S{0,20}\s+|\s+\S{0,20}\Z", "", text[end - length : end]) or text.strip()[:length]


def _request(question: Question, tokens: int, salted: bool) -> dict[str, Any]:
    """A salt of its own keeps a request from finding its prompt in the prefix cache."""
    request = {"prompt": question.text, "max_tokens": tokens, "temperature": 0, "logprobs": TOP_TOKENS}
    return request | {"cache_salt": uuid4().hex} if salted else request


def _probe(client: "EvalClient", question: Question) -> bool:
    """Returns whether the server takes a `cache_salt`, which is no part of OpenAI's API."""
    for salted in (True, False):
        [reply] = client.ask([_request(question, 2, salted)], 1)
        if reply.http_status not in _REFUSALS or _is_vllms_nan(reply):
            return salted
    raise Unsupported(f"{_HOW_TO_GET_THEM} The server said: {reply.error}")


def _is_vllms_nan(reply: Reply) -> bool:
    """vLLM cannot write NaN into its response, and passes on the complaint of Python's json."""
    return "Out of range float values" in (reply.error or "")


def _read(reply: Reply) -> tuple[list[str], list[dict[str, float]]]:
    """The reply's tokens, and the likeliest tokens at each of them."""
    if _is_vllms_nan(reply):
        raise _NotANumber
    if reply.error:
        return [], []
    tokens, distributions = [], []
    for token, logprob, top in _steps(reply):
        if logprob is None:
            raise _NotANumber
        if not top:
            raise Unsupported(f"The server lists no likeliest tokens. {_HOW_TO_GET_THEM}")
        listed = _listed(top | {token: logprob})  # of tokens that are spelt alike, SGLang lists the last
        if max(listed.values()) > 0.01 or sum(map(math.exp, listed.values())) > 1.1:
            raise Unsupported(f"The server returns logits, not log-probabilities. {_HOW_TO_GET_THEM}")
        tokens.append(_spelt(token))
        distributions.append(listed)
        if tokens[-1] == _FRAGMENT:  # two replies could part here unseen
            break
    return tokens, distributions


def _steps(reply: Reply) -> list[tuple[str, float | None, dict[str, float | None] | None]]:
    try:
        body = msgspec.json.decode(reply.body, type=_Completion)
        found = body.choices[0].logprobs or _Logprobs()
        steps = list(
            zip(found.tokens or (), found.token_logprobs or (), found.top_logprobs or (), strict=True)
        )
    except ValueError:
        raise Unsupported(f"The server's log-probabilities cannot be read. {_HOW_TO_GET_THEM}") from None
    if reply.text and not steps:
        raise Unsupported(f"The server's reply has no log-probabilities. {_HOW_TO_GET_THEM}")
    written = (body.usage.completion_tokens or 0) if body.usage else 0
    if len(steps) < written - 1:  # the token that ends a reply may be left out
        raise Unsupported(f"Only {len(steps)} of {written} tokens have log-probabilities. {_HOW_TO_GET_THEM}")
    return steps


def _listed(top: Mapping[str, float | None]) -> dict[str, float]:
    """The likeliest first, with only the likeliest of those that are spelt alike."""
    known = [(logprob, token) for token, logprob in top.items() if logprob is not None]
    listed: dict[str, float] = {}
    for logprob, token in sorted(known, reverse=True):
        listed.setdefault(_spelt(token), logprob)
    return listed


def _spelt(token: str) -> str:
    """A token may be only a part of a character. vLLM spells that as nothing, and SGLang in Latin-1."""
    is_fragment = not token or _FRAGMENT in token or re.fullmatch(r" ?[\x80-\xff]+", token)
    return _FRAGMENT if is_fragment else token


EVAL = Drift
