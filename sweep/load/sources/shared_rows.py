"""A growing table of numbers that the processes of one point use to talk without waiting for each other."""

import os
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray


class SharedRows:
    """The rows live in memory. Any process may add some, and each sees them in the same order."""

    def __init__(self, width: int, path: str | None = None) -> None:
        self._width, self._seen = width, np.empty((0, width))
        if path:
            self._fd = os.open(path, os.O_RDWR | os.O_APPEND)
        else:
            memory = os.memfd_create("sweep-rows")
            self._fd = os.open(f"/proc/self/fd/{memory}", os.O_RDWR | os.O_APPEND)
            os.close(memory)

    def __reduce__(self) -> tuple[type[Self], tuple[int, str]]:
        return type(self), (self._width, f"/proc/{os.getpid()}/fd/{self._fd}")

    def add(self, rows: ArrayLike) -> None:
        os.write(self._fd, np.asarray(rows, dtype=np.float64).tobytes())

    def row(self, index: int) -> list[float] | None:
        """Returns None if that row has not been added yet."""
        rows: list[list[float]] = self._read(index, 1).tolist()
        return rows[0] if rows else None

    def so_far(self) -> NDArray[np.float64]:
        if new := os.fstat(self._fd).st_size // (8 * self._width) - len(self._seen):
            self._seen = np.concatenate([self._seen, self._read(len(self._seen), new)])
        return self._seen

    def close(self) -> None:
        os.close(self._fd)

    def _read(self, first: int, count: int) -> NDArray[np.float64]:
        size = 8 * self._width
        data = os.pread(self._fd, count * size, first * size)
        return np.frombuffer(data, count=len(data) // size * self._width).reshape(-1, self._width)
