"""The server that load is sent to."""

import ssl
from dataclasses import dataclass, field
from urllib.parse import quote, urlsplit

import httpx


@dataclass(frozen=True)
class Target:
    url: str  # without /v1 or a closing slash
    model: str
    api_key: str | None = field(default=None, repr=False)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    @property
    def address(self) -> tuple[str, int]:
        url = urlsplit(self.url)
        return str(url.hostname), url.port or (443 if url.scheme == "https" else 80)

    def tls(self) -> ssl.SSLContext | None:
        """Trusts the system's certificates, or those that SSL_CERT_FILE names."""
        return ssl.create_default_context() if self.url.startswith("https:") else None

    def post_head(self, route: str) -> bytes:
        """Returns the start of a streaming request, up to where the value of Content-Length goes."""
        url = urlsplit(self.url)
        headers = {"Host": url.netloc, "Content-Type": "application/json", "Accept": "text/event-stream"}
        lines = "".join(f"{name}: {value}\r\n" for name, value in (headers | self.headers).items())
        return f"POST {quote(url.path, safe='/%')}{route} HTTP/1.1\r\n{lines}Content-Length: ".encode()

    def client(self, timeout_s: float) -> httpx.Client:
        """Returns a client for requests that are not timed. Like the timed ones, they use no proxy."""
        # Loading the system's certificates takes 20 ms, which plain HTTP need not pay.
        transport = httpx.HTTPTransport(verify=self.tls() or False, limits=httpx.Limits(max_connections=None))
        timeout = httpx.Timeout(timeout_s, connect=min(timeout_s, 5))
        return httpx.Client(base_url=self.url, headers=self.headers, timeout=timeout, transport=transport)
