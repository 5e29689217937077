"""The config's blocks that describe a load: a workload's file, a row's `load` and the top-level `load`.

A block may hold the keys of any kind of workload, because one run may have several.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import fields
from math import ceil
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    ConfigDict,
    Field,
    PlainValidator,
    PrivateAttr,
    TypeAdapter,
    create_model,
    field_validator,
)

from sweep.config.formula import Formula, Typed, parse_formulas, variables_in, work_out
from sweep.config.kinds import TARGET, kind_of
from sweep.config.library import Loader
from sweep.core.errors import UsageError, suggest
from sweep.core.fields import Amount, ConfigBlock, Count, Positive, Several, expanded
from sweep.model.load import MAX_REQUESTS, Load, LoadSettings, Tokens
from sweep.workloads import KINDS, Workload

MAX_CONCURRENCY = 65_536
EXACT_COUNTS = {"requests_per_user": "num_requests", "warmups_per_user": "warmup_requests"}

_KEYS_OF_KINDS: dict[str, Any] = {
    name: (field.annotation, copy(field))
    for kind in KINDS.values()
    for name, field in kind.model_fields.items()
    if name not in LoadSettings.model_fields
}
_KindSettings = create_model("_KindSettings", __base__=LoadSettings, **_KEYS_OF_KINDS)


_USERS: TypeAdapter[int] = TypeAdapter(Annotated[Positive, Field(le=MAX_CONCURRENCY)])


def _users_or_formula(value: Any) -> int | str:
    if not (isinstance(value, str) and "$(" in value):
        return _USERS.validate_python(value)
    for formula in _ends_of(value):
        if isinstance(formula, Formula) and (others := variables_in(formula) - {"gpus"}):
            raise ValueError(f"may be a formula of gpus alone, not of {min(others)}")
    return value


def _ends_of(text: str) -> list[Any]:
    """The formula, or the two ends of a range such as `$(gpus)..$(64 * gpus)`."""
    return [parse_formulas(end.strip()) for end in text.split("..")]


def concurrencies_for(values: Sequence[int | str], gpus: int) -> tuple[int, ...]:
    """Works out each formula for a deployment of this size. A fraction of a user is rounded up."""
    users: list[int] = []
    for value in values:
        if isinstance(value, int):
            users.append(value)
            continue
        try:
            ends = [ceil(float(end)) for end in work_out(_ends_of(value), {"gpus": gpus})]
            numbers = ends if len(ends) == 1 else expanded(["..".join(map(str, ends))])
            users += map(_USERS.validate_python, numbers)
        except (ValueError, TypeError, OverflowError):
            raise UsageError(
                f"concurrency: with gpus={gpus}, {value} should give a number from 1 to {MAX_CONCURRENCY:,}, "
                "or a range of such numbers that does not go down."
            ) from None
    return tuple(dict.fromkeys(users))


class _ExactCounts(ConfigBlock):
    num_requests: Annotated[Positive, Field(le=MAX_REQUESTS)] | None = None
    warmup_requests: Annotated[Count, Field(le=MAX_REQUESTS)] | None = None


class Swept(_ExactCounts):
    """The values that a grid row sweeps. Given at the top level, each one replaces it on every row."""

    concurrency: Several[Annotated[int | str, PlainValidator(_users_or_formula)]] | None = None
    request_rate: Several[Amount] | None = None
    isl: Several[Tokens] | None = None
    osl: Several[Tokens] | None = None
    repeats: Positive | None = None


class LoadBlock(_KindSettings, _ExactCounts):  # type: ignore[misc, valid-type]
    """The keys of a user's own kind are kept as they were written, for its class to validate."""

    model_config = ConfigDict(extra="allow")

    prompts: Literal[*KINDS] = "random"  # type: ignore[valid-type]
    speed: Several[Amount] | None = None  # only a search takes more than one
    requests_per_user: Annotated[Count, Field(le=10_000)] = 0
    warmups_per_user: Annotated[Count, Field(le=10_000)] = 0

    @field_validator("body", mode="before")
    @classmethod
    def _read_body(cls, body: Any) -> Any:
        return _parsed(body)

    @field_validator("headers", mode="before")
    @classmethod
    def _read_headers(cls, headers: Any) -> Any:
        """best.yaml reads them from an environment variable, as text."""
        return _parsed(Typed(headers)) if isinstance(headers, str) else headers

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self if name in self.model_fields_set and value is not None}


