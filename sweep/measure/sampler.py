"""Samples what each worker is doing during a point."""

import threading
import time
from collections.abc import Sequence
from typing import NamedTuple, Self

import pyarrow as pa

from sweep.columns import SampleRow
from sweep.columns.schema import SAMPLES
from sweep.node.gpus import ask, handle_of
from sweep.serve.control import Control


class Sampled(NamedTuple):
    name: str
    control: Control
    gpu_ids: Sequence[str]


class Sampler:
    """Samples for as long as it is held. Each worker has a thread, so that a slow one delays no other."""

    def __init__(self, point_id: str, every_s: float, workers: Sequence[Sampled]) -> None:
        """An `every_s` of 0 takes no samples."""
        self._point_id, self._every_s, self._workers = point_id, every_s, workers if every_s else ()
        self._over = threading.Event()
        self._threads: list[threading.Thread] = []
        self._rows: list[SampleRow] = []

    def __enter__(self) -> Self:
        # The first reading comes before the load, so that it cannot delay the opening requests.
        earlier = [(worker, worker.control.gauges()) for worker in self._workers]
        self._began = time.monotonic()
        for worker, gauges in earlier:
            if gauges or worker.gpu_ids:
                arguments = (worker, round(sum(gauges.get("preemptions", ()))))
                self._threads.append(threading.Thread(target=self._follow, args=arguments, daemon=True))
                self._threads[-1].start()
        return self

    def __exit__(self, *error: object) -> None:
        self._over.set()
        for thread in self._threads:
            thread.join()

    def table(self) -> pa.Table | None:
        rows = sorted(self._rows, key=lambda row: (row["worker"], row["time_s"]))
        return pa.Table.from_pylist(rows, SAMPLES) if rows else None

    def _follow(self, worker: Sampled, earlier_preemptions: int) -> None:
        handles, is_over = list(filter(None, map(handle_of, worker.gpu_ids))), False
        while not is_over:
            is_over = self._over.wait(self._every_s)
            time_s, gauges = time.monotonic() - self._began, worker.control.gauges()
            totals = {name: round(sum(values)) for name, values in gauges.items()}
            milliwatts = [ask("nvmlDeviceGetPowerUsage", handle) for handle in handles]
            sample = SampleRow(
                point_id=self._point_id,
                worker=worker.name,
                time_s=time_s,
                running=totals.get("running"),
                waiting=totals.get("waiting"),
                kv_use=max(gauges.get("kv_use", ()), default=None),
                preemptions=max(totals.get("preemptions", 0) - earlier_preemptions, 0) if gauges else None,
                power_w=sum(milliwatts) / 1000 if milliwatts and None not in milliwatts else None,
            )
            self._rows.append(sample)
