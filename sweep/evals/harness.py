"""What lm-eval and sgl-eval have in common: another program asks the questions and marks the replies.

A subclass knows that program's arguments and files. `sweep.measure.harness` installs it and runs it.
"""

import re
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import field_validator

from sweep.columns.evals import GradedReply, mark_of
from sweep.core.errors import UsageError
from sweep.core.fields import Positive
from sweep.core.redact import secrets_in
from sweep.evals.base import Columns, Eval, Grade, Question, answered, wilson_interval
from sweep.model.ids import digest

if TYPE_CHECKING:
    from sweep.core.target import Target
KEY_VARIABLE = "OPENAI_API_KEY"
_TASK_NAMES = re.compile(r"\w[\w.,+=()-]*")
_USUAL_QUESTIONS = 1000

FinishReason = Callable[[str, str], str | None]  # of the reply to a prompt, given the texts of both


@dataclass(frozen=True)
class Output:
    """What a harness wrote. A reply that it did not get has an `error`, however the harness marked it."""

    score: float
    printed: dict[str, float]  # every figure, under the harness's own name for it
    answers: list[GradedReply]
    needs_tokenizer: bool = False


class Harness(Eval):
    task: str
    max_tokens: Positive | None = None  # of a reply
    args: tuple[str, ...] = ()  # further words for the harness's command
    packages: tuple[str, ...] = ()  # further requirements of its environment

    program: ClassVar[str]
    release: ClassVar[tuple[str, ...]]  # the requirements that install it
    refused_args: ClassVar[dict[str, str]]  # each with what to do instead
    scored_phases = ("batch", "corpus")
    unused_keys: ClassVar = {"protocol": "the task decides how its questions are asked"}

    # The harness's own commands and files.

    @abstractmethod
    def arguments(self, target: "Target", context: int | None, tokenizer: Path | None) -> list[str]:
        """The words after the program's name. There is a tokenizer only if a trial showed the need."""

    @abstractmethod
    def trial_arguments(self, target: "Target") -> list[str]:
        """Asks one question of each task, which makes the harness fetch all that it will need."""

    @abstractmethod
    def output_arguments(self, folder: Path) -> list[str]: ...

    @abstractmethod
    def task_check(self, programs: Path) -> list[str]:
        """A command that fails if there is no such task, and downloads nothing."""

    @abstractmethod
    def read_output(self, folder: Path, finish_reason: FinishReason) -> Output:
        """Raises UsageError if a setting does not suit the task, and OSError or ValueError for bad files."""

    def launcher(self, programs: Path) -> list[str]:
        """Starts the program so that it takes its API key from `KEY_VARIABLE`."""
        return [str(programs / self.program)]

    def typed_command(self, programs: Path, arguments: list[str], key: str | None) -> list[str]:
        """How a person runs the program with this API key, as words for `env`."""
        return [*([f"{KEY_VARIABLE}={key}"] if key else []), str(programs / self.program), *arguments]

    @property
    def requirements(self) -> tuple[str, ...]:
        return (*self.release, *self.packages)

    # Whether it passed.

    def judge_output(self, output: Output, turned_away: bool) -> Grade:
        """`turned_away` says whether a gateway or a full queue caused all the failures."""
        failed = sum(answer["error"] is not None for answer in output.answers)
        marked = answered(output.answers, "batch")
        marks = [mark_of(answer) for answer in marked]
        # A harness counts a failed request as a wrong answer.
        mean = fmean(marks or [0])
        scores: Columns = {"score": mean if failed else output.score, "mean_credit": mean if marks else None}
        if not marks or set(marks) - {0, 1}:
            scores |= {"correct": None, "wrong": None}
        if marks and (failed or abs(mean - output.score) < 1e-6):
            questions = len({answer["question"] for answer in marked})
            scores["score_low"], scores["score_high"] = wilson_interval(round(mean * questions), questions)
        grade = self.judge(output.answers, failed if turned_away else 0, scores)
        return Grade(grade.columns | {"harness_scores": output.printed}, grade.answers)

    # Planning it.

    @field_validator("task")
    @classmethod
    def _is_a_name(cls, task: str) -> str:
        if not _TASK_NAMES.fullmatch(task) or task.endswith((".yaml", ".jsonl")):
            raise ValueError("should be a task's name. Files of your own go in the key `data`")
        return task

    @field_validator("args")
    @classmethod
    def _leaves_the_run_to_us(cls, args: tuple[str, ...]) -> tuple[str, ...]:
        flags = {word.partition("=")[0] for word in args}
        for names, remedy in cls.refused_args.items():
            if given := flags.intersection(names.split()):
                raise ValueError(f"cannot hold {min(given)}. {remedy}")
        if secrets_in(args, {}):
            raise ValueError("cannot hold a secret, which other users could read. Use api_key_env")
        return args

    def load_questions(self) -> Sequence[Question]:
        """The harness reads its own."""
        return []

    def rehearsal_questions(self) -> Sequence[Question]:
        """A rehearsal installs and downloads nothing, so the runner asks these in the harness's place."""
        return [Question(f"What is {number} + {number}?", str(2 * number)) for number in range(8)]

    def prepare(self) -> Sequence[Question]:
        if self._is_rehearsed:
            return super().prepare()
        self.check_data()
        return []

    def check_data(self) -> None:
        """The harness reads the user's files on the server's node, so they must be there too."""
        if not self.data:
            return
        if not Path(self.data).exists():
            raise UsageError(f"eval.{self.name}.data is {self.data}, which does not exist on this machine.")
        if self.digest_data(Path(self.data)) != self._data_digest:
            raise UsageError(f"eval.{self.name}.data is {self.data}, which differs from what was planned.")

    @property
    def runs_its_program(self) -> bool:
        return not self._is_rehearsed

    @property
    def expected_questions(self) -> int:
        return self.questions or _USUAL_QUESTIONS

    @property
    def content(self) -> dict[str, Any]:
        return super().content | {"release": self.release}

    @property
    def trial_id(self) -> str:
        """One trial stands for all the evals that differ only in how much they ask."""
        sizes = ("concurrency", "floor", "questions", "repeats", "max_tokens")
        return digest(self._content_without(*sizes), self.floor is None)

    def columns(self) -> Columns:
        asked = digest(self._content_without("concurrency", "floor"))
        return super().columns() | {"protocol": f"{self.task}-{asked[:6]}"}

    def _content_without(self, *keys: str) -> dict[str, Any]:
        return {key: value for key, value in self.content.items() if key not in keys}
