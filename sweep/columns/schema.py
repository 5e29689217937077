"""The Arrow schemas of the result tables, built from the row types in `sweep.columns`."""

from datetime import datetime
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints, is_typeddict

import pyarrow as pa

from sweep.columns import AnswerRow, BootRow, EvalRow, PointRow, RequestRow, SampleRow
from sweep.columns.column import columns_of
from sweep.columns.points import Float32

FORMAT_VERSION = 1

_SCALARS = {str: pa.string(), int: pa.int64(), float: pa.float64(), Float32: pa.float32(), bool: pa.bool_()}
_CONTAINERS = {list: pa.list_, dict: pa.map_}


def _arrow_type(kind: Any) -> pa.DataType:
    if isinstance(kind, UnionType):  # `X | None`; every Arrow type can be null
        kind = get_args(kind)[0]
    if is_typeddict(kind):
        return pa.struct({name: _arrow_type(field) for name, field in get_type_hints(kind).items()})
    if container := get_origin(kind):
        return _CONTAINERS[container](*map(_arrow_type, get_args(kind)))
    return pa.timestamp("us", tz="UTC") if kind is datetime else _SCALARS[kind]


def _schema(row_type: type) -> pa.Schema:
    """Each field's metadata holds its description, and its unit and better direction if it has them."""
    kinds, fields = get_type_hints(row_type), []
    for name, column in columns_of(row_type).items():
        metadata = {key: text for key, text in vars(column).items() if text and key != "title"}
        fields.append(pa.field(name, _arrow_type(kinds[name]), metadata=metadata))
    return pa.schema(fields)


POINTS, REQUESTS, EVALS, ANSWERS, BOOTS = map(_schema, (PointRow, RequestRow, EvalRow, AnswerRow, BootRow))
SAMPLES = _schema(SampleRow)
