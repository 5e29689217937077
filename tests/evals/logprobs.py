"""A made-up model, whose log-probabilities depend on all the text so far, behind /v1/completions."""

import json
import math
from dataclasses import dataclass
from random import Random

from sweep.evals.base import Reply
from sweep.evals.drift import Drift

WORDS = [f" {word}" for word in ("the", "a", "of", "to", "and", "in", "is", "it", "on", "by", "as", "at")]
TOKENS = 8  # in a batch


@dataclass(frozen=True)
class Model:
    """Each field is the standard deviation of an error in the logits."""

    everywhere: float = 0
    in_decode: float = 0
    in_a_batch: float = 0
    seed: int = 0  # of the errors

    def top(self, text, step, is_batched):
        error = math.hypot(
            self.everywhere, self.in_decode if step else 0, self.in_a_batch if is_batched else 0
        )
        truth, noise = (
            Random(text),
            Random(f"{self.seed} {is_batched} {text}" if self.in_a_batch else text[::-1]),
        )
        logits = {word: truth.gauss(0, 2) + noise.gauss(0, error) for word in WORDS}
        total = math.log(sum(map(math.exp, logits.values())))
        return {word: logits[word] - total for word in sorted(WORDS, key=logits.get, reverse=True)[:5]}

    def completion(self, request):
        tokens, tops = [], []
        for step in range(request["max_tokens"]):
            tops.append(self.top(request["prompt"] + "".join(tokens), step, request["max_tokens"] == TOKENS))
            tokens.append(next(iter(tops[-1])))
        chosen = [top[token] for token, top in zip(tokens, tops, strict=True)]
        logprobs = {"tokens": tokens, "token_logprobs": chosen, "top_logprobs": tops}
        choice = {"text": "".join(tokens), "logprobs": logprobs, "finish_reason": "length"}
        usage = {"prompt_tokens": len(request["prompt"].split()), "completion_tokens": len(tokens)}
        return {"choices": [choice], "usage": usage}

    context = None

    def ask(self, requests, concurrency):
        """It is its own `EvalClient`, for tests that need no socket."""
        bodies = [self.completion(request) for request in requests]
        return [
            Reply(
                body["choices"][0]["text"],
                "length",
                prompt_tokens=body["usage"]["prompt_tokens"],
                http_status=200,
                body=json.dumps(body).encode(),
            )
            for body in bodies
        ]

    def graded(self):
        drift = small_drift()
        return drift.grade(drift.prepare(), self)


def small_drift(**settings):
    return Drift(**{"name": "drift", "questions": 14, "tokens": TOKENS, "concurrency": 4} | settings)
