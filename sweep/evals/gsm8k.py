"""GSM8K's word problems, from a user's folder or from their public source, under one of two protocols."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import lru_cache
from itertools import cycle, product
from pathlib import Path
from random import Random
from typing import Any, Literal

from sweep.columns.evals import GradedReply
from sweep.core.errors import UsageError
from sweep.core.files import cache_dir, read_text, write_bytes
from sweep.core.json_records import check_size, convert, read_records, refusing_at
from sweep.evals.base import Columns, Eval, Question, Reply, answered
from sweep.model.ids import digest

SOURCE = "https://raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data"
SHOTS = 5
MAX_DATA_BYTES = 2**26  # of one file; the larger published one has 4 MB
_TEST_QUESTIONS = 1319
_LM_EVAL_SEED = 1234  # lm-eval draws its shots with this, and sends it in each request

PUBLISHED = {  # each file's SHA-256
    "test.jsonl": "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
    "train.jsonl": "17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465",
}


@dataclass(frozen=True)
class WordProblem:
    question: str
    answer: str  # a worked solution that ends with "#### number"


@dataclass(frozen=True)
class Dialogue(Question):
    turns: tuple[str, ...] = ()  # the user's and the assistant's by turns, ending with the question


# The minus of "16-3" is no sign.
_NUMBER = r"(?:(?<![\w)])-\$?)?(?:[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"


def last_digits(text: str) -> str | None:
    """SGLang's rule, which loses signs and decimals: -3 reads as 3, 2.50 as 50, and 18.00 as 0."""
    runs: list[str] = re.findall(r"\d+", text.replace(",", ""))
    if not runs:
        return None
    # As in SGLang, leading zeros stay (the 05 of 1.05 is not 5), except that 00 is read as 0.
    return runs[-1] if runs[-1].strip("0") else "0"


def last_number(text: str) -> str | None:
    return _last(_NUMBER, text)


def last_marked_number(text: str) -> str | None:
    """The last number that follows `####`."""
    return _last(rf"####\s*({_NUMBER})", text)


def _last(pattern: str, text: str) -> str | None:
    found = re.findall(pattern, text)
    return f"{Decimal(re.sub('[$,]', '', found[-1])).normalize():f}" if found else None


@dataclass(frozen=True)
class Protocol:
    """A way to word the questions and read the answers."""

    label: str  # stored with each score. It changes whenever the requests do, so that old scores stay apart
    chat: bool
    budget: Callable[[int | None], int]  # the most tokens of a reply, given the server's context length
    stops: tuple[str, ...]
    read: Callable[[str], str | None]
    read_flexibly: Callable[[str], str | None] | None = None
    instruction: str = ""  # comes between each question and its answer
    shots_from: str = "test.jsonl"
    draws_shots: bool = False  # anew for each question, in place of the file's first five
    sampling: Mapping[str, int] = field(default_factory=dict)


def _inferencex_budget(context: int | None) -> int:
    if context is None:
        return 16384
    return min(context - 4096, 16384) if context > 4096 else context // 2


PROTOCOLS = {
    "sglang": Protocol(
        label="sglang",
        chat=False,
        budget=lambda context: 512,
        stops=("Question", "Assistant:", "<|separator|>"),
        read=last_digits,
    ),
    "inferencex": Protocol(
        label="inferencex-2",
        chat=True,
        budget=_inferencex_budget,
        stops=("</s>", "<|im_end|>"),
        read=last_marked_number,
        read_flexibly=last_number,
        instruction="End your response with the answer on the last line, formatted as: #### [number]\n",
        shots_from="train.jsonl",
        draws_shots=True,
        sampling={"top_p": 1, "seed": _LM_EVAL_SEED},
    ),
}


