"""Writes a winner's difference from its published recipe, in the YAML of vllm-project/recipes."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import PurePosixPath
from typing import Any

import yaml

from sweep.analysis.best import Entry, Ranking, rankings
from sweep.analysis.names import load_name
from sweep.analysis.rows import distinct, passed_eval
from sweep.columns import PointRow
from sweep.config.library import read_yaml
from sweep.config.run import validated
from sweep.config.schema import Hardware, Published, PublishedCommand
from sweep.core.errors import UsageError
from sweep.core.redact import HIDDEN
from sweep.engines import get_engine
from sweep.engines.base import Layout, as_mapping
from sweep.recipes.base import NoRecipe, identifier, read_flags, spellings_in
from sweep.recipes.vllm_recipes import as_published, read_vllm_recipe
from sweep.report.commands import shell_line
from sweep.report.formatting import figures, measured, percent
from sweep.report.sections.ranking import describe_gain
from sweep.store.results import Results

_VLLM = get_engine("vllm")
_LATENCIES = ("median_ttft_ms", "median_tpot_ms")
_WIDTH = 108


@dataclass(frozen=True)
class _Difference:
    """What a server has that the published command of its strategy does not, and the other way round."""

    strategy: str
    words: list[str]
    env: dict[str, str]
    replaces_a_flag: bool
    removed: list[str]
    secrets: list[str]

    def __len__(self) -> int:
        return len(self.words) + len(self.env) + len(self.removed) + len(self.secrets)


def vllm_override(results: Results, recipes: str | None) -> str:
    """One YAML document for each workload. With `recipes`, the published commands are read from there."""
    found = rankings(results.points, results.run.limits, results.run.tuning)
    won = [(ranking, ranking.winner) for ranking in found if ranking.winner]
    if not won:
        raise UsageError(f"{results.directory} has no winner: no server has a valid point within the limits.")
    return "---\n".join(_Override(results, ranking, winner, recipes).text() for ranking, winner in won)


class _Override:
    def __init__(self, results: Results, ranking: Ranking, winner: Entry, recipes: str | None) -> None:
        self._results, self._ranking, self._winner = results, ranking, winner
        self._row = row = winner.peak[0]
        if row["engine"] != "vllm" or row["router"]:
            raise UsageError(f"The winner of {ranking.workload} is not a single vLLM server.")
        if row["fixed_acceptance_length"]:
            raise UsageError("The winner's acceptance length was forced, so it is no command to serve with.")
        path = results.directory / "config.yaml"
        config = read_yaml(path) if path.exists() else {}
        self._published = _published_for(row, config, recipes)
        self._folders = {name: _as_planned(folder) for name, folder in (config.get("weights") or {}).items()}
        difference = self._difference_of(row)
        if difference is None:
            raise UsageError(
                f"The winner's layout is of none of the strategies that are published for {row['hardware']}: "
                f"{', '.join(self._published.strategies)}."
            )
        self._difference = difference

    def text(self) -> str:
        published, difference = self._published, self._difference
        scope = f"the variant {published.variant}, on {published.hardware}, with {difference.strategy}"
        lines = [f"For models/{published.recipe}.yaml of vllm-project/recipes: {scope}."]
        if self._results.simulated:
            lines.insert(
                0, "SIMULATED: these figures are a rehearsal's, and are no evidence. Do not publish."
            )
        content = self._content()
        if content:
            lines.append(
                "Add this at the end of the sections of the same names, and keep what they hold. "
                "The KV store deployments that are built on this command change with it."
            )
        if not difference:
            lines.append("The winner is the published command, so there is nothing to change.")
        lines += self._left_out()
        wrapped = [part for line in lines for part in textwrap.wrap(line, _WIDTH, break_on_hyphens=False)]
        body = yaml.safe_dump(content, sort_keys=False, width=1000) if content else ""
        return _comment(wrapped) + body + "\n" + _comment(list(self._evidence()))

    def _content(self) -> dict[str, Any]:
        """A strategy's override reaches every variant, and loses to a feature's flags.

        Only a feature can be limited to one variant, GPU and strategy. It has flags, but no variables.
        """
        published, difference = self._published, self._difference
        content: dict[str, Any] = {}
        for_strategy: dict[str, Any] = {}
        if difference.words and published.is_only_variant and not difference.replaces_a_flag:
            for_strategy["extra_args"] = difference.words
        elif difference.words:
            content["features"] = self._feature()
        if difference.env and published.is_only_variant:
            for_strategy["extra_env"] = difference.env
        if for_strategy:
            overrides = {"hardware_overrides": {published.hardware: for_strategy}}
            content["strategy_overrides"] = {difference.strategy: overrides}
        return content

    def _feature(self) -> dict[str, Any]:
        variant, hardware, strategy = (
            self._published.variant,
            self._published.hardware,
            self._difference.strategy,
        )
        tuned = {
            "label": "Tuned",
            "variants": [variant],
            "args": [],
            "hardware_overrides": {hardware: {"args": self._difference.words}},
        }
        feature = {
            "description": f"Tuned for the {variant} variant on {hardware}, with {self._ranking.workload}",
            "strategies": [strategy],
            "default_mode": "tuned",
            "modes": {"tuned": tuned, "untuned": {"label": "Untuned", "args": []}},  # each variant needs one
        }
        return {identifier(f"tuned_{variant}_{hardware}_{strategy}"): feature}

    def _left_out(self) -> Iterator[str]:
        published, difference = self._published, self._difference
        if difference.env and not published.is_only_variant:
            yield (
                f"Not included: the winner also set {json.dumps(difference.env)}. No key limits a variable "
                f"to one variant and one strategy. variants.{published.variant}.hardware_overrides."
                f"{published.hardware}.extra_env would set it for every strategy."
            )
        if difference.removed:
            yield (
                f"Not included: the winner ran without {', '.join(difference.removed)}. "
                "An override cannot take a setting away."
            )
        if difference.secrets:
            yield f"Not included, because they are secret: {', '.join(difference.secrets)}."
        if self._row["source"] or self._row["files"]:
            yield "The winner ran with a source checkout or with files of its own, which are not included."
        if tuple(self._row["argv"][:2]) != _VLLM.command:
            yield "The winner ran with a command of its own, which is not included."

    def _evidence(self) -> Iterator[str]:
        """In Markdown, for the pull request."""
        row, run = self._row, self._results.run
        start = next(filter(self._is_published, self._ranking.entries), None)
        entries = (
            {"Published": start, "Winner": self._winner} if start is not self._winner else {"Winner": start}
        )
        shown = {name: entry.peak for name, entry in entries.items() if entry and entry.peak}
        rows = [each for peak in shown.values() for each in peak]
        columns = figures(measured([self._ranking.metric, *_LATENCIES, *run.limits], rows), rows, run.limits)
        limits = ", ".join(f"{metric} <= {limit:g}" for metric, limit in run.limits.items())
        engine = " ".join(distinct(["vLLM", row["engine_version"], row["image"] and f"({row['image']})"]))
        yield f"{row['model']} on {row['gpu_name'] or row['hardware']}, {engine}."
        yield f"Workload: {self._ranking.workload}. Each server is at its best load" + (
            f" within {limits}." if limits else "."
        )
        yield ""
        yield f"| Command | GPUs | Load | Boots | {' | '.join(column.title for column in columns)} |"
        yield "|---" * (4 + len(columns)) + "|"
        for name, peak in shown.items():
            label = f"{name} (simulated)" if self._results.simulated else name
            cells = [label, peak[0]["gpus"], load_name(peak[0]), len(peak)]
            yield f"| {' | '.join(map(str, [*cells, *(column.text(peak) for column in columns)]))} |"
        yield ""
        if self._difference:
            yield self._gain(start)
        own = [each for each in self._results.evals if each["vouches_for"] == row["recipe_id"]]
        passed = ", ".join(distinct(each["eval"] for each in own if passed_eval(each)))
        yield (
            f"The winner passed {passed}."
            if passed
            else "No eval with a floor checked the winner's accuracy."
        )
        yield f"Measured with: {shell_line(run.command)}"

    def _gain(self, start: Entry | None) -> str:
        if start is None:
            return "This run did not measure the published command, so it shows no gain over that."
        if not (start.score and self._winner.score):
            return "The published command had no valid point within the limits."
        tuning = self._results.run.tuning
        if (
            tuning
            and (first := tuning["start"])["scores"]
            and (winner := tuning["winner"])
            and winner["scores"]
        ):
            compared = (start.peak[0]["recipe_id"], self._row["recipe_id"])
            if compared == (first["recipe_id"], winner["recipe_id"]):
                return f"Gain: {describe_gain(first, winner)[0]}."
        gain = percent(self._winner.score / start.score - 1)
        return f"Gain: {gain}. Luck flatters the best of several servers, so confirm it with an A/B."

    def _is_published(self, entry: Entry) -> bool:
        """Whether the server is the published command of the winner's strategy, as it stands."""
        row = entry.rows[0]
        if any(row.get(key) != self._row.get(key) for key in ("model", "hardware", "engine", "router")):
            return False
        difference = self._difference_of(row)
        return difference is not None and not difference and difference.strategy == self._difference.strategy

    def _difference_of(self, row: PointRow) -> _Difference | None:
        # The layout's flags are the first. Any before them are those of a `command` that wraps vLLM.
        words = list(dropwhile(lambda word: word != "--tensor-parallel-size", row["argv"]))
        for name, folder in self._folders.items():
            words = [folder.sub(name, word) for word in words]
        differences = [
            _difference(strategy, command, words, row["env"])
            for strategy, command in self._published.strategies.items()
            if _kind(command.flags) == _kind(words)
            and strategy.startswith("multi_node") == ((row["nodes"] or 1) > 1)
        ]
        return min(differences, key=len, default=None)


