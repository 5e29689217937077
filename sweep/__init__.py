"""A distributed sweep runner for LLM serving."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa

from sweep.core.version import __version__ as __version__


def read_results(*paths: str | os.PathLike[str]) -> "pa.Table":
    """The points of these runs as one Arrow table, oldest run first. Its `run` column names each row's run.

    A path is a results directory, a folder of them, or a glob such as `results/nightly-*`.
    """
    from sweep.store.runs import points_of_runs  # Arrow is slow to import, and most commands do without it

    return points_of_runs(paths)
