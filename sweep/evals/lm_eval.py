"""EleutherAI's lm-evaluation-harness, on any of its tasks or on a folder of the user's own."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar

from sweep.columns.evals import GradedReply
from sweep.core.errors import UsageError, suggest
from sweep.evals.harness import FinishReason, Harness, Output

if TYPE_CHECKING:
    from sweep.core.target import Target
_NO_TIMEOUT_S = 7 * 86400  # timeouts.stall_s decides when a request has hung
_SPARE_TOKENS = 8  # SGLang refuses a prompt that comes within a few tokens of its context
_NO_ANSWER = "[invalid]"  # what lm-eval's filters give for a reply that they cannot read
_PERPLEXITIES = ("perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte")

Sample = dict[str, Any]  # a line of samples_TASK_DATE.jsonl: one question, under one filter


class LmEval(Harness):
    """`data` is a folder of task files. lm-eval runs in it, so their paths may be relative to it."""

    chat: bool = False  # applies the chat template
    metric: str | None = None  # the one that is the score, as METRIC or METRIC,FILTER

    program = "lm_eval"
    release = ("lm-eval[api]==0.4.13", "transformers")
    refused_args: ClassVar = {
        "--tasks -t --config -C": "Set task",
        "--limit -L --samples -E": "Set questions",
        "--batch_size -b": "Set concurrency",
        "--include_path": "Set data",
        "--apply_chat_template": "Set chat=true",
        "--use_cache -c": "It would give one server the replies of another",
        "--model -M": "The runner sets the model",
        "--output_path -o --predict_only -x --hf_hub_log_args --wandb_args --trackio_args": (
            "The runner stores the results"
        ),
    }

    def arguments(self, target: "Target", context: int | None, tokenizer: Path | None) -> list[str]:
        # Only the completions API gives log-likelihoods, so lm-eval applies the template itself for those.
        route = "chat/completions" if self.chat and not tokenizer else "completions"
        usual: dict[str, Any] = {"tokenizer_backend": "none", "timeout": _NO_TIMEOUT_S}
        if tokenizer:
            usual |= {"tokenizer_backend": "huggingface", "tokenizer": str(tokenizer)}
        if tokenizer and context:  # or it would cut each prompt to 2,048 tokens
            usual["max_length"] = context - _SPARE_TOKENS
        url = target.origin + target.path(f"/v1/{route}")
        server = {"base_url": url, "model": target.model, "num_concurrent": self.concurrency or 1}
        words = ["run", "--model", f"local-{route.replace('/', '-')}", *self._task_arguments()]
        words += ["--apply_chat_template"] if self.chat else []
        words += ["--limit", str(self.questions)] if self.questions else []
        words += ["--gen_kwargs", f"max_gen_toks={self.max_tokens}"] if self.max_tokens else []
        # Of two values the later wins, so `args` can change the usual settings but not the server.
        return [*words, "--model_args", json.dumps(usual), *self.args, "--model_args", json.dumps(server)]

    def trial_arguments(self, target: "Target") -> list[str]:
        words = ["run", "--model", "dummy", *self._task_arguments(), "--limit", "1", *self.args]
        # The dummy would download a chat template, and without one lm-eval refuses to put shots in turns.
        return [*words, "--fewshot_as_multiturn", "false"] if self.chat else words

    def output_arguments(self, folder: Path) -> list[str]:
        return ["--log_samples", "--output_path", str(folder / "results.json")]

    def task_check(self, programs: Path) -> list[str]:
        return [str(programs / self.program), "validate", *self._task_arguments()]

    def _task_arguments(self) -> list[str]:
        return ["--tasks", self.task, *(["--include_path", self.data] if self.data else [])]

    def read_output(self, folder: Path, finish_reason: FinishReason) -> Output:
        [path] = folder.glob("results_*.json")
        results, date = json.loads(path.read_bytes()), path.stem.removeprefix("results_")
        tasks = sorted(results["configs"])
        samples = {task: _read_lines(folder / f"samples_{task}_{date}.jsonl") for task in tasks}
        figures = {name: _figures(each) for name, each in results["results"].items()}
        # A tag, a list of tasks and some groups have no figures of their own.
        own = figures.get(self.task)
        shared = [key for key in figures[tasks[0]] if all(key in figures[task] for task in tasks)]
        rises = {name: up for each in results["higher_is_better"].values() for name, up in each.items()}
        key = self._chosen(list(own or shared), rises)
        metric, _, filter_name = key.partition(",")

        chosen = [
            (sample, results["configs"][task]["output_type"])
            for task in tasks
            for sample in sorted(samples[task], key=lambda sample: sample["doc_id"])
            if sample["filter"] == filter_name and metric in sample
        ]
        if not chosen:
            raise ValueError(f"no sample has {key}")
        marks = _marks([sample[metric] for sample, _ in chosen], metric, rises.get(metric) is not False)
        if not own and (not marks or metric in _PERPLEXITIES):
            raise UsageError(f"eval.{self.name}: {metric} has no mean over several tasks. Name one task.")
        answers = [
            _answer(number, sample, kind, marks[number] if marks else None, finish_reason)
            for number, (sample, kind) in enumerate(chosen)
        ]
        return Output(
            own[key] if own else fmean(marks),
            {f"{name}/{each}": value for name, found in figures.items() for each, value in found.items()},
            answers,
            needs_tokenizer=any(
                each["output_type"] != "generate_until" for each in results["configs"].values()
            ),
        )

    def _chosen(self, keys: Sequence[str], rises: Mapping[str, bool | None]) -> str:
        """The `metric,filter` that is the score. By default it is the first for which higher is better."""
        if not keys:
            raise UsageError(f"eval.{self.name}: the tasks of {self.task} share no metric. Name one task.")
        rising = [key for key in keys if rises.get(key.partition(",")[0]) is not False]
        named = [key for key in keys if self.metric in (key, key.partition(",")[0])]
        if self.metric and not named:
            advice = suggest(self.metric, keys)
            raise UsageError(f"eval.{self.name}.metric: {self.task} has no {self.metric}. {advice}")
        key = (named or rising or keys)[0]
        if self.floor is not None and key not in rising:
            raise UsageError(f"eval.{self.name}.floor cannot apply to {key}, for which lower is better.")
        return key


def _read_lines(path: Path) -> list[Sample]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def _figures(result: Mapping[str, Any]) -> dict[str, float]:
    """A task's `metric,filter` values, in the order of its file."""
    return {
        key: float(value)
        for key, value in result.items()
        if "," in key and "_stderr," not in key and isinstance(value, int | float)
    }


