"""Lists every key of the config from its schema, and makes up values for them."""

from types import UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from pydantic import BaseModel

# Where a user chooses the last part of a key, or where a made-up word would be refused as unknown.
NAMES = {"args": "seed", "limits": "p99_ttft_ms", "goodput": "ttft_ms", "floors": "inferencex"}
WORDS = {
    "engine": ["sglang"],
    "model": ["minimax_m3"],
    "hardware": ["b200"],
    "workload": ["sglang"],
    "arm": ["other"],
    "row": ["other"],
    "router": ["dynamo"],
    "url": ["http://127.0.0.1:9"],
    "metrics": ["median_ttft_ms"],
    "api_key_env": ["HOME"],
    "protocol": ["sglang"],
    "prompt_salt": ["123"],
}


def bare(kind):
    """The type without its constraints, and without None."""
    if get_origin(kind) in (Annotated, Union, UnionType):
        return bare(get_args(kind)[0])
    return kind


def is_block(kind):
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def keys_of(kind, data, path=()):
    """Each key's path and type. Of the blocks that a user names, the first in `data` is taken."""
    kind = bare(kind)
    if is_block(kind):
        for name, field in kind.model_fields.items():
            yield from keys_of(field.annotation, (data or {}).get(name), (*path, name))
    elif get_origin(kind) is dict:
        inner = bare(get_args(kind)[1])
        for name in list(data or ())[:1] if is_block(inner) else [NAMES.get(path[-1], "made_up")]:
            yield from keys_of(inner, (data or {}).get(name), (*path, name))
    else:
        yield path, kind


def values_for(name, kind, random):
    """Candidates, some of which the key's constraints will refuse."""
    kind = bare(kind)
    if get_origin(kind) is tuple:
        first, second = get_args(kind)
        singles = values_for(name, first, random)
        return [[value] if second is ... else [value, value] for value in singles]
    if get_origin(kind) is Literal:
        return random.sample(get_args(kind), len(get_args(kind)))
    numbers = [random.randrange(3, 8), 2]
    by_type = {bool: [True, False], int: numbers, float: [random.uniform(0.3, 0.4), *numbers]}
    return by_type.get(kind) or WORDS.get(name) or [f"made-up-{random.randrange(100)}"]
