"""The server that load is sent to."""

import re
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from urllib.parse import quote, urlsplit

import httpx

from sweep.core.redact import secrets_in
from sweep.core.version import __version__

HOW_TO_SEND_A_KEY = (
    "An API key is sent only if you give one: add api_key_env=NAME, where NAME is the environment variable "
    "that holds it."
)
_OWN_ROUTE = re.compile(r"(.*?)((?:/v\d\w*)?)(?:/chat)?/completions")


@dataclass(frozen=True)
class Target:
    """`url` has no closing slash. It has no route either, unless the API is somewhere other than /v1."""

    url: str
    model: str
    api_key: str | None = field(default=None, repr=False)
    own_headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    def with_headers(self, headers: Iterable[tuple[str, str]]) -> "Target":
        return replace(self, own_headers=tuple(headers))

    @property
    def headers(self) -> dict[str, str]:
        usual = {"User-Agent": f"inference-sweep/{__version__}"}
        key = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return _overridden(usual | key, dict(self.own_headers))

    @property
    def secrets(self) -> set[str]:
        return secrets_in((), {f"headers.{name}": value for name, value in self.headers.items()})

    @property
    def address(self) -> tuple[str, int]:
        url = urlsplit(self.url)
        return str(url.hostname), url.port or (443 if url.scheme == "https" else 80)

    @property
    def origin(self) -> str:
        return urlsplit(self.url)._replace(path="").geturl()

    def path(self, route: str) -> str:
        """Returns where this server has a usual route.

        If `url` ends in /team/v3/completions, /v1/models is /team/v3/models and /metrics is /team/metrics.
        """
        given = quote(urlsplit(self.url).path, safe="/%:@")
        if own := _OWN_ROUTE.fullmatch(given):
            return own[1] + (own[2] + route.removeprefix("/v1") if route.startswith("/v1/") else route)
        return given + route

    def tls(self) -> ssl.SSLContext | None:
        """Trusts the system's certificates, or those that SSL_CERT_FILE names."""
        return ssl.create_default_context() if self.url.startswith("https:") else None

    def post_head(self, route: str) -> bytes:
        """Returns the start of a streaming request, up to where the value of Content-Length goes."""
        host = urlsplit(self.url).netloc
        usual = {"Host": host, "Content-Type": "application/json", "Accept": "text/event-stream"}
        lines = "".join(f"{name}: {value}\r\n" for name, value in _overridden(usual, self.headers).items())
        return f"POST {self.path(route)} HTTP/1.1\r\n{lines}Content-Length: ".encode()

    def client(self, timeout_s: float) -> httpx.Client:
        """Returns a client for requests that are not timed. Like the timed ones, they use no proxy.

        Nor do they follow a redirect, which would take the key and the headers to another server.
        """

        def reroute(request: httpx.Request) -> None:
            request.url = request.url.copy_with(path=self.path(request.url.path))

        # Loading the system's certificates takes 20 ms, which plain HTTP need not pay.
        transport = httpx.HTTPTransport(verify=self.tls() or False, limits=httpx.Limits(max_connections=None))
        return httpx.Client(
            base_url=self.origin,
            headers=self.headers,
            timeout=httpx.Timeout(timeout_s, connect=min(timeout_s, 5)),
            transport=transport,
            event_hooks={"request": [reroute]},
        )


def _overridden(usual: dict[str, str], given: dict[str, str]) -> dict[str, str]:
    """The names of headers are the same in any case."""
    names = {name.lower() for name in given}
    return {name: value for name, value in usual.items() if name.lower() not in names} | given
