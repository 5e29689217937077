"""Writes a tuning run's winner as an experiment that needs no other file of the user's."""

import re
from functools import reduce
from typing import Any

import yaml

from sweep.config.compose import Library
from sweep.config.formula import as_written
from sweep.config.library import MULTIPLE
from sweep.core.redact import HIDDEN
from sweep.engines.routers import NATIVE
from sweep.model import Work
from sweep.plan.cells import Cell, cells_of
from sweep.plan.plan import Plan

_ONLY_FOR_TUNING = (
    "experiment",
    "tune",
    "axes",
    "results_dir",
    "retry_failed",
    "refresh_images",
    "refresh_refs",
    "notes",
)


def best_experiment(plan: Plan, recipe_id: str) -> str:
    """The run's config, narrowed to one server, and without all that the bundled files already say."""
    work = next(work for work in plan.works if work.server.recipe_id == recipe_id)
    config, library = _narrowed(plan, work), Library()
    choices = {group: [n for n in config.get(group, ()) if n in library.options(group)] for group in MULTIPLE}
    choices |= {group: [config[group]["kind"]] for group in ("runtime", "cluster")}
    if (router := plan.config.router.name) != NATIVE and router in library.options("router"):
        choices["router"] = [router]
    chosen = {group: names[0] if len(names) == 1 else names for group, names in choices.items()}
    bundled = library.compose([f"{group}={_as_override(choice)}" for group, choice in chosen.items()])
    changes = _escaped_for_yaml(_changes_from(config, bundled))
    experiment = {"experiment": f"{plan.experiment}_best", **chosen, **changes}
    # A group's key holds either the choice or the changes to it. With both, the choice goes under `defaults`.
    if defaults := [{f"override /{group}": chosen[group]} for group in chosen if group in changes]:
        experiment = {"defaults": defaults, **experiment}
    return yaml.dump(experiment, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True)


def _narrowed(plan: Plan, work: Work) -> dict[str, Any]:
    config = {k: v for k, v in yaml.safe_load(plan.config_yaml).items() if k not in _ONLY_FOR_TUNING}
    cell = _cell_of(plan, work)
    for group in ("model", "engine", "workload"):
        config[group] = {key: own for key, own in config[group].items() if own["name"] == cell.facts[group]}
    # In a deployment, a condition may hold for some of the roles only, so it has to stay.
    config["recipe"] = {
        name: layer if cell.router else _unconditional(layer)
        for name, layer in config["recipe"].items()
        if any(plan.config.recipe[name].when.holds(own.facts) for own in cell.for_each_role())
    }
    if row := config["grid"].get(cell.row_name):
        # The other rows keep their names, which a condition elsewhere may use.
        config["grid"] = dict.fromkeys(config["grid"]) | {cell.row_name: _unconditional(row)}
    config["only"] = {name: values for name, values in config["only"].items() if not name.startswith("axes.")}
    if sum(other.points[0].recipe_family_id == work.points[0].recipe_family_id for other in plan.works) > 1:
        config["only"]["concurrency"] = [point.load.concurrency for point in work.points]
    if all(point.load.is_steady for point in work.points):  # which is tuning's default, not a grid's
        config["load"]["measure"] = "steady"
    if work.server.axes:
        _fix_axes(config, cell, dict(work.server.axes))
    return config


def _cell_of(plan: Plan, work: Work) -> Cell:
    server, point = work.server, work.points[0]
    return next(
        cell
        for cell in cells_of(plan.config)
        if (cell.row_name, cell.workload, cell.engine.name) == (point.grid_row, point.workload, server.engine)
        and cell.model.checkpoint == server.model
        and point.isl in (cell.isl, None)
        and point.osl in (cell.osl, None)
        and server.axes in (cell.combination.shown_for(is_split=cell.row.prefill is not None), ())
    )


def _fix_axes(config: dict[str, Any], cell: Cell, shown: dict[str, str]) -> None:
    """Puts the axes' values last under `server`, where they override everything as they did before.

    What `server` cannot say, such as one role's flag or number of replicas, stays an axis with one value.
    """
    for axis, value in as_written({axis: cell.combination.values[axis] for axis in shown}).items():
        role = axis.split(".")[:1] if axis.startswith(("prefill.", "decode.")) else []
        stays = bool(role or axis == "replicas" or (cell.router and config["server"].get("when")))
        *path, name = f"{'axes' if stays else 'server'}.{axis}".split(".", 2 + len(role))
        settings = reduce(lambda block, key: block.setdefault(key, {}), path, config)
        settings.pop(name, None)
        stored = HIDDEN if HIDDEN in shown[axis] else value
        settings[name] = [stored] if stays else stored


def _unconditional(layer: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in layer.items() if key != "when"}


def _as_override(choice: list[str] | str) -> str:
    return choice if isinstance(choice, str) else f"[{','.join(choice)}]"


def _changes_from(config: dict[str, Any], bundled: dict[str, Any]) -> dict[str, Any]:
    """What has to be laid over `bundled` to give `config`."""
    changes = {}
    for key, value in config.items():
        if isinstance(value, dict) and isinstance(bundled.get(key), dict):
            if inner := _changes_from(value, bundled[key]):
                changes[key] = inner
        elif key not in bundled or value != bundled[key]:
            changes[key] = value
    return changes


def _escaped_for_yaml(value: Any, key: str = "") -> Any:
    """A secret is never stored, so it is read from the environment. Any other `${` has to stay text."""
    if isinstance(value, dict):
        return {name: _escaped_for_yaml(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_escaped_for_yaml(item, key) for item in value]
    if not isinstance(value, str):
        return value
    variable = re.sub(r"\W", "_", key.lstrip("-")).upper()
    return f"${{oc.env:{variable}}}" if HIDDEN in value else value.replace("${", r"\${")
