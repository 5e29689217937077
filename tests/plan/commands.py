"""Reads a planned command back into flags."""

from sweep.plan.plan import make_plan


def flags_of(argv):
    flags = {}
    for flag in "\0".join(argv).split("\0--")[1:]:
        name, *values = flag.split("\0")
        assert name not in flags, f"--{name} is given twice"
        flags[name] = True if not values else values[0] if len(values) == 1 else values
    return flags


def rows(*overrides, config_dir=None):
    points = make_plan(overrides, config_dir).points
    return [point.columns() | {"flags": flags_of(point.server.argv)} for point in points]


def first(*overrides, config_dir=None):
    return rows(*overrides, config_dir=config_dir)[0]
