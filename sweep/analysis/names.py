"""What a server, a workload and a load are called, in the terminal, the logs, the reports and the exports."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from sweep.analysis.rows import Row, curve_of, distinct, grouped, load_level, method_of, speed_of
from sweep.analysis.settings import process_settings
from sweep.core.words import commit_label, short_hash

Facet = Callable[[Row], str | None]

_MAX_SETTING_LENGTH = 48  # a longer one, such as a flag's JSON, would drown the rest of a name


def joined(*parts: str | None) -> str:
    return " · ".join(part for part in parts if part)


def layout_name(row: Row) -> str | None:
    """For example `TP8+EP8`, `2xTP4+PP2`, or `3P2D TP2/TP4` with prefill before the slash."""
    workers = row.get("workers") or []
    if prefill := sum(worker["role"] == "prefill" for worker in workers):
        return split_layout(prefill, workers[0], len(workers) - prefill, workers[-1])
    return None if row["tp"] is None else aggregated_layout(len(workers), row)


def split_layout(prefills: int, prefill: Row, decodes: int, decode: Row) -> str:
    return f"{prefills}P{decodes}D {_sizes(prefill)}/{_sizes(decode)}"


def aggregated_layout(replicas: int, worker: Row) -> str:
    return f"{replicas}x{_sizes(worker)}" if replicas > 1 else _sizes(worker)


def _sizes(worker: Row) -> str:
    sizes = [f"TP{worker['tp']}"]
    sizes += [f"{name.upper()}{worker[name]}" for name in ("ep", "pp", "dp") if (worker.get(name) or 1) > 1]
    if worker["dp_attention"]:
        sizes.append("DPA")
    return "+".join(sizes)


@cache
def axis_name(axis: str) -> str:
    """Drops `args.` or `env.` and keeps the role, so `decode.args.block-size` is `decode.block-size`."""
    return re.sub(r"^((?:prefill\.|decode\.)?)(?:args|env)\.", r"\1", axis)


def own_axes(axes: Mapping[str, Any], *, is_split: bool) -> dict[str, Any]:
    """The axes that apply to a server. Those of a role do not if it is aggregated, nor `replicas` if not."""
    others = ("replicas",) if is_split else ("prefill.", "decode.")
    return {axis: value for axis, value in axes.items() if not axis.startswith(others)}


def axis_values(row: Row) -> dict[str, str]:
    return {axis_name(axis): text for axis, text in (row.get("axes") or {}).items()}


def lengths_name(row: Row) -> str | None:
    return f"{row['isl']}/{row['osl']}" if row["isl"] and row["osl"] else None


def workload_name(row: Any) -> str:
    method = method_of(row)
    return " ".join(distinct([row["workload"], lengths_name(row), method and f"({method})"]))


def workload_and_gpu_type(row: Row) -> str:
    return joined(workload_name(row), row["hardware"])


def load_name(row: Row) -> str:
    users = f"c={row['concurrency']}" if row["concurrency"] else None
    rate = f"{row['request_rate']:g} req/s" if row["request_rate"] else None
    speed = speed_of(row) or 1
    return joined(rate, users) or ("trace clock" if speed == 1 else f"{speed:g}x trace clock")


def eval_name(row: Row) -> str:
    protocol = row["protocol"] and f"{row['protocol']} protocol"
    return joined(row["eval"], protocol, f"c={row['concurrency']}" if row["concurrency"] else None)


def task_name(row: Row) -> str:
    """What a server is asked to do: a point, as in `1024/1024 c=8`, or an eval."""
    return str(row["eval"]) if "eval" in row else f"{lengths_name(row) or row['workload']} {load_name(row)}"


def arm_name(row: Row) -> str:
    return " = ".join(row["arms"])


def commit_name(row: Row) -> str | None:
    """For example `3f2a9c1d0 "Fuse the norm"`. None if the engine did not come from a repository."""
    if not row.get("engine_commit"):
        return None
    return commit_label(row["engine_commit"], row["engine_subject"], row["engine_dirty"])


def ref_name(ref: str) -> str:
    """A ref in words. `A...B` is git's way to write a merge base."""
    first, is_merge_base, second = ref.partition("...")
    if not is_merge_base:
        return ref
    return f"the merge base of {first} and {second}" if second else f"the merge base of {first}"


def _short_commit(row: Row) -> str | None:
    if not row.get("engine_commit"):
        return None
    return short_hash(row["engine_commit"]) + ("-dirty" if row["engine_dirty"] else "")


def _speculation(row: Row) -> str | None:
    if row["fixed_acceptance_length"]:
        return f"speculative, fixed at {row['fixed_acceptance_length']:g}"
    return "speculative" if row["speculative"] else None