class Gsm8k(Eval):
    """`data` is a folder with test.jsonl and train.jsonl, in place of the download."""

    protocol: Literal["sglang", "inferencex"]

    def load_questions(self) -> list[Question]:
        shots_from = PROTOCOLS[self.protocol].shots_from
        try:
            problems = _load("test.jsonl", self.data, at_least=1)
            return self._five_shot(problems, _load(shots_from, self.data, at_least=SHOTS))
        except UsageError as error:
            files = " and ".join(sorted({"test.jsonl", shots_from}))
            remedy = f"Set eval.{self.name}.data to a folder with GSM8K's {files}."
            if not self.data:
                remedy += " Or run `python -m sweep stage` where it can be downloaded."
            raise UsageError(f"{error} {remedy}") from None

    def rehearsal_questions(self) -> list[Question]:
        problems = [
            WordProblem(
                f"A rack holds {nodes} nodes with {gpus} GPUs each. How many GPUs does it hold?",
                f"It holds {nodes} * {gpus} = {nodes * gpus} GPUs.\n#### {nodes * gpus}",
            )
            for nodes, gpus in product((3, 5, 9, 18), (4, 8))
        ]
        return self._five_shot(problems, problems)

    def _five_shot(self, problems: list[WordProblem], solved: list[WordProblem]) -> list[Question]:
        protocol, random = PROTOCOLS[self.protocol], Random(_LM_EVAL_SEED)

        def posed(problem: WordProblem) -> str:
            return f"Question: {problem.question}\n{protocol.instruction}Answer:"

        questions: list[Question] = []
        for problem in problems:
            shots = random.sample(solved, SHOTS) if protocol.draws_shots else solved[:SHOTS]
            text = "".join(f"{posed(shot)} {shot.answer}\n\n" for shot in shots) + posed(problem)
            # It is read as the replies are, so a protocol that drops signs drops them on both sides.
            expected = str(protocol.read(problem.answer))
            if protocol.chat:
                turns = [turn for shot in shots for turn in (posed(shot), shot.answer)]
                question: Question = Dialogue(text, expected, None, problem.answer, (*turns, posed(problem)))
            else:
                question = Question(text, expected, None, problem.answer)
            questions.append(question)
        return questions

    def request(self, question: Question, context: int | None) -> dict[str, Any]:
        protocol = PROTOCOLS[self.protocol]
        request = {"temperature": 0, "max_tokens": protocol.budget(context), "stop": list(protocol.stops)}
        if not isinstance(question, Dialogue):
            return {"prompt": question.text, **request}
        turns = zip(cycle(("user", "assistant")), question.turns)
        messages = [{"role": role, "content": content} for role, content in turns]
        return {"messages": messages, **request, **protocol.sampling}

    def read(self, reply: Reply) -> str | None:
        return PROTOCOLS[self.protocol].read(reply.text)

    def readable(self, reply: Reply) -> Reply:
        """As in both protocols' own graders, a finished reply is read whole, or else its reasoning is."""
        if reply.finish_reason == "length":
            return super().readable(reply)
        return reply if reply.text.strip() else replace(reply, text=reply.reasoning)

    def scores(self, answers: Sequence[GradedReply]) -> Columns:
        scores, read = super().scores(answers), PROTOCOLS[self.protocol].read_flexibly
        if read:
            right = [read(each["reply"] or "") == each["expected"] for each in answered(answers, "batch")]
            scores["flexible_score"] = sum(right) / len(right)
        return scores

    def failure(self, columns: Columns) -> str | None:
        failure = super().failure(columns)
        if not failure and "flexible_score" in columns:
            return self.below_floor(columns, "flexible_score")
        return failure

    def model_floor(self, floors: Mapping[Any, float]) -> float | None:
        return floors.get(self.protocol)

    def digest_data(self, data: Path) -> str:
        digests = {}
        for path in (data / "test.jsonl", data / "train.jsonl"):
            with suppress(OSError, UnicodeDecodeError):
                digests[path.name] = _digest_of_words(path, path.stat().st_mtime_ns)
        return digest(digests)

    @property
    def content(self) -> dict[str, Any]:
        return super().content | {"protocol": PROTOCOLS[self.protocol].label}

    def columns(self) -> Columns:
        return super().columns() | {"protocol": PROTOCOLS[self.protocol].label}

    @property
    def expected_questions(self) -> int:
        return self.questions or _TEST_QUESTIONS

    def bundled_file(self) -> tuple[str, dict[str, Any]]:
        return f"gsm8k_{self.protocol}", {"protocol": self.protocol}


@lru_cache(maxsize=8)  # every server's eval asks for the same files
def _digest_of_words(path: Path, modified: int) -> str:
    check_size(path, [path], MAX_DATA_BYTES)
    return digest(read_text(path).split())


def _load(name: str, folder: str | None, at_least: int) -> list[WordProblem]:
    """The problems of `test.jsonl` or `train.jsonl`. Without a folder, they are downloaded once."""
    try:
        path = Path(folder, name) if folder else _cached(name)
        problems = [_problem_in(record, path, place) for place, record in read_records(path, MAX_DATA_BYTES)]
    except OSError as error:
        raise UsageError(f"Cannot use GSM8K's {name}: {error}.") from None
    if len(problems) < at_least:
        raise UsageError(f"{path} has {len(problems)} problems, and needs at least {at_least}.")
    return problems


def _problem_in(record: Any, path: Path, place: str) -> WordProblem:
    with refusing_at(path, place):
        problem = convert(record, WordProblem)
        (problem.question + problem.answer).encode()  # raises for text that cannot be sent
        if last_marked_number(problem.answer) is None:
            raise ValueError("the answer has no '#### number'")
    return problem


def _cached(name: str) -> Path:
    path = cache_dir() / "gsm8k" / name
    if not (path.exists() and _is_published(name, path.read_bytes())):
        from filelock import FileLock

        content = _download(name)
        with FileLock(f"{path}.lock"):
            write_bytes(path, content)
    return path


def _download(name: str) -> bytes:
    import httpx

    url = f"{SOURCE}/{name}"
    try:
        response = httpx.get(url, follow_redirects=True, timeout=30)
    except httpx.HTTPError as error:
        raise UsageError(f"Cannot download {url}: {error}.") from None
    if not response.is_success:
        raise UsageError(f"Cannot download {url}: HTTP {response.status_code}.")
    if not _is_published(name, response.content):
        raise UsageError(f"{url} is not the published file: its SHA-256 differs.")
    return response.content


def _is_published(name: str, content: bytes) -> bool:
    return hashlib.sha256(content).hexdigest() == PUBLISHED[name]


EVAL = Gsm8k
