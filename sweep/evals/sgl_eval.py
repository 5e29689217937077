"""SGLang's sgl-eval, on any of its benchmarks, with its questions or the user's own."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from sweep.columns.evals import GradedReply
from sweep.core.fields import Positive
from sweep.evals.harness import KEY_VARIABLE, FinishReason, Harness, Output

if TYPE_CHECKING:
    from sweep.core.target import Target
# sgl-eval takes a key only as an argument, which every user of the machine could read.
_WITH_KEY = f"""
import os, sys
from sgl_eval.cli import main
sys.exit(main([*sys.argv[1:], "--api-key", os.environ["{KEY_VARIABLE}"]]))
"""
_FIND_TASK = "import sys; from sgl_eval.registry import get; get(sys.argv[1])"


class SglEval(Harness):
    """`data` is a file with a `problem` and an `expected_answer` on each line, to ask as `task` would."""

    repeats: Positive | None = None  # of each question; None leaves it to the task

    program = "sgl-eval"
    release = ("sgl-eval==0.1.3",)
    refused_args: ClassVar = {
        "--num-examples": "Set questions",
        "--num-threads": "Set concurrency",
        "--n-repeats": "Set repeats",
        "--from-dataset": "Set data",
        "--api-key": "Use api_key_env",
        "--base-url --model": "The runner sets the server and the model",
        "--out-dir --no-dump-predictions": "The runner stores the results",
    }

    def arguments(self, target: "Target", context: int | None, tokenizer: Path | None) -> list[str]:
        return self._arguments(target, self.questions, self.repeats)

    def trial_arguments(self, target: "Target") -> list[str]:
        return self._arguments(target, questions=1, repeats=1)

    def _arguments(self, target: "Target", questions: int | None, repeats: int | None) -> list[str]:
        options = {
            "--base-url": target.origin + target.path("/v1/models").removesuffix("/models"),
            "--model": target.model,
            "--num-threads": self.concurrency,
            "--num-examples": questions,
            "--n-repeats": repeats,
            "--max-tokens": self.max_tokens,
            "--from-dataset": self.data,
        }
        words = [word for flag, value in options.items() if value for word in (flag, str(value))]
        return ["run", self.task, *words, *self.args]

    def output_arguments(self, folder: Path) -> list[str]:
        return ["--out-dir", str(folder)]

    def task_check(self, programs: Path) -> list[str]:
        return [str(programs / "python"), "-c", _FIND_TASK, self.task]

    def launcher(self, programs: Path) -> list[str]:
        return [str(programs / "python"), "-c", _WITH_KEY]

    def typed_command(self, programs: Path, arguments: list[str], key: str | None) -> list[str]:
        return [str(programs / self.program), *arguments, *(["--api-key", key] if key else [])]

    def read_output(self, folder: Path, finish_reason: FinishReason) -> Output:
        [path] = folder.glob("*/metrics.json")
        metrics = json.loads(path.read_bytes())
        files = [path.with_name(f"output-rs{repeat}.jsonl") for repeat in range(metrics["n_repeats"])]
        predictions = [json.loads(line) for file in files for line in file.read_bytes().splitlines()]
        if metrics.get("partial") or not predictions:
            raise ValueError("it did not ask every question")
        # They are written as they finish. The shorter name goes first, so that aime24-2 is before aime24-10.
        names = sorted({str(each["id"]) for each in predictions}, key=lambda name: (len(name), name))
        numbers = {name: number for number, name in enumerate(names)}
        answers = [_answer(numbers[str(each["id"])], each) for each in predictions]
        answers.sort(key=lambda answer: answer["question"])
        printed = {name: float(value) for name, value in metrics["aggregate"].items()}
        return Output(printed["score"], printed, answers)


def _answer(number: int, prediction: dict[str, Any]) -> GradedReply:
    failed, parsed = prediction["finish_reason"] == "error", prediction["predicted_answer"]
    mark = float(prediction["is_correct" if "is_correct" in prediction else "symbolic_correct"])
    return {
        "question": number,
        "phase": "batch",
        "text": prediction["problem"],
        "expected": str(prediction["expected_answer"]),
        "reply": None if failed else prediction["generation"],
        "parsed": None if parsed is None else str(parsed),
        "finish_reason": None if failed else prediction["finish_reason"],
        "error": "sgl-eval got no reply" if failed else None,
        "correct": mark == 1,
        "credit": None if failed else mark,
    }


EVAL = SglEval
