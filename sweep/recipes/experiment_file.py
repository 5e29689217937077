"""The text of a new experiment: short, commented, and laid out as the bundled ones are."""

import re
import shlex
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sweep.config.schema import Published
from sweep.core.words import counted
from sweep.recipes.rows import Row
from sweep.recipes.screening import caution

_WIDTH = 108
_BARE = re.compile(r"(?!(true|false|null)$)[\w/]([\w./:+-]*\w)?", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class ExperimentFile:
    heading: list[str]
    model_name: str
    model: dict[str, Any]
    choices: dict[str, str]  # of hardware, engine and so on
    lengths: dict[str, int]
    rows: list[Row]
    spellings: Mapping[str, str]
    published: Published | None
    speculates: bool
    is_cpu: bool
    ending: list[str]

    def text(self) -> str:
        sections = [
            _comment(self.heading),
            ["model:", f"  {self.model_name}:", *_lines(self.model, depth=2), *_lines(self.choices, depth=0)],
            list(self._load()),
            list(self._recipe()),
            list(self._grid()),
            list(self._published()),
            [f"# {line}" for line in self.ending],
        ]
        return "\n\n".join("\n".join(section) for section in sections if section) + "\n"

    def _load(self) -> Iterator[str]:
        yield "# The tokens of each prompt and reply. The concurrencies below are for these lengths."
        yield from _lines(self.lengths, depth=0)
        if self.speculates:
            yield "load:"
            yield "  chat_template: true  # raw random tokens distort the acceptance rate of speculation"

    def _recipe(self) -> Iterator[str]:
        blocks = list(self._blocks())
        if self.is_cpu:
            blocks += ["  cpu:", "    args:", "      dtype: float32  # most CPUs have no bf16 instructions"]
        if blocks:
            yield from ["recipe:", *blocks]

    def _blocks(self) -> Iterator[str]:
        """What all strategies share is written once."""
        strategies = {row.strategy.name: row.strategy for row in self.rows}
        settings = {
            name: ({"image": each.image} if each.image else {}, each.flags, each.env)
            for name, each in strategies.items()
        }
        shared = [_common(parts) for parts in zip(*settings.values(), strict=True)]
        yield from self._block("published", [], *shared)
        for name, parts in settings.items():
            own = [
                {k: v for k, v in part.items() if k not in common}
                for part, common in zip(parts, shared, strict=True)
            ]
            rows = [row.name for row in self.rows if row.strategy.name == name]
            yield from self._block(f"for_{name}", rows, *own)
        for row in self.rows:
            if row.mode:
                yield from self._block(f"for_{row.name}", [row.name], {}, row.mode.flags, {})

    def _block(
        self,
        name: str,
        rows: Sequence[str],
        image: dict[str, Any],
        flags: dict[str, Any],
        env: dict[str, Any],
    ) -> Iterator[str]:
        if not (image or flags or env):
            return
        yield f"  {name}:"
        if rows:
            yield f"    when: {_value({'row': rows})}"
        yield from _lines(image, depth=2)
        if flags:
            yield "    args:"
        for flag, value in flags.items():
            text = caution(flag, value)
            yield f"      {self.spellings.get(flag, flag)}: {_value(value)}" + (f"  # {text}" if text else "")
        if env:
            yield from ["    env:", *_lines(env, depth=3)]

    def _grid(self) -> Iterator[str]:
        yield "grid:  # a range doubles and keeps its end, so 1..12 is 1, 2, 4, 8 and 12"
        width = max(len(row.name) for row in self.rows) + 1
        for row in self.rows:
            users = f"1..{row.most_users}" if row.most_users > 1 else 1
            keys = row.sizes | {"concurrency": users} | ({"args": row.args} if row.args else {})
            remark = "" if row.capacity is None else f"  # its KV cache holds {counted(row.capacity, 'user')}"
            if row.batch and row.batch == row.most_users != row.capacity:
                remark += f"{', but' if remark else '  #'} it runs {row.batch:,} at once"
            yield f"  {row.name + ':':<{width}} {_value(keys)}{remark}"

    def _published(self) -> Iterator[str]:
        if not self.published:
            return
        yield "published:  # what `export --format vllm-recipe` compares the winner with; do not edit it"
        yield from _lines(self.published.model_dump(exclude={"strategies"}, exclude_defaults=True), depth=1)
        yield "  strategies:"
        for name, command in self.published.strategies.items():
            keys: dict[str, Any] = {"flags": shlex.join(command.flags)}
            if command.env:
                keys["env"] = command.env
            yield f"    {name}: {_value(keys)}"


def _common(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in parts[0].items() if all(part.get(key) == value for part in parts)}


def _comment(paragraphs: Sequence[str]) -> list[str]:
    wrapped = (
        textwrap.wrap(text, _WIDTH, break_long_words=False, break_on_hyphens=False) for text in paragraphs
    )
    return [f"# {line}" for lines in wrapped for line in lines]


def _lines(settings: Mapping[str, Any], depth: int) -> list[str]:
    return [f"{'  ' * depth}{key}: {_value(value)}" for key, value in settings.items()]


def _value(value: Any) -> str:
    """As YAML on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    if _BARE.fullmatch(value):
        return value
    return "'" + value.replace("'", "''").replace("${", "\\${") + "'"
