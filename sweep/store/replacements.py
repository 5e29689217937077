"""Says which saved rows a run is about to replace, and why."""

from collections import Counter
from collections.abc import Iterable, Iterator

from sweep.analysis.settings import ALONG_A_CURVE, differences
from sweep.core.redact import HIDDEN
from sweep.core.words import counted
from sweep.model import PlannedEval, Point
from sweep.store.current import places_of
from sweep.store.files import Row

_MAX_NAMED = 6


class Replacements:
    """`current` holds the points and evals that were current when the run began."""

    def __init__(self, current: Iterable[Row]) -> None:
        self._holders = {
            (name, row["repeat"], arm): row
            for row in current
            for name in (row["cell_id"], row.get("series_id"))
            for arm in row["arms"]
        }
        self._reasons: dict[str, tuple[str, str]] = {}

    def expect(self, item: Point | PlannedEval, reason: str | None = None) -> None:
        """Notes that an item will be measured. Unless a reason is given, it is whatever has changed."""
        if reason is None:
            held = (self._holders[place] for place in places_of(item) if place in self._holders)
            if (earlier := next(held, None)) is None:
                return
            reason = _what_changed(earlier, item.columns())
        if reason:
            self._reasons[item.id] = ("point" if isinstance(item, Point) else "eval", reason)

    def lines(self) -> Iterator[str]:
        for (noun, reason), count in Counter(self._reasons.values()).items():
            yield f"Measuring {counted(count, noun)} again, because {reason}."


def _what_changed(earlier: Row, planned: Row) -> str:
    """Empty for the next point of a search that only goes on. Values may be long, so only names are shown."""
    found = differences([earlier], [planned])
    if planned.get("search") and earlier["cell_id"] != planned["cell_id"]:
        found = [one for one in found if one.name not in ALONG_A_CURVE]
        if not found:
            return ""
    for name, before, after in found:
        if before and after and HIDDEN in before[0] and HIDDEN not in after[0]:
            secret = name.removeprefix("env ")
            return f"the earlier release took {secret} for a secret, and did not record its value"
    names = [one.name for one in found]
    others = f" and {counted(len(names) - _MAX_NAMED, 'other setting')}" if len(names) > _MAX_NAMED else ""
    return f"{', '.join(names[:_MAX_NAMED]) or 'a setting or a file'}{others} changed"
