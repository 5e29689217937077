"""Gives each kernel its class, by the rules in kernels.yaml and in a user's file like it."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import yaml

from sweep.core.errors import UsageError
from sweep.core.files import read_text
from sweep.core.json_records import convert, refusing_at

_BUNDLED = Path(__file__).with_name("kernels.yaml")
_Word = Annotated[str, msgspec.Meta(min_length=1)]

ATTENTION, COMMUNICATION, UNCLASSED, IDLE, GAPS = "attention", "communication", "unclassed", "idle", "gaps"
BACKGROUND = (COMMUNICATION, "copy")  # these cost a step only the time in which nothing else runs


class Kernel(NamedTuple):
    kind: str
    job: str
    name: str


# The ways in which a GPU runs nothing take their place among the kernels. It is idle while it waits for
# a CPU, which is either launching the model's kernels or in the rest of the engine.
IDLE_IN_MODEL, IDLE_OUTSIDE_MODEL = Kernel(IDLE, "in the model", ""), Kernel(IDLE, "outside the model", "")
QUEUED = Kernel(GAPS, "", "")
PAUSES = (IDLE_IN_MODEL, IDLE_OUTSIDE_MODEL, QUEUED)


class Rule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    kind: _Word
    names: tuple[_Word, ...]
    job: str = ""


def rules_with(own_file: Path | None = None) -> tuple[Rule, ...]:
    """A user's rules are tried first."""
    return (*(_read_rules(own_file) if own_file else ()), *_bundled_rules())


def classify(name: str, rules: Sequence[Rule]) -> Kernel:
    for rule in rules:
        if any(re.search(pattern, name, re.IGNORECASE) for pattern in rule.names):
            return Kernel(rule.kind, rule.job or rule.kind, name)
    return Kernel(UNCLASSED, UNCLASSED, name)


@cache
def _bundled_rules() -> list[Rule]:
    return _read_rules(_BUNDLED)


def _read_rules(path: Path) -> list[Rule]:
    try:
        entries = yaml.safe_load(read_text(path))
    except (OSError, UnicodeDecodeError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read {path}: {error}") from None
    if not isinstance(entries, list):
        raise UsageError(f"{path} should be a list of rules, such as: - {{kind: moe, names: [my_kernel]}}")
    rules = []
    for number, entry in enumerate(entries, 1):
        with refusing_at(path, f"rule {number}"):
            rules.append(_checked(convert(entry, Rule)))
    return rules


def _checked(rule: Rule) -> Rule:
    if rule.kind in (IDLE, GAPS):
        raise ValueError(f"the kind {rule.kind} is kept for time in which no kernel runs")
    for pattern in rule.names:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"'{pattern}' is not a regular expression: {error}") from None
    return rule
