"""Asks a deployment's workers themselves. A router would answer for only one of them, or for none."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from sweep.columns import SampleRow
from sweep.columns.schema import SAMPLES
from sweep.core.errors import Status
from sweep.engines import get_engine
from sweep.load.summary import numbers
from sweep.measure.roofline import Estimate
from sweep.model import Point, Server
from sweep.node.gpus import ask, handle_of
from sweep.serve.control import CacheReset, Control
from sweep.serve.deployment import Front
from sweep.serve.telemetry import CACHE_HIT_COUNTERS, counter_metrics

Readings = Sequence[Mapping[str, float]]  # each worker's counters at one time

# Both sides count the whole prompt, and a prefill worker makes one token that the decode worker makes again.
_LEFT_TO_THE_OTHER_SIDE = {
    "prefill": {"output_tokens", "drafts", "accepted_tokens"},
    "decode": {"input_tokens", *CACHE_HIT_COUNTERS},
}
_MAX_RECOMPUTED = 0.1  # of a decode worker's prompt tokens, beyond the last token of each prompt

_MAX_DISAGREEMENT = 0.05
_DRAFT_OVERSHOOT = 8  # tokens that a request's last speculative step may make beyond its limit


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
        self.rows: list[SampleRow] = []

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
        rows = sorted(self.rows, key=lambda row: (row["worker"], row["time_s"]))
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
            self.rows.append(sample)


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


class Workers(ExitStack):
    """An endpoint counts as one worker."""

    def __init__(self, front: Front) -> None:
        super().__init__()
        self._engine, self._workers = get_engine(front.engine) if front.engine else None, front.workers
        targets = [worker.target for worker in front.workers] or [front.target]
        self._controls = [self.enter_context(closing(Control(each, self._engine))) for each in targets]
        self._roles = [worker.server.role for worker in front.workers] or ["aggregated"]

    def reset_caches(self, server: Server, wait_s: float) -> CacheReset:
        """Returns the worst of the workers' outcomes."""
        workers = [each.server for each in self._workers] or [server]
        resets = [
            _reset_cache(control, worker, wait_s)
            for control, worker in zip(self._controls, workers, strict=True)
            if worker.prefix_cache
        ]
        return max(resets, key=lambda reset: (not reset.ok, reset.outcome != "partial", reset.tries))

    def sampler(self, point: Point) -> Sampler:
        named = [(worker.label, worker.gpu_ids) for worker in self._workers] or [("", ())]
        workers = [
            Sampled(name, control, gpus) for (name, gpus), control in zip(named, self._controls, strict=True)
        ]
        return Sampler(point.id, 0 if point.server.simulated else point.load.settings.sample_s, workers)

    def profiler(self, point: Point, timeout_s: float) -> Profiler:
        return Profiler(point, self._controls, timeout_s)

    def read(self) -> Readings:
        return [control.counters() for control in self._controls]

    def totals(self, readings: Readings) -> dict[str, float]:
        """The counters as one undivided server would have them."""
        totals: dict[str, float] = {}
        for role, counters in zip(self._roles, readings, strict=True):
            for name in counters.keys() - _LEFT_TO_THE_OTHER_SIDE.get(role, set()):
                totals[name] = totals.get(name, 0) + counters[name]
        return totals

    def counted(
        self, first: Readings, last: Readings, requests: pa.Table, in_flight: int
    ) -> tuple[dict[str, float], list[str]]:
        """The metrics from the counters, or else a warning that they did not count this point alone."""
        before, after = self.totals(first), self.totals(last)
        if "output_tokens" not in before or "output_tokens" not in after:
            return {}, []
        left_out = "The figures from /metrics are left out."
        if not all(after.get(name, 0) - before.get(name, 0) >= 0 for name in {*before, *after}):
            return {}, [
                f"The server's counters fell, so it restarted or several replicas answer in turn. {left_out}"
            ]
        metrics, outputs = counter_metrics(before, after), numbers(requests, "output_tokens")
        ours, theirs = int(np.nansum(outputs)), metrics["server_output_tokens"]
        unseen = numbers(requests, "max_tokens")[
            np.isnan(outputs) & ~np.isnan(numbers(requests, "start_s"))
        ].sum()
        unseen += _DRAFT_OVERSHOOT * len(outputs) * ("acceptance_length" in metrics)
        slack = _MAX_DISAGREEMENT * ours + in_flight  # the counters may be a step behind
        if not ours or ours - slack <= theirs <= ours + unseen + slack:
            return metrics, []
        cause = (
            "it has other traffic, or several replicas" if theirs > ours else "it may have several replicas"
        )
        return {}, [
            f"The server counted {theirs:,} output tokens where {ours:,} arrived, so {cause}. {left_out}"
        ]

    def estimates(self, before: Readings, after: Readings) -> dict[str, Estimate]:
        """By role, where the engine's own estimates were turned on."""
        found: dict[str, Estimate] = {}
        for worker, first, last in zip(self._workers, before, after, strict=False):  # an endpoint has none
            server, names = worker.server, ("flops", "read_bytes", "written_bytes")
            flops, read, written = (last.get(name, 0) - first.get(name, 0) for name in names)
            if flops > 0 and server.layout:
                gpus = server.layout.gpus // server.layout.dp_ranks
                others = found.get(server.role, Estimate(0, 0))
                found[server.role] = Estimate(
                    others.flops + gpus * flops, others.moved_bytes + gpus * (read + written)
                )
        return found

    def judged(self, columns: Mapping[str, Any], before: Readings, after: Readings) -> dict[str, Any]:
        """Adds the workers' shares and transfers to a point's columns. It fails if no KV was sent."""
        if len(self._workers) < 2 or self._workers[0].server.simulated:
            return dict(columns)
        moved = [
            Counter({name: value - first.get(name, 0) for name, value in last.items()})
            for first, last in zip(before, after, strict=True)
        ]
        added, warnings = self._shares(moved), []
        if "decode" in self._roles:
            total = Counter(self.totals(moved))
            added |= _transfers(total)
            if total["transfer_failures"] + total["bootstrap_failures"]:
                warnings.append(f"{added['kv_transfer_failures']:,} KV transfers failed.")
            if columns["status"] == Status.OK and (error := self._not_transferred(moved, total)):
                added |= {"status": Status.KV_NOT_TRANSFERRED, "error": error}
            elif not (total["transfers"] or "computed_tokens" in total):
                warnings.append("The workers' /metrics do not show that KV was transferred.")
        return {**columns, **added, "warnings": [*columns["warnings"], *warnings]}

    def _shares(self, moved: Readings) -> dict[str, Any]:
        by_worker, by_role = defaultdict[tuple[str, str], float](float), defaultdict[str, float](float)
        for worker, own in zip(self._workers, moved, strict=True):
            by_worker[worker.server.role, worker.name] += own["requests"]
            by_role[worker.server.role] += own["requests"]
        if not all(by_role.values()):
            return {}
        return {"request_shares": [count / by_role[role] for (role, _), count in by_worker.items()]}

    def _not_transferred(self, moved: Readings, total: Mapping[str, float]) -> str | None:
        for worker, own in zip(self._workers, moved, strict=True):
            computed, given = own["computed_tokens"], own["input_tokens"]
            if worker.server.role == "decode" and computed > _MAX_RECOMPUTED * given + own["requests"]:
                return (
                    f"Worker {worker.label} computed {computed:,.0f} of its {given:,.0f} prompt tokens "
                    "itself, where it should have received their KV."
                )
        # An engine that says where its prompt tokens came from has been judged by that.
        if "transfers" in total and not total["transfers"] and "computed_tokens" not in total:
            return "The workers counted no KV transfer during this point."
        return None


