"""How each eval words its requests and reads the replies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sweep.evals.numbers import last_digits, last_marked_number, last_number
from sweep.evals.pictures import last_named

Reader = Callable[[str], str | None]


@dataclass(frozen=True)
class Question:
    text: str  # the whole prompt, worked examples included
    expected: str
    picture: str | None = None  # a data URL


@dataclass(frozen=True)
class EvalProtocol:
    chat: bool
    budget: Callable[[int | None], int]  # the most tokens of a reply, given the server's context length
    read: Reader | None  # None where the finish reason is the answer
    read_flexibly: Reader | None = None
    stops: tuple[str, ...] = ()
    instruction: str = ""  # comes between each question and its answer
    shots_from: str = "test.jsonl"

    @property
    def route(self) -> str:
        return "/v1/chat/completions" if self.chat else "/v1/completions"

    def request(self, question: Question, model: str, max_tokens: int) -> dict[str, Any]:
        asked = {"messages": [_message(question)]} if self.chat else {"prompt": question.text}
        stop = {"stop": list(self.stops)} if self.stops else {}
        return {"model": model, **asked, "temperature": 0, "max_tokens": max_tokens, **stop}


def _message(question: Question) -> dict[str, Any]:
    if question.picture is None:
        return {"role": "user", "content": question.text}
    picture = {"type": "image_url", "image_url": {"url": question.picture}}
    return {"role": "user", "content": [picture, {"type": "text", "text": question.text}]}


def _inferencex_budget(context: int | None) -> int:
    if context is None:
        return 16384
    return min(context - 4096, 16384) if context > 4096 else context // 2


def _short_answer_budget(context: int | None) -> int:
    """The answers take a few words, but a model may think first."""
    return min(context // 2, 2048) if context else 2048


PROTOCOLS = {
    "sglang": EvalProtocol(
        chat=False,
        budget=lambda context: 512,
        read=last_digits,
        stops=("Question", "Assistant:", "<|separator|>"),
    ),
    "inferencex": EvalProtocol(
        chat=True,
        budget=_inferencex_budget,
        read=last_marked_number,
        read_flexibly=last_number,
        stops=("</s>", "<|im_end|>"),
        instruction="End your response with the answer on the last line, formatted as: #### [number]\n",
        shots_from="train.jsonl",
    ),
    "eos": EvalProtocol(chat=True, budget=_short_answer_budget, read=None),
    "image": EvalProtocol(chat=True, budget=_short_answer_budget, read=last_named),
}
