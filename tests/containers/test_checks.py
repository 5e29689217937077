"""What is found out about a runtime before any container tool runs."""

import base64
import hashlib
import json
import os
import pickle
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import psutil
import pytest

from sweep.core.errors import Failure
from sweep.plan.plan import make_plan
from sweep.runtimes import cached_runtime, check_runtime, stage_runtime
from sweep.runtimes.base import Caution, Download, Problem, Unchecked, run_to_end
from sweep.runtimes.enroot import EnrootStore, login_for
from sweep.runtimes.image_store import Tool
from sweep.runtimes.registry import ImageName, Reason, RegistryClient, RegistryError
from tests.containers.registry import ELSEWHERE, HERE


@pytest.fixture
def bare(tmp_path):
    """The environment of a node with no container tool and an empty cache."""
    return {"PATH": str(tmp_path), "SWEEP_CACHE_DIR": str(tmp_path / "cache")}


def server_of(*overrides):
    return make_plan(["+exp=quickstart", "engine=vllm", *overrides]).works[0].server


def test_every_missing_thing_is_named_at_once(bare):
    server = server_of(
        "runtime=container",
        "+server.image=/nope.SQSH",
        "+server.mounts=/no-data",
        "+server.source=/no-source",
    )
    findings = list(check_runtime(server, bare))
    assert all(isinstance(finding, Problem) for finding in findings)
    named = ["/no-source", "/no-data", "needs enroot,", "no image file /nope.SQSH"]
    assert [name for name, finding in zip(named, findings, strict=True) if name in finding.what] == named


def test_a_missing_tool_stops_a_node_but_is_only_a_doubt_on_a_login_node(bare):
    server = server_of("runtime=container", "+server.image=team/engine:1")
    with pytest.raises(Failure, match="needs enroot or docker or podman") as raised:
        list(stage_runtime(server, bare))
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)  # as it reaches the driver
    assert [type(finding) for finding in check_runtime(server, bare, ELSEWHERE)] == [Unchecked]


@pytest.mark.parametrize(
    ("tool", "script", "problem"),
    [
        ("enroot", "echo 3.3.1", "enroot 3.3 is too old. Install version 3.4 or later"),
        ("podman", "echo 'Version:      3.4.4'", "podman 3.4 is too old. Install version 4.3 or later"),
        ("docker", "echo 'Client:'; echo ' Version:  19.03.15'", "docker 19.03 is too old"),
        ("docker", "echo ' Version:  20.10.24'; echo 'Cannot connect.' >&2; exit 1", "(Cannot connect)"),
    ],
)
def test_a_tool_that_is_too_old_or_does_not_work_is_named(bare, tmp_path, tool, script, problem):
    (tmp_path / tool).write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / tool).chmod(0o755)
    [finding] = check_runtime(server_of("runtime=container", "+server.image=localhost/engine:1"), bare)
    assert isinstance(finding, Problem) and problem in f"{finding.what} {finding.remedy}"


@pytest.mark.parametrize("image", ["team/Engine:1", "team/engine:1:2", "team//engine"])
def test_a_malformed_image_name_is_a_problem(bare, tmp_path, image):
    (tmp_path / "podman").touch(mode=0o755)
    [finding] = check_runtime(server_of("runtime=podman", f"+server.image={image}"), bare)
    assert finding == Problem(f"'{image}' is not an image's name.", "Correct server.image.")


@pytest.mark.parametrize(
    ("image", "expires"),
    [
        ("vllm/vllm-openai:nightly-5e35a6f4f9bbc217c599692157ca985c894373f7", True),
        ("vllm/vllm-openai:cu130-nightly-5e35a6f4", True),
        ("lmsysorg/sglang:nightly-dev-cu13-20260801-5e2cda61", True),
        ("lmsysorg/sglang:dev-cu13-nightly-09242@sha256:abc", True),
        ("vllm/vllm-openai:nightly", False),
        ("vllm/vllm-openai:v0.31.0", False),
        ("nightly/engine:v1.0.0", False),
        ("/images/vllm:nightly-5e35a6f4.sqsh", False),
    ],
)
def test_a_tag_that_expires_is_named(bare, image, expires):
    findings = check_runtime(server_of("runtime=container", f"+server.image='{image}'"), bare)
    cautions = [finding.what for finding in findings if isinstance(finding, Caution)]
    assert [image in what and "Pin a release" in what for what in cautions] == ([True] if expires else [])