_FACETS: dict[str, Facet] = {
    "model": lambda row: row["model"],
    "precision": lambda row: row["precision"],
    "engine": lambda row: row["engine"],
    "commit": _short_commit,
    "hardware": lambda row: row["hardware"],
    "layout": layout_name,
    "router": lambda row: None if row.get("router") == "native" else row.get("router"),
    "speculation": _speculation,
    "axes": lambda row: joined(*(f"{name}={text}" for name, text in axis_values(row).items())),
}
_ALWAYS_SHOWN = {"layout", "axes"}


class Names:
    """Names the servers of a plan or of some results, so that two servers of one arm never share a name.

    A name leaves out what all the servers have in common. If that leaves two alike, each also gets the name
    of its grid row, or a setting in which they differ.
    """

    def __init__(self, points: Sequence[Any], evals: Sequence[Row] = (), arms: Collection[str] = ()) -> None:
        rows = [*points, *evals]
        varying = {name for name, facet in _FACETS.items() if len(set(map(facet, rows))) > 1}
        methods = set(map(method_of, points))
        common = joined(
            *(_values(facet, rows) for name, facet in _FACETS.items() if name not in varying),
            methods.pop() if len(methods) == 1 else None,
        )
        self.in_common = common and f"Throughout: {common}."
        self.axes = distinct(name for row in rows for name in axis_values(row))
        # A checkpoint's name is long, and often says no more than its precision.
        precisions = grouped(rows, lambda row: row["precision"]).values()
        if all(len({row["model"] for row in alike}) == 1 for alike in precisions):
            varying.discard("model")
        if all(_short_commit(row) in row["arms"] for row in rows):  # as in a bisection
            varying.discard("commit")
        self._shown = varying | _ALWAYS_SHOWN
        self._several_arms = len({*arms, *(arm for row in rows for arm in row["arms"])}) > 1
        self._several_workloads = len(set(map(workload_name, points))) > 1
        self._grid_rows: dict[str, str] = {}  # these three are by recipe_id
        self._settings: dict[str, list[str]] = {}
        self._one_for_each_workload: set[str] = set()  # their settings say no more than the lengths do
        self._variants: dict[object, str] = {}
        self._disambiguate_servers(rows)
        self._disambiguate_series(points)

    def server(self, rows: Sequence[Row], *, without: Collection[str] = ()) -> str:
        """Names one server, or what the servers of one curve or one comparison share.

        `without` names the parts that a title already gives, such as `hardware` or `lengths`.
        """
        shown = self._shown - set(without)
        if not all(map(_speculation, rows)):  # or the name would claim it for an arm without it
            shown.discard("speculation")
        if len(set(map(_short_commit, rows))) > 1:  # their arms or their runs tell them apart
            shown.discard("commit")
        name = joined(*(_values(facet, rows) for name, facet in _FACETS.items() if name in shown))
        first, *others = (self._qualifiers(row, "lengths" in without) for row in rows)
        shared = [text for text in first if all(text in other for other in others)]
        return joined(name or rows[0]["model"] or "endpoint", *shared)

    def arm(self, row: Row) -> str | None:
        """The row's arm, or None if there is only one."""
        return arm_name(row) if self._several_arms else None

    def server_and_arm(self, rows: Sequence[Row]) -> str:
        return joined(self.server(rows), self.arm(rows[0]))

    def boot(self, row: Row) -> str:
        """The server, its arm and, after the first, its repeat."""
        return joined(self.server_and_arm([row]), f"#{row['repeat'] + 1}" if row["repeat"] else None)

    def series(self, rows: Sequence[Row]) -> str:
        return joined(self.server(rows), workload_name(rows[0]) if self._several_workloads else None)

    def point(self, rows: Sequence[Row]) -> str:
        return joined(self.series(rows), load_name(rows[0]))

    def point_or_eval(self, row: Row) -> str:
        return joined(self.server([row]), eval_name(row)) if "eval" in row else self.point([row])

    def in_full(self, row: Row) -> str:
        """With the GPU type and the engine, for a line that is read by itself."""
        rest = self.server([row], without=["hardware", "engine"])
        return joined(row["hardware"], row["engine"], rest)

    def _qualifiers(self, row: Row, lengths_are_known: bool) -> list[str]:
        recipe_id = row["recipe_id"]
        variant = self._variants.get((row.get("series_id"), row.get("grid_row")))
        is_implied = lengths_are_known and recipe_id in self._one_for_each_workload
        settings = [] if is_implied else self._settings.get(recipe_id, [])
        return distinct([variant or self._grid_rows.get(recipe_id), *settings])

    def _disambiguate_servers(self, rows: Sequence[Row]) -> None:
        by_recipe = grouped(rows, lambda row: row["recipe_id"])
        sides = _sides(rows)

        def grid_row(recipe_id: str) -> str:
            measured = by_recipe.get(by_recipe[recipe_id][0].get("vouches_for"), by_recipe[recipe_id])
            return " / ".join(sorted(distinct(row.get("grid_row") for row in measured)))

        def lengths(recipe_id: str) -> frozenset[str | None]:
            return frozenset(lengths_name(row) for row in by_recipe[recipe_id] if "isl" in row)

        def rivals(alike: Sequence[str]) -> list[list[str]]:
            pairs = grouped(((side, each) for each in alike for side in sides[each]), lambda pair: pair[0])
            return [[each for _, each in found] for found in pairs.values() if len(found) > 1]

        def plain_name(recipe_id: str) -> str:
            # An eval's own server lacks only the fixed acceptance length, and must match the one it checks.
            return self.server(by_recipe[recipe_id][:1], without=["speculation"])

        for alike in grouped(by_recipe, plain_name).values():
            groups = [alike]
            if any(len(set(map(grid_row, recipes))) > 1 for recipes in rivals(alike)):
                self._grid_rows |= {recipe_id: grid_row(recipe_id) for recipe_id in alike}
                groups = list(grouped(alike, grid_row).values())
            for group in groups:
                if undivided := rivals(group):
                    self._settings |= _distinguishing_settings({r: by_recipe[r][0] for r in group}, undivided)
                    if all(len(set(map(lengths, recipes))) == len(recipes) for recipes in undivided):
                        self._one_for_each_workload.update(group)

    def _disambiguate_series(self, points: Sequence[Any]) -> None:
        """One server may have several series that share their loads, and differ in a load setting."""
        curves = grouped(points, lambda row: (curve_of(row), row.get("grid_row")))
        for alike in grouped(curves.values(), self.series).values():
            loads = [load for rows in alike for load in set(map(load_level, rows))]
            if len(set(loads)) < len(loads) and len({rows[0]["series_id"] for rows in alike}) > 1:
                labels = distinct(rows[0].get("grid_row") for rows in alike)
                if len(labels) < len(alike):
                    labels = [f"variant {n}" for n in range(1, len(alike) + 1)]
                for rows, label in zip(alike, labels, strict=True):
                    self._variants[rows[0]["series_id"], rows[0].get("grid_row")] = label


