"""Asks a running server about itself, and resets its prefix cache."""

import re
import time
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import httpx

from sweep.core.errors import Failure, Status
from sweep.core.target import HOW_TO_SEND_A_KEY, Target
from sweep.engines.base import Engine
from sweep.serve.telemetry import read_capacities, read_metrics

_TIMEOUT_S = 10
_SAMPLED = {"running", "waiting", "kv_use", "preemptions"}
_REFUSAL = re.compile(r'"success": *false|"status": *"error"')


class CacheReset(NamedTuple):
    outcome: Literal["ok", "partial", "refused", "unsupported", "failed"]  # `partial` leaves offloaded KV
    tries: int

    @property
    def ok(self) -> bool:
        return self.outcome == "ok"

    def __str__(self) -> str:
        """The value of the `cache_reset` column."""
        return f"ok after {self.tries} tries" if self.ok and self.tries > 1 else self.outcome


class Control:
    def __init__(self, target: Target, engine: Engine | None) -> None:
        self.target, self.engine = target, engine
        self._http = target.client(_TIMEOUT_S)

    def close(self) -> None:
        self._http.close()

    def healthy(self) -> bool:
        return self._get("/health") is not None

    def has_route(self, path: str) -> bool:
        """An empty request is refused as malformed where there is such a route, and so reaches no worker."""
        try:
            return self._http.post(path, json={}).status_code != 404
        except httpx.HTTPError:
            return False

    def fetch(self, path: str) -> Any:
        """Returns the JSON at this path, or None if the server gives none."""
        try:
            return reply.json() if (reply := self._get(path)) else None
        except ValueError:
            return None

    def models(self) -> list[dict[str, Any]]:
        """The models that the server lists, which is none if it has no /v1/models.

        Raises Failure if the server cannot be reached or refuses the API key.
        """
        try:
            reply = self._http.get("/v1/models", timeout=5)
        except httpx.HTTPError as error:
            raise Failure(
                Status.UNREACHABLE, f"Cannot reach {self.target.url}: {str(error) or 'no answer'}"
            ) from None
        if reply.status_code in (502, 503, 504):  # a gateway answered, but the server behind it did not
            raise Failure(Status.UNREACHABLE, f"{self.target.url} answered HTTP {reply.status_code}.")
        if reply.status_code in (401, 403):
            advice = "It refused the API key." if self.target.api_key else HOW_TO_SEND_A_KEY
            raise Failure(
                Status.PROBE_FAILED, f"{self.target.url} answered HTTP {reply.status_code}. {advice}"
            )
        try:
            return [dict(model, id=str(model["id"])) for model in reply.json()["data"]]
        except (ValueError, LookupError, TypeError):
            return []

    def counters(self) -> dict[str, float]:
        """The engine's Prometheus counters under our names, or none if they cannot be read."""
        names = {**self.engine.counters, **self.engine.worker_counters} if self.engine else {}
        return {name: sum(values) for name, values in self.metrics(names).items()}

    def gauges(self) -> dict[str, list[float]]:
        """What the engine is doing now, and its preemptions so far. Each scheduler may give a value."""
        names = {**self.engine.counters, **self.engine.gauges} if self.engine else {}
        return self.metrics({name: names[name] for name in _SAMPLED & names.keys()})

    def command(self, path: str, body: Mapping[str, Any], timeout_s: float) -> str | None:
        """Returns None if the server obeyed, or else why it did not."""
        try:
            reply = self._http.post(path, json=body, timeout=timeout_s)
        except httpx.HTTPError as error:
            return f"{path} failed: {str(error) or 'no answer'}."
        return None if reply.is_success else f"{path} answered HTTP {reply.status_code}: {reply.text[:200]}"

    def reset_cache(self, path: str, query: Mapping[str, str], wait_s: float) -> CacheReset:
        """An engine refuses while it is still finishing requests, so this keeps trying for `wait_s`."""
        deadline, tries = time.monotonic() + wait_s, 0
        while True:
            tries += 1
            try:
                reply = self._http.post(path, params=query, json={})
            except httpx.HTTPError:
                return CacheReset("failed", tries)
            if reply.status_code in (404, 405):
                return CacheReset("unsupported", tries)
            if reply.is_success and not _REFUSAL.search(reply.text):
                return CacheReset("ok", tries)
            if time.monotonic() > deadline:
                return CacheReset("refused", tries)
            time.sleep(min(0.1 * tries, 1))

    def metrics(self, names: Mapping[str, str]) -> dict[str, list[float]]:
        if not names:
            return {}
        try:
            return read_metrics(self._metrics_page(), names, self.engine)
        except (httpx.HTTPError, ValueError):
            return {}

    def kv_capacities(self, engine: Engine) -> list[int]:
        """The tokens in the KV cache of each data-parallel rank that /metrics shows."""
        try:
            return read_capacities(self._metrics_page(), engine)
        except (httpx.HTTPError, ValueError):
            return []

    def _metrics_page(self) -> str:
        """It streams the page: a reply that held it would not be freed while a point pauses the GC."""
        with self._http.stream("GET", "/metrics") as reply:
            return "".join(reply.iter_text()) if reply.is_success else ""

    def _get(self, path: str) -> httpx.Response | None:
        try:
            reply = self._http.get(path)
        except httpx.HTTPError:
            return None
        return reply if reply.is_success else None