def _marks(values: Sequence[Any], metric: str, rises: bool) -> list[float]:
    """Each question's mark from 0 to 1. There are none for a metric of the whole corpus, such as BLEU."""
    if metric in _PERPLEXITIES:  # the mark is the probability of a word or a byte
        pairs = (value if isinstance(value, list) else (value, 1) for value in values)
        return [math.exp(likelihood / max(length, 1)) for likelihood, length in pairs]
    if rises and all(isinstance(value, int | float) and 0 <= value <= 1 for value in values):
        return list(map(float, values))
    return []


def _answer(
    number: int, sample: Sample, kind: str, mark: float | None, finish_reason: FinishReason
) -> GradedReply:
    prompt = _first(sample["arguments"]["gen_args_0"]["arg_0"])
    if kind == "generate_until":
        reply, parsed = _first(sample["resps"]), _first(sample["filtered_resps"])
    else:
        reply = parsed = " ".join(map(_first, sample["filtered_resps"]))  # each choice's log-likelihood
    return {
        "question": number,
        "phase": "corpus" if mark is None else "batch",
        "text": prompt,
        "expected": sample["target"],
        "reply": reply,
        "parsed": None if parsed == _NO_ANSWER else parsed,
        "finish_reason": finish_reason(prompt, reply) if kind == "generate_until" else None,
        "error": None,  # lm-eval stops at a request that keeps failing
        "correct": mark == 1,
        "credit": mark,
    }


def _first(nested: Any) -> str:
    while isinstance(nested, list):
        nested = nested[0] if nested else ""
    return str(nested)


EVAL = LmEval
