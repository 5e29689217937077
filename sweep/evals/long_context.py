"""Hides a code at several depths of prompts, with lengths up to the server's context, and asks for it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from random import Random
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, cast

from pydantic import Field

from sweep.columns.evals import GradedReply, is_cut_off
from sweep.core.errors import Status
from sweep.core.fields import Fraction, Positive, Several
from sweep.engines import engine_names, get_engine
from sweep.evals.base import Grade, Question, Reply, Unsupported
from sweep.evals.sampled import SampledEval
from sweep.model.server import Server

if TYPE_CHECKING:
    from sweep.evals.client import EvalClient

_SHORTEST = 256
_FIRST_LENGTH = 1024
_MOST_BUDGET = 2048
_SLACK = 32  # tokens by which a prompt may differ from its length
_REHEARSED_CONTEXT = 8192
_TRIES = 3  # a model may miss one code by chance

_NEEDLE = "The vault's secret code is {}."
_QUESTION = "\n\nWhat is the vault's secret code, according to the text above? Reply with the number only."
_FILLER = (
    "The ferry left the harbour before dawn.",
    "A cold wind moved through the orchard.",
    "The baker opened her shutters and swept the step.",
    "Rain had filled the ditch beside the road.",
    "Nobody was waiting at the station.",
    "The old bridge was closed for repairs.",
    "Children ran along the top of the wall.",
    "Smoke rose from a farm across the valley.",
    "The market was quiet for most of the morning.",
    "A dog slept in the shade of a cart.",
    "The river turned brown after the storm.",
    "Lamps were lit along the main street.",
)


@dataclass(frozen=True)
class Needle(Question):
    """One place to hide a code. The prompts are made on the server's node, which knows its context."""

    depth: float = 0
    sample: int = 0


class Haystack(NamedTuple):
    """The tokens of a prompt's parts. Each round of filler has every sentence once, so all are as long."""

    fixed: int
    each_round: int

    def question(self, length: int, needle: Needle) -> Question:
        random = Random(f"{length} {needle.depth:g} {needle.sample}")
        code = str(random.randrange(100_000, 1_000_000))
        count = max(length - self.fixed, 0) * len(_FILLER) // self.each_round
        return Question(_prompt(count, needle.depth, code, random), code)


def _prompt(sentences: int, depth: float, code: str, random: Random) -> str:
    filler: list[str] = []
    while len(filler) < sentences:
        filler += random.sample(_FILLER, len(_FILLER))
    before = round(depth * sentences)
    return " ".join([*filler[:before], _NEEDLE.format(code), *filler[before:sentences]]) + _QUESTION


