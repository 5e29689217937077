"""A user's own questions, each with an answer in words or figures, from a table or a file of JSON records."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, cast

from sweep.columns.evals import GradedReply
from sweep.core.errors import UsageError
from sweep.core.files import read_text
from sweep.core.json_records import check_size, read_records, refusing_at
from sweep.evals.base import Question, Reply
from sweep.evals.sampled import SampledEval
from sweep.workloads.lines import LineReader

MAX_DATA_BYTES = 2**28
QUESTION_KEYS = ("messages", "question", "prompt", "problem", "input")
ANSWER_KEYS = ("answer", "answers", "expected", "target", "ideal")
_PARTS_OF_A_QUESTION = ("choices", "options", "context", "passage", "instruction")  # in published data sets

_NUMBER = r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese, whose words have no gaps
_PUNCTUATION = r""".,;:!?'"`*_()\[\]{}$\\\-\u2010-\u2015\u2018-\u201f\u00ab\u00bb\u3001\u3002\u300c\u300d"""
_WORD = re.compile(rf"(?P<number>{_NUMBER})|[^\W_{_UNSPACED}]+|[^\s{_PUNCTUATION}]")


@dataclass(frozen=True)
class OwnQuestion(Question):
    accepted: tuple[str, ...] = ()
    messages: list[dict[str, Any]] = field(default_factory=list)


class OwnQuestions(SampledEval):
    match: Literal["ending", "exact", "contains"] = "ending"
    instruction: str = "End your reply with the answer alone."  # follows each question that is plain text

    def load_questions(self) -> list[OwnQuestion]:
        if not self.data:
            raise UsageError(f"Set eval.{self.name}.data to a file of questions and their answers.")
        path, questions = Path(self.data), []
        reader = LineReader(path.parent)
        try:
            for place, record in _records(path):
                with refusing_at(path, place):
                    questions.append(self._question_in(record, reader))
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
        if not questions:
            raise UsageError(f"{path} holds no questions.")
        return questions

    def _question_in(self, record: Any, reader: LineReader) -> OwnQuestion:
        if not isinstance(record, dict):
            raise ValueError("it should be a mapping")
        given = {_key(name): value for name, value in record.items() if value not in (None, "", [])}
        if apart := [key for key in _PARTS_OF_A_QUESTION if key in given]:
            raise ValueError(f"its {apart[0]} would not be sent. Put that text in the question itself")
        asked, answer = _first_of(given, QUESTION_KEYS), _first_of(given, ANSWER_KEYS)
        accepted = tuple(map(_answer_text, answer if isinstance(answer, list) else [answer]))
        request: dict[str, Any] = {key: given[key] for key in ("system", "image", "images") if key in given}
        if "messages" in given or isinstance(asked, list):
            request["messages"] = asked
            text = asked if isinstance(asked, str) else json.dumps(asked, ensure_ascii=False)
        elif isinstance(asked, str):
            text = request["content"] = f"{asked.strip()}\n\n{self.instruction}".strip()
        else:
            raise ValueError("its question should be text, or a list of messages")
        line = reader.read(request)
        if not line or line.messages[-1]["role"] == "assistant":
            raise ValueError("its messages should end with the question")
        return OwnQuestion(text, accepted[0], accepted=accepted, messages=line.messages)

    def request(self, question: Question, context: int | None) -> dict[str, Any]:
        return super().request(question, context) | {"messages": cast(OwnQuestion, question).messages}

    def read(self, reply: Reply) -> str | None:
        """Text that was cut off may be reasoning, and its last words are no answer."""
        return None if reply.finish_reason == "length" else reply.text.strip() or None

    def _graded(self, number: int, phase: str, question: Question, reply: Reply) -> GradedReply:
        answer = super()._graded(number, phase, question, reply)
        said, accepted = words_of(answer["parsed"] or ""), cast(OwnQuestion, question).accepted
        answer["correct"] = any(self._matches(said, words_of(right)) for right in accepted)
        return answer

    def _matches(self, said: list[str], right: list[str]) -> bool:
        if self.match == "exact":
            return said == right
        if self.match == "ending":
            return said[-len(right) :] == right
        return any(said[start : start + len(right)] == right for start in range(len(said)))


def words_of(text: str) -> list[str]:
    """Its words, numbers and symbols, without case, punctuation or the way a number is written."""
    plain = unicodedata.normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-").replace("-$", "-")
    return [_plain_number(word[0]) if word["number"] else word[0] for word in _WORD.finditer(plain)]


def _plain_number(text: str) -> str:
    written = f"{Decimal(text.replace(',', '')):f}"
    return written.rstrip("0").rstrip(".") if "." in written else written


def _key(name: str) -> str:
    return name.strip().lower()


def _first_of(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in record:
            return record[key]
    raise ValueError(
        f"it has no {'answer' if keys == ANSWER_KEYS else 'question'}. Give it as {_either(keys)}"
    )


def _either(keys: tuple[str, ...]) -> str:
    return f"{', '.join(keys[:-1])} or {keys[-1]}"


def _answer_text(answer: Any) -> str:
    """An answer in GSM8K's form is what follows its `####`."""
    if not isinstance(answer, str | int | float):
        raise ValueError("its answer should be text, a number, or a list of those")
    text = f"{Decimal(str(answer)):f}" if isinstance(answer, float) else str(answer)
    text = text.rpartition("####")[2].strip()
    text.encode()  # raises for text that cannot be stored
    if not words_of(text):
        raise ValueError(f"its answer {text!r:.40} has no word, number or symbol to look for")
    return text


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    check_size(path, [path], MAX_DATA_BYTES)
    if path.suffix.lower() not in (".csv", ".tsv"):
        return read_records(path, MAX_DATA_BYTES)
    try:
        return _rows(path, read_text(path))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8. Save the file as UTF-8.") from None


def _rows(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """The header is the first row that names a question and an answer. It also shows the delimiter."""
    csv.field_size_limit(MAX_DATA_BYTES)
    for delimiter in ",;\t":
        if any(map(_is_header, csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True))):
            break
    else:
        columns = f"one column named {_either(QUESTION_KEYS)}, and one named {_either(ANSWER_KEYS)}"
        raise UsageError(f"{path} has no header. It needs {columns}.")
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = next(filter(_is_header, rows))
        for row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells[len(header) :]):
                raise csv.Error(f"it has more cells than the header. Quote any cell that holds {delimiter!r}")
            if any(cells) and not _is_header(row):
                yield f"line {rows.line_num}", dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise UsageError(f"{path}, line {rows.line_num}: {error}.") from None


def _is_header(row: list[str]) -> bool:
    names = set(map(_key, row))
    return not (names.isdisjoint(QUESTION_KEYS) or names.isdisjoint(ANSWER_KEYS))


EVAL = OwnQuestions
