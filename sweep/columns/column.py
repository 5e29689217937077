"""What is known about a column beside its name and type."""

from dataclasses import dataclass
from typing import Literal, get_type_hints


@dataclass(frozen=True)
class Column:
    description: str
    unit: str = ""
    better: Literal["higher", "lower", ""] = ""
    title: str = ""  # for reports and the terminal, where `{unit}` stands for the unit


def columns_of(row_type: type) -> dict[str, Column]:
    """The columns of a row type by name, in the order of the table."""
    fields = get_type_hints(row_type, include_extras=True)
    return {name: field.__metadata__[-1] for name, field in fields.items()}
