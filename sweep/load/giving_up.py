"""The one rule by which a point stops sending, once its requests fail so often that it cannot pass."""

from sweep.core.status import Status

_MIN_FAILURES = 20
_UNREACHABLE_IN_A_ROW = 3


class FailureCount:
    """Counts one client process's requests. `planned` is how many it will send, or 0 if nobody knows."""

    def __init__(self, max_failed_fraction: float, planned: int) -> None:
        self._max_failed_fraction, self._planned = max_failed_fraction, planned
        self.sent = self._failed = self._unreachable = 0
        self.gave_up: Status | None = None

    def add(self, status: str) -> None:
        """Hears how a request ended."""
        self._failed += status != Status.OK
        self._unreachable = self._unreachable + 1 if status == Status.UNREACHABLE else 0
        # Twice those sent, so that the requests still in flight could not make up for the failures.
        allowed = self._max_failed_fraction * max(2 * self.sent, self._planned)
        if self._unreachable >= _UNREACHABLE_IN_A_ROW:
            self.gave_up = Status.UNREACHABLE
        elif self._failed > max(allowed, _MIN_FAILURES):
            self.gave_up = self.gave_up or Status.REQUESTS_FAILED
