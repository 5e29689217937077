"""The server that load is sent to."""

from dataclasses import dataclass, field
from urllib.parse import urlsplit

import httpx


@dataclass(frozen=True)
class Target:
    url: str  # without /v1 or a closing slash
    model: str
    api_key: str | None = field(default=None, repr=False)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def client(self, timeout_s: float) -> httpx.Client:
        """For everything but timed load. Like that load, it goes through no proxy."""
        secure = urlsplit(self.url).scheme == "https"
        # Loading the system's certificates takes 20 ms, which plain HTTP need not pay.
        transport = httpx.HTTPTransport(verify=secure, limits=httpx.Limits(max_connections=None))
        timeout = httpx.Timeout(timeout_s, connect=min(timeout_s, 5))
        return httpx.Client(base_url=self.url, headers=self.headers, timeout=timeout, transport=transport)
