"""Says in plain words why a config was refused."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from sweep.config.load_settings import LoadBlock
from sweep.core.errors import UsageError, suggest

Block = TypeVar("Block", bound=BaseModel)

_SHOULD_BE = {  # by the type of a pydantic error, where its own message would puzzle a user
    "int_.*": "a whole number",
    "float_.*": "a number",
    "bool_.*": "true or false",
    "string_type": "text",
    "tuple_type": "a list",
    "too_long": "a shorter list",
    ".*too_short": "given a value, not left empty",
    "model_type|dict_type": "a mapping of keys to values",
}


def validated(block: type[Block], data: Any, key: str = "", context: Any = None) -> Block:
    """Raises UsageError for wrong data. `key` is where the block stands in the config, as in `eval.eos`."""
    try:
        return block.model_validate(data, context=context)
    except ValidationError as error:
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise UsageError("\n".join(explain(problem, block, key) for problem in problems[:3])) from None


def explain(problem: Mapping[str, Any], block: type[BaseModel], above: str = "") -> str:
    """The message for one of pydantic's errors. It names the key as the user would write it."""
    location = [part for part in problem["loc"] if isinstance(part, str) and part != "[key]"]
    key = ".".join(filter(None, [above, *location]))
    if problem["type"] == "extra_forbidden":
        known = _keys_at(block, location[:-1])
        if key in LoadBlock.model_fields:
            return f"Unknown key '{key}'. Did you mean 'load.{key}'?"
        return f"Unknown key '{key}'. {suggest(location[-1], known if '.' in key else [*known, 'exp'])}"
    if problem["type"] == "missing":
        return f"{key} is missing."
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
    kind = problem["type"]
    message = next((f"should be {_SHOULD_BE[each]}" for each in _SHOULD_BE if re.match(each, kind)), message)
    shown = isinstance(problem["input"], int | float) or kind in ("literal_error", "int_parsing")
    return f"{key}: {message}" + (f" (got {problem['input']})." if shown else ".")


def _keys_at(kind: Any, location: list[str]) -> list[str]:
    """The keys that are allowed in the block at this place in the config."""
    for part in location:
        is_block = isinstance(kind, type) and issubclass(kind, BaseModel)
        kind = kind.model_fields[part].annotation if is_block else get_args(kind)[1]
        if type(None) in get_args(kind):
            kind = get_args(kind)[0]
    return list(kind.model_fields)
