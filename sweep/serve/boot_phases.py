"""Where a boot's time went, as its workers' logs say."""

from collections import defaultdict

from sweep.engines.base import Engine


class BootPhases:
    """Reads a boot's logs as they come, in whole lines."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._seconds: dict[str, dict[tuple[str, str], float]] = defaultdict(lambda: defaultdict(float))

    def read(self, text: str, part: str) -> None:
        """One rank may log a phase several times, such as for the model and then for its draft model."""
        for column, pattern in self._engine.boot_phases.items():
            for found in pattern.finditer(text):
                start = text[text.rfind("\n", 0, found.start()) + 1 : found.start()]
                ranks = self._engine.log_rank.findall(start)
                self._seconds[part][column, "".join(ranks[-1:])] += float(found[1])

    def columns(self) -> dict[str, float]:
        """Workers boot side by side, and a worker's ranks wait for each other, so the slowest counts."""
        parts = []
        for by_rank in self._seconds.values():
            slowest: dict[str, float] = {}
            for (column, _), seconds in by_rank.items():
                slowest[column] = max(seconds, slowest.get(column, 0))
            parts.append(slowest)
        return max(parts, key=lambda part: sum(part.values()), default={})
