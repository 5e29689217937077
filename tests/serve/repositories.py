"""Real git repositories, and a server on loopback that offers them and wheels."""

import base64
import os
import subprocess
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import urlsplit

AUTHOR = ("-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false")


def write_files(folder, files):
    """None deletes a file."""
    for name, text in files.items():
        if text is None:
            (folder / name).unlink()
        else:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)


class Repo:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self.git("init", "--quiet", "--initial-branch=main")

    def git(self, *words):
        return subprocess.check_output(["git", *AUTHOR, "-C", self.folder, *words], text=True).strip()

    def commit(self, subject, files=None):
        """Returns its hash."""
        write_files(self.folder, files or {})
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", subject)
        return self.git("rev-parse", "HEAD")

    def branch(self, name, start="HEAD"):
        self.git("checkout", "--quiet", "-B", name, start)

    def switch(self, name):
        self.git("checkout", "--quiet", name)

    def __str__(self):
        return str(self.folder)


class Site(ThreadingHTTPServer):
    """Serves a folder. The repositories in it are served by git's own backend."""

    def __init__(self, folder, login=None):
        super().__init__(("127.0.0.1", 0), partial(_Handler, directory=folder))
        self.url, self.login, self.paths = f"http://127.0.0.1:{self.server_port}", login, []
        Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        site, url = self.server, urlsplit(self.path)
        site.paths.append(url.path)
        given = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if site.login and given != site.login:
            return self._reply(401, ['WWW-Authenticate: Basic realm="git"'], b"")
        if not url.path.endswith(("/info/refs", "/git-upload-pack")):
            return super().do_GET()
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.directory),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "REQUEST_METHOD": self.command,
            "PATH_INFO": url.path,
            "QUERY_STRING": url.query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
        }
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True).stdout
        head, _, content = answer.partition(b"\r\n\r\n")
        return self._reply(404 if b"Status: 404" in head else 200, head.decode().splitlines(), content)

    def do_POST(self):
        self.do_GET()

    def _reply(self, status, headers, content):
        self.send_response(status)
        for header in [*headers, f"Content-Length: {len(content)}"]:
            self.send_header(*header.split(": ", 1))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass
