"""One module an engine, each with an `ENGINE`. None of them imports the engine itself."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from sweep.engines.base import Engine


def engine_names() -> list[str]:
    return [module.name for module in iter_modules(__path__) if module.name not in ("base", "routers")]


@cache
def get_engine(name: str) -> Engine:
    engine: Engine = import_module(f"{__name__}.{name}").ENGINE
    return engine