def test_a_missing_engine_is_a_problem_and_an_unbuilt_environment_is_a_download(bare):
    host, venv = server_of("runtime=host", "server.command=no-such-vllm serve"), server_of("runtime=venv")
    assert [type(finding) for server in (host, venv) for finding in check_runtime(server, bare)] == [
        Problem,
        Download,
    ]
    assert cached_runtime(host, bare) is cached_runtime(venv, bare) is None


def test_enroot_unpacks_on_the_nodes_own_disk_unless_the_cache_is_on_it(bare, tmp_path, monkeypatch):
    def roots(**file_systems):
        mounts = {"/": "nfs4"} | {str(tmp_path / name): kind for name, kind in file_systems.items()}
        listed = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in mounts.items()]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: listed)
        store = EnrootStore(Tool("enroot"), "team/engine:1", bare | {"TMPDIR": str(tmp_path / "disk")}, HERE)
        return Path(store.environ["XDG_DATA_HOME"]).relative_to(tmp_path).parts[0]

    (tmp_path / "disk").mkdir()
    assert roots(cache="lustre") == "cache"  # the node has no disk
    assert roots(cache="lustre", disk="xfs") == "disk"
    assert roots(cache="ext4", disk="xfs") == "cache"


def test_lines_of_progress_survive_being_resumed_as_ray_resumes_them():
    lines = run_to_end(["printf", r"a\nb\n"], os.environ, "Printing")
    assert [next(lines), lines.send("statistics")] == ["a", "b"]


CONFIG = json.dumps({"architecture": "arm64"}).encode()
MANIFEST = json.dumps({"config": {"digest": "sha256:c"}, "layers": [{"size": 5}, {"size": 7}]}).encode()


class TokenRegistry(BaseHTTPRequestHandler):
    """Like the large registries, it trades a login for a token, and keeps its blobs in a storage service."""

    def do_GET(self):
        given, origin = self.headers["Authorization"], f"http://{self.headers['Host']}"
        if self.path == "/token?service=tests&scope=repository%3Ateam%2Fe%3Apull":
            allowed = given == f"Basic {base64.b64encode(b'$oauthtoken:key').decode()}"
            return self.reply(200, b'{"token": "granted"}') if allowed else self.reply(401)
        if self.path == "/storage":
            return self.reply(400) if given else self.reply(200, CONFIG)
        if given != "Bearer granted":
            challenge = f'Bearer realm="{origin}/token",service="tests",scope="repository:team/e:pull"'
            return self.reply(401, header=("WWW-Authenticate", challenge))
        if self.path == "/v2/team/e/blobs/sha256:c":
            return self.reply(307, header=("Location", f"{origin}/storage"))
        return self.reply(200, MANIFEST) if self.path == "/v2/team/e/manifests/1" else self.reply(404)

    def reply(self, status, body=b"", header=("Content-Type", "application/json")):
        self.send_response(status)
        self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)


def test_enroots_login_is_traded_for_a_token(tmp_path):
    (tmp_path / ".credentials").write_text("machine 127.0.0.1 login $oauthtoken password $KEY\n")
    with HTTPServer(("127.0.0.1", 0), TokenRegistry) as server:
        Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        name = ImageName.parse(f"127.0.0.1:{server.server_port}/team/e:1")

        def describe(key, tag):
            login = login_for(name, {"ENROOT_CONFIG_PATH": str(tmp_path), "KEY": key})
            try:
                return RegistryClient(name, login, "http", 10).describe(tag, "aarch64")
            except RegistryError as error:
                return error.reason

        offer, refusals = describe("key", "1"), [describe("wrong", "1"), describe("key", "2")]
        server.shutdown()
    assert offer.digest == f"sha256:{hashlib.sha256(MANIFEST).hexdigest()}"
    assert (offer.size_bytes, offer.architectures) == (12, ("aarch64",))
    assert refusals == [Reason.NO_LOGIN, Reason.NO_IMAGE]
