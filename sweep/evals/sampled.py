"""The base of the evals whose token budget and sampling are the user's to set."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from sweep.core.fields import Positive
from sweep.evals.base import Columns, Eval, Question
from sweep.model.ids import digest

_OWN_FIELDS = ("model", "messages", "prompt", "stream", "n", "max_tokens", "max_completion_tokens")


def _settings_only(sampling: dict[str, Any]) -> dict[str, Any]:
    if own := [name for name in _OWN_FIELDS if name in sampling]:
        raise ValueError(f"cannot set {own[0]}. The token budget is the eval's key max_tokens")
    return sampling


class SampledEval(Eval):
    max_tokens: Positive | None = None
    sampling: Annotated[dict[str, Any], AfterValidator(_settings_only)] = Field(
        default={}
    )  # sent as they are

    def request(self, question: Question, context: int | None) -> dict[str, Any]:
        return self.with_sampling(super().request(question, context))

    def with_sampling(self, request: dict[str, Any]) -> dict[str, Any]:
        """A setting that is null is left to the server."""
        budget = {"max_tokens": self.max_tokens} if self.max_tokens else {}
        return {
            name: value for name, value in (request | self.sampling | budget).items() if value is not None
        }

    def budget_advice(self) -> str:
        return f"If the model needs more tokens to think, raise eval.{self.name}.max_tokens."

    def columns(self) -> Columns:
        """Scores are compared only if the same questions were asked in the same way."""
        columns = super().columns()
        asked = {key: value for key, value in self.content.items() if key not in {"kind", *Eval.model_fields}}
        if asked and not columns["protocol"]:
            columns["protocol"] = digest(asked)[:8]
        return columns
