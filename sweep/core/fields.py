"""The base class and the field types that the config is made of, and the ranges that lists may hold."""

import re
from decimal import Decimal
from functools import cache
from math import ceil
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

T = TypeVar("T")
MAX_VALUES = 100_000  # in one list

_NUMBER = r"\s*-?(?:\d{1,18}(?:\.\d{1,18})?|\.\d{1,18})\s*"
_DOUBLING = re.compile(rf"({_NUMBER})\.\.(?!\.)({_NUMBER})")
_STEPPED = re.compile(rf"range\(({_NUMBER}(?:,{_NUMBER}){{0,2}})\)")
# Also what was meant as one, and Hydra's other ways to sweep, so that none is taken for a word.
_MEANT_AS_RANGE = re.compile(
    r"(?=.*\.\.)(?=.*\d)[-\d.,\s]+|[\d.]+[kKmM]?\.\.[\d.]+[kKmM]?|(range|choice|interval|sort|shuffle)\(.*",
    re.I,
)


def is_range(value: Any) -> bool:
    return isinstance(value, str) and len(value) < 200 and bool(_MEANT_AS_RANGE.fullmatch(value))


def expanded(values: list[Any]) -> list[Any]:
    """The list with each range's numbers in its place. Raises ValueError for a range that is wrong."""
    numbers: list[Any] = []
    for value in values:
        numbers += map(_plain, _numbers_in(value.strip())) if is_range(value) else [value]
        if len(numbers) > MAX_VALUES:
            raise ValueError(f"has more than {MAX_VALUES:,} values, which is the limit")
    return numbers


def split_words(text: str) -> list[str]:
    """Splits at the commas, except at those of a `range(1,4)`."""
    return re.split(r",(?![-\d.,\s]*\))", text)


def words_of_list(text: str) -> list[str] | None:
    """The items of `[1,2,4..64]` or of a range alone, or None if the text is anything else."""
    if not (text.startswith("[") and text.endswith("]")):
        return [text] if is_range(text) else None
    words = [word.strip() for word in split_words(text[1:-1])]
    return words if all(is_range(word) or re.fullmatch(_NUMBER, word) for word in words) else None


def _numbers_in(text: str) -> list[Decimal]:
    if ends := _DOUBLING.fullmatch(text):
        return _doubling(Decimal(ends[1]), Decimal(ends[2]))
    if arguments := _STEPPED.fullmatch(text):
        return _stepped(*map(Decimal, arguments[1].split(",")))
    raise ValueError(f"cannot read {text}. Write a list as [1,8], and a range as 1..64 or range(8,64,8)")


def _doubling(first: Decimal, last: Decimal) -> list[Decimal]:
    """It keeps its end: `4..48` is 4, 8, 16, 32, 48."""
    if not 0 < first <= last:
        raise ValueError("a range must start above 0 and must not go down, as in 1..64")
    numbers = [first]
    while numbers[-1] < last:
        numbers.append(min(2 * numbers[-1], last))
    return numbers


def _stepped(start: Decimal, stop: Decimal | None = None, step: Decimal = Decimal(1)) -> list[Decimal]:
    """As in Python and Hydra, it leaves its end out: `range(64,256,64)` is 64, 128, 192."""
    if stop is None:
        start, stop = Decimal(0), start
    count = ceil((stop - start) / step) if step else 0
    if count < 1:
        raise ValueError(f"range({start},{stop},{step}) has no values")
    return [start + step * index for index in range(min(count, MAX_VALUES + 1))]


def _plain(number: Decimal) -> int | float:
    return int(number) if number == int(number) else float(number)


def _listed(value: Any) -> Any:
    return expanded(list(value) if isinstance(value, list | tuple) else [value])


def _one_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, str) and "," in value:
        raise ValueError(f"should be a number. Write a list as [{value}]")
    return value


Count = Annotated[int, BeforeValidator(_one_number), Field(ge=0)]
Positive = Annotated[int, BeforeValidator(_one_number), Field(gt=0)]
Amount = Annotated[float, BeforeValidator(_one_number), Field(gt=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Several = Annotated[tuple[T, ...], BeforeValidator(_listed), Field(min_length=1)]
"""A list that is not empty. One value alone stands for a list of one, and a range for its numbers."""


def _lowered(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_lowered, value))
    return value.lower() if isinstance(value, str) else value


@cache
def _keyword_fields(block: type[BaseModel]) -> frozenset[str]:
    """The keys that take one of a few words, in which the case of the letters does not matter."""

    def takes_keywords(kind: Any) -> bool:
        return get_origin(kind) is Literal or any(map(takes_keywords, get_args(kind)))

    return frozenset(name for name, field in block.model_fields.items() if takes_keywords(field.annotation))


class ConfigBlock(BaseModel):
    """A block of the config. Unknown keys are refused, and a key that is null counts as not given."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return {} if data is None else data
        given = {
            key: value for key, value in data.items() if value is not None or key not in cls.model_fields
        }
        return given | {key: _lowered(given[key]) for key in _keyword_fields(cls) & given.keys()}

    def given(self) -> dict[str, Any]:
        """The keys that were set, leaving out those that only have their default."""
        return {name: getattr(self, name) for name in self.model_fields_set}
