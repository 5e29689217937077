"""Starts and stops the workers' own profilers, for a short window of a point."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from sweep.model import Point
from sweep.serve.control import Control


class Profiler:
    """The window opens some time after it is entered, and closes at the latest when it is left."""

    def __init__(self, point: Point, controls: Sequence[Control], timeout_s: float) -> None:
        self._point, self._controls, self._timeout_s = point, controls, timeout_s
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._capture, daemon=True)
        self.problem: str | None = None

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._over.set()
        self._thread.join()

    def _capture(self) -> None:
        window, tool, engine = self._point.load.profile, self._point.server.profiler, self._controls[0].engine
        if not (window and tool and engine):
            return
        after_s, seconds = window
        if self._over.wait(after_s):
            self.problem = f"The load ended before profile.after_s={after_s:g}. Lower it, or send more load."
            return
        self._tell_all("/start_profile", engine.profile_request(tool))
        if not self.problem:
            self._over.wait(seconds)
            self._tell_all("/stop_profile", {})

    def _tell_all(self, path: str, body: dict[str, Any]) -> None:
        with ThreadPoolExecutor(len(self._controls)) as pool:
            refusals = pool.map(lambda control: control.command(path, body, self._timeout_s), self._controls)
        self.problem = next(filter(None, refusals), None)