class LongContext(SampledEval):
    lengths: Several[Annotated[Positive, Field(ge=_SHORTEST, le=2**24)]] | None = None  # of the prompts
    depths: Several[Fraction] = (0, 0.25, 0.5, 0.75, 1)
    samples: Annotated[Positive, Field(le=100)] = 1  # at each length and depth

    default_floor = 0.9
    has_own_test = True
    unused_keys = {"data": "it makes its own questions"}  # noqa: RUF012 - the base declares it a ClassVar

    def load_questions(self) -> list[Needle]:
        places = product(range(self.samples), sorted(set(self.depths)))
        return [Needle(_QUESTION, "", depth=depth, sample=sample) for sample, depth in places]

    @property
    def expected_questions(self) -> int:
        return len(self.lengths or range(8)) * len(self.load_questions()[: self.questions])

    def read(self, reply: Reply) -> str | None:
        code = re.search(r"(?<!\d)\d{6}(?!\d)", reply.text.replace(",", ""))
        return code[0] if code else None

    def check_server(self, server: Server) -> None:
        if server.context:
            self._lengths(server.context, server.engine)

    def run(self, questions: Sequence[Question], client: "EvalClient") -> Grade:
        context = client.context or (_REHEARSED_CONTEXT if self._is_rehearsed and not self.lengths else None)
        lengths, haystack = self._lengths(context, client.engine), self._measured_haystack(client)
        answers: list[GradedReply] = []
        turned_away = 0
        for length in lengths:  # one at a time, as all the prompts together could fill the memory
            needles = cast(Sequence[Needle], questions)
            found, replies = self._ask(client, haystack, length, needles, "batch", len(answers))
            answers += found
            turned_away += sum(reply.turned_away for reply in replies)
        columns = self.judge(answers, turned_away).columns
        if "score" not in columns:
            return Grade(columns, answers)
        probes: list[GradedReply] = []
        if limit := self._limit(client, haystack, answers, probes):
            kept, lost = limit
            error = (
                f"The start of long prompts is lost. A code at the very start was found in a prompt of "
                f"{kept:,} tokens, but never in one of {lost:,}, while deeper codes still were."
            )
            columns |= {"status": Status.CHECK_FAILED, "error": error, "kept_tokens": kept}
        return Grade(columns, answers + probes)

    def _lengths(self, context: int | None, engine: str | None) -> list[int]:
        """The longest leaves room for a reply."""
        if context is None:
            if self.lengths:
                return sorted(set(self.lengths))
            remedy = f"Give the prompts' lengths, as in eval.{self.name}.lengths=1024..32768."
            raise Unsupported(f"The server does not tell its context length. {remedy}")
        longest = context - _SLACK - (self.max_tokens or min(context // 16, _MOST_BUDGET))
        if longest < _SHORTEST or max(self.lengths or [0]) > context:
            engines = [engine] if engine else engine_names()
            flags = " or ".join(f"--{get_engine(name).context_flag}" for name in engines)
            keys = f"eval.{self.name}.{'max_tokens' if longest < _SHORTEST else 'lengths'}"
            raise Unsupported(
                f"Its context of {context:,} tokens is too short. Raise {flags}, or lower {keys}."
            )
        doubling = [_FIRST_LENGTH << power for power in range((context // _FIRST_LENGTH).bit_length())]
        return sorted({min(length, longest) for length in self.lengths or [*doubling, longest]})

    def _measured_haystack(self, client: "EvalClient") -> Haystack:
        """By the server's own count of two short prompts, which includes its chat template."""
        texts = [_prompt(rounds * len(_FILLER), 0, "777777", Random(0)) for rounds in (1, 2)]
        requests = [self.request(Question(text, ""), client.context) | {"max_tokens": 1} for text in texts]
        one, two = (reply.prompt_tokens or 0 for reply in client.ask(requests, 1))
        if not 0 < one < two:
            one, two = (
                len(client.tokenizer.encode(text)) + client.tokenizer.template_tokens for text in texts
            )
        return Haystack(fixed=2 * one - two, each_round=two - one)

    def _ask(
        self,
        client: "EvalClient",
        haystack: Haystack,
        length: int,
        needles: Sequence[Needle],
        phase: str,
        first_number: int,
    ) -> tuple[list[GradedReply], list[Reply]]:
        questions = [haystack.question(length, needle) for needle in needles]
        requests: list[dict[str, Any]] = self.requests(questions, None)
        if client.context:
            for request in requests:
                request["max_tokens"] = min(request["max_tokens"], client.context - length - _SLACK)
        replies = client.ask(requests, self.concurrency or 1)
        answers: list[GradedReply] = []
        for needle, question, reply in zip(needles, questions, replies, strict=True):
            answer = self._graded(first_number + len(answers), phase, question, reply)
            answer["text"] = f"... {_NEEDLE.format(question.expected)} ...{_QUESTION}"
            answer["length"], answer["depth"] = length, needle.depth
            answers.append(answer)
        return answers, replies

    def _limit(
        self, client: "EvalClient", haystack: Haystack, answers: list[GradedReply], probes: list[GradedReply]
    ) -> tuple[int, int] | None:
        """Bisects to the lengths between which the start of a prompt is lost, if the grid looks that way."""
        lost = _first_length_without_start(answers)
        if lost is None:
            return None

        def keeps_start(length: int) -> bool | None:
            """None if a reply failed or ran out of tokens, which shows nothing."""
            for sample in range(self.samples, self.samples + _TRIES):
                needle = Needle(_QUESTION, "", sample=sample)
                [answer], _ = self._ask(client, haystack, length, [needle], "search", len(probes))
                probes.append(answer)
                if answer["correct"]:
                    return True
            return False if all(map(_is_miss, probes[-_TRIES:])) else None

        shorter = (one["length"] or 0 for one in answers if (one["length"] or 0) < lost)
        kept = max(shorter, default=_SHORTEST // 2)
        if keeps_start(lost) is not False or not keeps_start(kept):
            return None
        while lost - kept > max(_SLACK, kept // 100):
            middle = (kept + lost) // 2
            if (keeps := keeps_start(middle)) is None:
                break
            kept, lost = (middle, lost) if keeps else (kept, middle)
        return kept, lost


def _is_miss(answer: GradedReply) -> bool:
    return not (answer["correct"] or answer["error"] or is_cut_off(answer))


def _first_length_without_start(answers: Sequence[GradedReply]) -> int | None:
    """The length from which on the shallowest codes are all missed, while some deeper one is still found."""
    shallowest, first = min(answer["depth"] or 0 for answer in answers), None
    for length in sorted({answer["length"] or 0 for answer in answers}, reverse=True):
        alike = [answer for answer in answers if answer["length"] == length]
        if not all(_is_miss(answer) for answer in alike if answer["depth"] == shallowest):
            break
        if any(answer["correct"] for answer in alike):
            first = length
    return first


EVAL = LongContext
