"""One module a router, each with a `ROUTER`. None of them imports the router itself."""

from importlib import import_module
from pkgutil import iter_modules

from sweep.engines.routers.base import Router

NATIVE = "native"  # stands for the router of whichever engine is used


def router_names() -> list[str]:
    return [NATIVE, *(module.name for module in iter_modules(__path__) if module.name != "base")]


def get_router(name: str, engine: str) -> Router:
    module = f"{engine}_router" if name == NATIVE else name
    if module not in router_names():
        raise ValueError(f"{engine} has no router of its own")
    router: Router = import_module(f"{__name__}.{module}").ROUTER
    return router
