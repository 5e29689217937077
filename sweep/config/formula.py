"""Values that are computed from the point, such as `max-model-len: $(isl + osl + 256)`."""

import ast
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from simpleeval import InvalidExpression, SimpleEval

from sweep.core.errors import UsageError, suggest

VARIABLES = ("isl", "osl", "concurrency", "tp", "ep", "pp", "dp", "gpus", "draft_tokens")
_FUNCTIONS = {"min": min, "max": max, "int": int, "next_pow2": lambda n: 1 << (int(n) - 1).bit_length()}
_WITHIN_TEXT = re.compile(rf"\$\([^)]*\b({'|'.join(VARIABLES)})\b[^)]*\)")
_CALCULATOR = SimpleEval(functions=_FUNCTIONS)


class Typed(str):
    """Text from the command line, which is never a formula."""


@dataclass(frozen=True)
class Formula:
    text: str
    tree: ast.expr = field(compare=False, repr=False)

    @classmethod
    def parse(cls, text: str) -> "Formula":
        try:
            tree = ast.parse(text.strip(), mode="eval").body
        except SyntaxError:
            raise ValueError(f"$({text}) should be arithmetic, such as $(isl + 256)") from None
        known = (*VARIABLES, *_FUNCTIONS)
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and node.id not in known:
                raise ValueError(f"$({text}) uses the unknown name '{node.id}'. {suggest(node.id, known)}")
        return cls(text, tree)

    def at(self, variables: Mapping[str, int]) -> Any:
        _CALCULATOR.names = variables
        try:
            value = _CALCULATOR.eval(self.text, self.tree)
        except (InvalidExpression, ArithmeticError, TypeError, ValueError) as error:
            raise UsageError(f"$({self.text}) cannot be computed for {dict(variables)} ({error}).") from None
        return int(value) if isinstance(value, float) and value.is_integer() else value


def parse_formulas(settings: Any) -> Any:
    """A copy in which each `$(...)` is a `Formula`."""
    return map_values(settings, _parse)


def work_out(settings: Any, variables: Mapping[str, int]) -> Any:
    """A copy in which each `Formula` is replaced by its value."""
    return map_values(settings, lambda value: value.at(variables) if isinstance(value, Formula) else value)


def as_written(settings: Any) -> Any:
    """A copy in which each `Formula` is text again."""
    return map_values(settings, lambda value: f"$({value.text})" if isinstance(value, Formula) else value)


def variables_in(settings: Any) -> set[str]:
    values: list[Any] = []
    map_values(settings, values.append)
    return {
        name for value in values if isinstance(value, Formula) for name in VARIABLES if name in value.text
    }


def _parse(value: Any) -> Any:
    if isinstance(value, Typed):
        return str(value)
    if isinstance(value, str) and (formula := re.fullmatch(r"\$\((.*)\)", value)):
        return Formula.parse(formula[1])
    if isinstance(value, str) and (part := _WITHIN_TEXT.search(value)):
        raise ValueError(f"{part[0]} must be a whole value, not part of {value}")
    return value


def map_values(settings: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(settings, dict):
        return {key: map_values(item, function) for key, item in settings.items()}
    if isinstance(settings, list):
        return [map_values(item, function) for item in settings]
    return function(settings)
