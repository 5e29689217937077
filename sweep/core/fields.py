"""The base class and the field types that the config is made of."""

from functools import cache
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from sweep.core.ranges import expanded

T = TypeVar("T")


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