def _values(facet: Facet, rows: Iterable[Row]) -> str:
    return " / ".join(distinct(map(facet, rows)))


def _sides(rows: Sequence[Row]) -> dict[str, set[object]]:
    """For each `recipe_id`, the groups within which its name must be its own.

    Servers that take each other's place, in another arm or another run, are known by that arm or run.
    """
    places: dict[object, dict[str, int]] = {}
    versions: dict[str, int] = {}
    for row in rows:
        for arm in row["arms"]:
            at_place = places.setdefault((row["cell_id"], arm), {})
            version = at_place.setdefault(row["recipe_id"], len(at_place))
            versions[row["recipe_id"]] = max(version, versions.get(row["recipe_id"], 0))
    sides: dict[str, set[object]] = {recipe_id: set() for recipe_id in versions}
    for row in rows:
        recipe_id = row["recipe_id"]
        sides[recipe_id].update((arm, versions[recipe_id], _speculation(row)) for arm in row["arms"])
    return sides


def _distinguishing_settings(servers: Mapping[str, Row], rivals: list[list[str]]) -> dict[str, list[str]]:
    """For each server, its values of the few settings that split every list of rivals."""
    settings = {recipe_id: _short_settings(row) for recipe_id, row in servers.items()}

    def split_by(name: str) -> list[list[str]]:
        parts = (grouped(recipes, lambda each: settings[each].get(name)) for recipes in rivals)
        return [part for found in parts for part in found.values() if len(part) > 1]

    def still_alike(parts: list[list[str]]) -> int:
        return sum(len(part) - 1 for part in parts)

    items = [set(own.items()) for own in settings.values()]
    varying = {name for name, _ in set.union(*items) - set.intersection(*items)}
    chosen, names = [], sorted(varying, key=lambda name: (len(name), name))
    while rivals:
        best = min(names, key=lambda name: still_alike(split_by(name)), default="")
        if still_alike(split_by(best)) == still_alike(rivals):
            break
        chosen.append(best)
        rivals = split_by(best)
    told = {each: distinct(own.get(name) for name in chosen) for each, own in settings.items()}
    for recipe_id in {recipe_id for recipes in rivals for recipe_id in recipes}:
        told[recipe_id].append(f"recipe {recipe_id}")
    return told


@cache
def _setting_name(setting: str) -> str:
    """`decode --block-size` is `decode.block-size`, and `env A` is `A`."""
    return re.sub(r"(^|(?<= ))(--|env )", "", setting).replace(" ", ".")


def _short_settings(row: Row) -> dict[str, str]:
    """Each flag and variable that could be part of a name, written as an axis is."""
    values = process_settings(row) | ({"image": row["image"]} if row["image"] else {})
    texts = {}
    for setting, value in values.items():
        name = _setting_name(setting)
        text = f"{name}={value}" if value else name
        if len(text) <= _MAX_SETTING_LENGTH and not setting.endswith("command"):
            texts[setting] = text
    return texts
