"""Where the runner keeps things outside a results directory."""

import os
from collections.abc import Mapping
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
# A wheel holds conf/ inside the package; a checkout holds it beside it.
BUNDLED_CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"
CACHE_VARIABLE = "SWEEP_CACHE_DIR"


def cache_dir(environ: Mapping[str, str] = os.environ) -> Path:
    """Holds images, engine environments, compile caches and eval data."""
    if chosen := environ.get(CACHE_VARIABLE):
        return absolute(chosen)
    return Path(environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "inference-sweep"


def absolute(path: str) -> Path:
    """As a shell would read it: `~` is a home directory, and an unknown `~name` stays as written."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 - pathlib's raises instead
