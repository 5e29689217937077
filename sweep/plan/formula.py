"""Values that derive from the point: `max-model-len: $(isl + osl + 256)`."""

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from simpleeval import InvalidExpression, SimpleEval

from sweep.errors import UsageError, suggest

VARIABLES = ("isl", "osl", "concurrency", "tp", "ep", "gpus", "draft_tokens")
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
            raise ValueError(f"$({text}) is not arithmetic") from None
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
            raise UsageError(f"Cannot work out $({self.text}) at {dict(variables)}: {error}") from None
        return int(value) if isinstance(value, float) and value.is_integer() else value


def parse_formulas(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: parse_formulas(item) for key, item in value.items()}
    if isinstance(value, list):
        return [parse_formulas(item) for item in value]
    if isinstance(value, Typed):
        return str(value)
    if isinstance(value, str) and (formula := re.fullmatch(r"\$\((.*)\)", value)):
        return Formula.parse(formula[1])
    if isinstance(value, str) and (part := _WITHIN_TEXT.search(value)):
        raise ValueError(f"{part[0]} must be a whole value, not part of {value}")
    return value


def work_out(value: Any, variables: Mapping[str, int]) -> Any:
    if isinstance(value, dict):
        return {key: work_out(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [work_out(item, variables) for item in value]
    return value.at(variables) if isinstance(value, Formula) else value


def formulas_in(value: Any) -> Iterator[Formula]:
    if isinstance(value, Formula):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from formulas_in(item)