def _difference(
    strategy: str, command: PublishedCommand, words: Sequence[str], env: Mapping[str, str]
) -> _Difference:
    before, flags = read_flags(_VLLM, command.flags), read_flags(_VLLM, words)
    changed = {flag: value for flag, value in flags.items() if _read(before.get(flag)) != _read(value)}
    added = dict(sorted(env.items() - _VLLM.cache_reset_env.items() - command.env.items()))
    secrets = [name for name, value in (changed | added).items() if HIDDEN in str(value)]
    spellings = spellings_in(_VLLM, [*words, *command.flags])  # so that the site drops the earlier value
    public = {spellings.get(flag, flag): value for flag, value in changed.items() if flag not in secrets}
    removed_flags = [f"--{flag}" for flag in before if flag not in flags]
    return _Difference(
        strategy,
        _VLLM.flag_words(public),
        {name: value for name, value in added.items() if name not in secrets},
        replaces_a_flag=bool(_heads(changed) & _heads(before)),
        removed=removed_flags + [name for name in command.env if name not in env],
        secrets=secrets,
    )


def _published_for(row: PointRow, config: Mapping[str, Any], recipes: str | None) -> Published:
    if recipes:
        hardware = Hardware(name=row["hardware"] or "", gpus_per_node=1)
        try:
            recipe = read_vllm_recipe(recipes, row["model"], hardware)
        except NoRecipe as reason:
            raise UsageError(f"There is no recipe to compare the winner with: {reason}.") from None
        return as_published(recipe, recipe.strategies, row["model"], hardware.name)
    if config.get("published"):
        published = validated(Published, config["published"], "published")
        if (published.checkpoint, published.hardware) == (row["model"], row["hardware"]):
            return published
    raise UsageError(
        f"The run did not start from a published recipe for {row['model']} on {row['hardware']}. "
        "Add --recipes URL_OR_DIR, to compare the winner with the one that is there."
    )


def _as_planned(folder: str) -> re.Pattern[str]:
    """Finds a folder of `weights` as a flag's value or in its JSON, where planning has made it absolute."""
    path = PurePosixPath(re.sub(r"^~[^/]*/", "", folder))
    parents = "" if path.is_absolute() else '(/[^"]*)?/'
    return re.compile(f'(?<![^"]){parents}{re.escape(str(path))}(?![^"])')


def _kind(words: Sequence[str]) -> tuple[str, bool, bool]:
    """What tells the site's strategies apart. Their counts of GPUs may be overridden."""
    layout = Layout(**_VLLM.sizes(read_flags(_VLLM, words)))
    return layout.parallelism, layout.pp > 1, layout.dp > 1


def _read(value: Any) -> Any:
    """JSON is the same however it is spaced."""
    with suppress(ValueError):
        return as_mapping(value) or value
    return value


def _heads(flags: Mapping[str, Any]) -> set[str]:
    return {flag.partition(".")[0] for flag in flags}


def _comment(lines: list[str]) -> str:
    return "".join(f"# {' '.join(line.split())}".rstrip() + "\n" for line in lines)
