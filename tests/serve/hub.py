"""A Hugging Face hub on loopback, for HF_ENDPOINT. Its routes, headers and errors are the real one's."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote, urlsplit

from sweep.core.tokenizer import Tokenizer

TOKEN = "hf_may_read_gated_repositories"


def toy_checkpoint(weights=b"weights"):
    """Two shards, with the tokenizer that the stand-in server counts by."""
    toy = Tokenizer.toy()
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    return {
        "config.json": b"{}",
        "tokenizer.json": toy.backend.to_str().encode(),
        "tokenizer_config.json": json.dumps(toy.config).encode(),
        "model.safetensors.index.json": json.dumps(
            {"weight_map": dict(zip("ab", shards, strict=True))}
        ).encode(),
        **{shard: weights + shard.encode() for shard in shards},
    }


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.gated, self.claimed_sizes, self.downloads = {}, set(), {}, []
        self.made_up_commit = None  # what some mirrors give as every model's `sha`
        Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def push(self, name, files):
        """Moves the repository's main branch to these files, and returns the commit."""
        commit = hashlib.sha1(repr((name, files)).encode()).hexdigest()
        self.commits[name, commit] = self.commits[name, "main"] = commit, files
        return commit

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        route = re.fullmatch(
            r"(?:/api/models|(?:/api)?/datasets)?/([^/]+/[^/]+)(?:/([\w-]+)(?:/([^/]+)(?:/(.*))?)?)?", path
        )
        name, kind, revision, file = route.groups() if route else (None,) * 4
        if (name, "main") not in hub.commits:
            return self._reply(404, {"error": "Repository not found"}, X_Error_Code="RepoNotFound")
        if (name, revision or "main") not in hub.commits:
            return self._reply(404, {"error": f"Invalid rev id: {revision}"}, X_Error_Code="RevisionNotFound")
        commit, files = hub.commits[name, revision or "main"]
        allowed = name not in hub.gated or self.headers["Authorization"] == f"Bearer {TOKEN}"
        if kind in ("auth-check", "resolve") and not allowed:
            return self._reply(401, {"error": f"Access to {name} is restricted."}, X_Error_Code="GatedRepo")
        if kind == "tree":
            sizes = {path: len(content) for path, content in files.items()} | hub.claimed_sizes
            return self._reply(
                200, [{"type": "file", "path": p, "size": sizes[p], "oid": _oid(files[p])} for p in files]
            )
        if kind != "resolve":
            siblings = [{"rfilename": path} for path in files]
            gated = "manual" if name in hub.gated else False
            sha = hub.made_up_commit or commit
            return self._reply(200, {"id": name, "sha": sha, "gated": gated, "siblings": siblings})
        if file not in files:
            return self._reply(404, b"Entry not found", X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if self.command == "GET":
            hub.downloads.append((name, file))
        return self._reply(200, files[file], ETag=f'"{_oid(files[file])}"', X_Repo_Commit=commit)

    do_HEAD = do_GET

    def _reply(self, status, content, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _oid(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
