"""Passes the runner's own requests to a worker on another node, and nobody else's.

A worker's control routes answer only on its own node. No timed request comes this way.
"""

import secrets
from contextlib import AbstractContextManager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import httpx

from sweep.core.target import Target

_STOP_WITHIN_S = 0.05


class Relay(AbstractContextManager["Relay"]):
    def __init__(self, worker: Target, address: str) -> None:
        """It listens on `address`. `target` says where, and holds a key that is new for each relay."""
        self._server = _Server(worker, address)
        url = f"http://{address}:{self._server.server_address[1]}"
        self.target = Target(url, worker.model, self._server.key)
        Thread(target=self._server.serve_forever, args=(_STOP_WITHIN_S,), daemon=True).start()

    def __exit__(self, *error: object) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._server.worker.close()


class _Server(ThreadingHTTPServer):
    def __init__(self, worker: Target, address: str) -> None:
        super().__init__((address, 0), _Handler)
        self.key, self.worker = secrets.token_hex(16), worker.client(timeout_s=5)


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        given = self.headers.get("Authorization", "")
        if not secrets.compare_digest(given.encode(), f"Bearer {self.server.key}".encode()):
            return self.send_error(401)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {"Content-Type": "application/json"}
        try:  # the caller has the time limit, as a profiler may take minutes to stop
            reply = self.server.worker.request(
                self.command, self.path, content=body, headers=headers, timeout=None
            )
        except httpx.HTTPError:
            return None  # the connection closes with no answer, as the worker's did
        self.send_response(reply.status_code)
        self.send_header("Content-Length", str(len(reply.content)))
        self.end_headers()
        self.wfile.write(reply.content)
        return None

    do_POST = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """The worker logs its requests itself."""
