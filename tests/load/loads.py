"""Makes loads and reads files without the planner."""

from dataclasses import replace
from pathlib import Path

from sweep.model import Load
from sweep.workloads.base import Run
from sweep.workloads.random import RandomPrompts


def random_load(*sizes, **given):
    """Takes the arguments of Load that follow its settings, and any of those settings by name."""
    settings = {name: given.pop(name) for name in list(given) if name in RandomPrompts.model_fields}
    load = Load(RandomPrompts(**settings), *sizes, **given)
    return replace(load, own_content=load.settings.content(load, None))


def changed(load, **given):
    settings = {name: given.pop(name) for name in list(given) if name in RandomPrompts.model_fields}
    return replace(load.with_settings(**settings), **given)


def read_file(kind, path):
    workload = kind(file=str(path))
    workload.read(Run("test", Path()))
    return workload.data
