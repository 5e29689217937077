import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

import pytest

from sweep.core.target import Target
from sweep.evals import gsm8k


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(self.path)

    def do_POST(self):
        self.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def answer(self, request):
        self.server.requests.append(request)
        self.server.routes.add(self.path)
        if response := self.server.respond(request):
            status, body = response
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    """Answers with the status and body that `respond` gives, and hangs up if it gives None."""

    request_queue_size = 64

    def __init__(self, respond):
        super().__init__(("127.0.0.1", 0), Handler)
        self.respond, self.requests, self.routes = respond, [], set()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.target = Target(self.url, "model")
        self.closing = Event()


@pytest.fixture
def serve():
    servers = []

    def start(respond):
        servers.append(Server(respond))
        Thread(target=servers[-1].serve_forever, args=(0.01,)).start()
        return servers[-1]

    yield start
    for server in servers:
        server.closing.set()
        server.shutdown()
        server.server_close()


@pytest.fixture(autouse=True)
def source(serve, monkeypatch, tmp_path):
    """Takes the place of GSM8K's source in every test, so that none can leave this machine."""
    server = serve(lambda path: (404, b""))
    monkeypatch.setattr(gsm8k, "SOURCE", server.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return server


@pytest.fixture
def reference(shared_reference):
    return shared_reference / "gsm8k"
