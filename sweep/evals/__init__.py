"""Accuracy evals. One module an eval, each with an `EVAL`; its name is the `kind` in conf/eval."""

from importlib import import_module
from pkgutil import iter_modules

from sweep.evals.base import Eval, Grade, Question, Reply, Unsupported

__all__ = ["Eval", "Grade", "Question", "Reply", "Unsupported", "eval_kinds", "get_eval"]

_SHARED = ("base", "client", "harness", "replies", "sampled", "tool_requests")  # these hold no eval


def eval_kinds() -> list[str]:
    return [module.name for module in iter_modules(__path__) if module.name not in _SHARED]


def get_eval(kind: str) -> type[Eval]:
    found: type[Eval] = import_module(f"{__name__}.{kind}").EVAL
    return found