class WorkloadBlock(LoadBlock):
    """A file in conf/workload."""

    name: str
    _target: type[Workload] | None = PrivateAttr(None)

    @property
    def kind(self) -> type[Workload]:
        return self._target or KINDS[self.prompts]

    def overridden_by(self, row: LoadBlock, everywhere: LoadBlock) -> Self:
        """Each layer replaces the keys that it sets. `body` and `headers` are merged key by key."""
        given = row.given() | everywhere.given()
        for name in given.keys() & {"body", "headers"}:
            given[name] = getattr(self, name) | getattr(row, name) | getattr(everywhere, name)
        # The workload's exact count would otherwise win over a count per user that was asked for.
        replaced = {exact: None for per_user, exact in EXACT_COUNTS.items() if per_user in given}
        return self.model_copy(update=self._class_defaults() | replaced | given)

    def _class_defaults(self) -> dict[str, Any]:
        """A user's class may have another default for a common key, such as `osl`."""
        defaults = {name: self.kind.model_fields[name].default for name in LoadSettings.model_fields}
        unset = defaults.keys() - self.model_fields_set
        return {name: defaults[name] for name in unset if defaults[name] != getattr(self, name)}


def find_workload_kinds(
    workloads: Mapping[str, WorkloadBlock], loads: Mapping[str, LoadBlock], config_dir: Path | None
) -> None:
    """Loads each class that a `_target_` names, and refuses the keys that no kind has.

    `loads` holds the `load` blocks, each under its place in the config.
    """
    for name, workload in workloads.items():
        if TARGET in workload.given():
            workload._target = kind_of(workload.given()[TARGET], Workload, "workload", config_dir)  # type: ignore[type-abstract]
            _refuse_taken_names(workload.kind)
        _refuse_unknown_keys(f"workload.{name}", workload, [TARGET, *workload.kind.model_fields])
    own_keys = [name for workload in workloads.values() for name in workload.kind.model_fields]
    for place, block in loads.items():
        _refuse_unknown_keys(place, block, own_keys)


def _refuse_taken_names(kind: type[Workload]) -> None:
    taken = {*WorkloadBlock.model_fields, *(field.name for field in fields(Load))}
    for name in kind.users_settings():
        if name in taken or hasattr(kind, name):
            raise UsageError(
                f"{kind.__name__} cannot have a setting named {name}, which is taken. Rename it."
            )


def _refuse_unknown_keys(place: str, block: LoadBlock, own_keys: list[str]) -> None:
    for name in block.model_extra or ():
        if name not in own_keys:
            hint = suggest(name, dict.fromkeys([*LoadBlock.model_fields, *own_keys]))
            raise UsageError(f"Unknown key '{place}.{name}'. {hint}")


def _parsed(value: Any) -> Any:
    """Reads text from the command line as JSON or, like `[a,b]`, as YAML. Any other text stays as it is."""
    if isinstance(value, dict):
        return {key: _parsed(item) for key, item in value.items()}
    if not isinstance(value, Typed):
        return value
    with suppress(json.JSONDecodeError, RecursionError):
        return json.loads(value.lower() if value in ("True", "False") else value)
    if not value.startswith(("[", "{")):
        return str(value)
    if ":" not in value:  # a secret in a YAML mapping could not be hidden in the stored command
        with suppress(yaml.YAMLError, RecursionError):
            return yaml.load(str(value), Loader)
    raise ValueError('should be valid JSON, as in {"a": 1}. To send it as text, put it in double quotes')
