"""Whether the two sides of a comparison did the same work, without which their speeds mean little."""

import json
from collections.abc import Sequence
from functools import cache

from sweep.analysis.rows import distinct
from sweep.columns import PointRow

_MIN_EXTRA_DROPPED = 0.001
# The settings that change what a server is asked to do. Others, such as the seed, only change the sample.
_WORK = """
    input_tokens output_tokens file shared_prefix_tokens shared_prefixes ignore_eos trace_speed arrival body
    images image_size trace_block_tokens pause_scale start_within max_idle_s max_session_idle_s
"""


def dropped_share(rows: Sequence[PointRow]) -> float:
    """The share of the requests that failed, or did not fit the server's context."""
    dropped = sum((row.get("failed") or 0) + (row.get("over_context") or 0) for row in rows)
    return dropped and dropped / (dropped + sum(row["completed"] or 0 for row in rows))


def drops_more(rows: Sequence[PointRow], others: Sequence[PointRow]) -> bool:
    """Where both sides drop some, the counts vary by chance, so it takes half as many again."""
    usual = dropped_share(others)
    return dropped_share(rows) - usual > max(_MIN_EXTRA_DROPPED, usual / 2)


def load_differences(before: Sequence[PointRow], after: Sequence[PointRow]) -> list[str]:
    """The settings in which the two sides were given different work."""
    old, new = ([json.loads(row.get("load") or "{}") for row in rows] for rows in (before, after))
    return distinct(
        f"load.{name}" for name in _WORK.split() for a in old for b in new if a.get(name) != b.get(name)
    )


def work_of(row: PointRow) -> str:
    """Equal for two rows at one place in the grid if they were given the same work."""
    return _work_in(row.get("load") or "{}")


@cache
def _work_in(load: str) -> str:
    return json.dumps(list(map(json.loads(load).get, _WORK.split())))