def _reset_cache(control: Control, worker: Server, wait_s: float) -> CacheReset:
    """An external store is left alone, as emptying it would delete the KV of every server that shares it."""
    engine, router, offload = control.engine, worker.routed_by, worker.offload
    assert engine
    path = router.cache_reset_path(engine) if router else engine.cache_reset_path
    if offload is None:
        return control.reset_cache(path, {}, wait_s)
    if not offload.is_external and (router is None or router.resets_offloaded_kv(engine)):
        return control.reset_cache(path, engine.offload_reset_query, wait_s)
    reset = control.reset_cache(path, {}, wait_s)
    return reset._replace(outcome="partial") if reset.ok else reset


def _transfers(total: Mapping[str, float]) -> dict[str, float]:
    """SGLang leaves a counter out until it first moves."""
    if not total.keys() & {"transfers", "transfer_failures", "bootstrap_failures"}:
        return {}
    gb = (total["transferred_bytes"] + total["transferred_mib"] * 2**20) / 1e9
    seconds = total["transfer_s"] + total["transfer_ms"] / 1000
    return {
        "kv_transfers": round(total["transfers"]),
        "kv_transfer_failures": round(total["transfer_failures"] + total["bootstrap_failures"]),
        "kv_transfer_gb": gb,
        **({"kv_transfer_gb_per_s": gb / seconds} if seconds else {}),
    }
