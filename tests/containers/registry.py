"""A real registry on loopback, and tiny images to push to it."""

import gzip
import hashlib
import io
import json
import os
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.cluster.network import require
from tests.cluster.sweeps import ROOT, until

USER, PASSWORD = "tester", "open-sesame"
# The password above, as `htpasswd -nbB -C 4` hashes it.
_HTPASSWD = "tester:$2y$04$2oaJZ1/nwP0gvnrV87T/0evVzGQoCP1BU/LrTIC7a1vWLtuiYLIPm"
_DOCKER = "application/vnd.docker."
_OCI = "application/vnd.oci.image."
_MEDIA_TYPES = {
    "docker": {
        "config": f"{_DOCKER}container.image.v1+json",
        "layer": f"{_DOCKER}image.rootfs.diff.tar.gzip",
        "manifest": f"{_DOCKER}distribution.manifest.v2+json",
        "index": f"{_DOCKER}distribution.manifest.list.v2+json",
    },
    "oci": {
        "config": f"{_OCI}config.v1+json",
        "layer": f"{_OCI}layer.v1.tar+gzip",
        "manifest": f"{_OCI}manifest.v1+json",
        "index": f"{_OCI}index.v1+json",
    },
}
HERE, ELSEWHERE = ("x86_64", "aarch64") if os.uname().machine == "x86_64" else ("aarch64", "x86_64")
_PLATFORMS = {"x86_64": "amd64", "aarch64": "arm64"}

# The images hold no programs. They borrow this machine's, through these mounts.
MOUNTS = [f"{folder}:{folder}:ro" for folder in sorted({"/usr", sys.base_prefix, sys.prefix, str(ROOT)})]
# Like vLLM, it fails unless it can read the weights that it is given.
_VLLM = f"""#!/bin/sh
echo "This is version $(cat /version) of the image."
PYTHONPATH={ROOT} exec {sys.executable} -m tests.containers.engine "$@"
"""


def _digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _layer(version):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as layer:
        for link in filter(Path.is_symlink, map(Path, ("/bin", "/lib", "/lib64"))):
            layer.add(link)
        for name in ("tmp", "etc", "engine", "root"):
            folder = tarfile.TarInfo(name)
            folder.type, folder.mode = tarfile.DIRTYPE, 0o755
            layer.addfile(folder)
        files = {"version": version, "engine/vllm": _VLLM, "etc/profile": "export LOGGED_IN=1\n"}
        for name, text in files.items():
            file = tarfile.TarInfo(name)
            file.size, file.mode = len(text), 0o755
            layer.addfile(file, io.BytesIO(text.encode()))
    return buffer.getvalue()


class Registry:
    """`enter` is the command that enters the network namespace in which it is to listen."""

    def __init__(self, folder, enter=(), login=False):
        require("docker-registry", "curl")
        folder.mkdir(parents=True, exist_ok=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.host = f"127.0.0.1:{free.getsockname()[1]}"
        self._folder, self._enter = folder, enter
        (folder / "htpasswd").write_text(_HTPASSWD)
        config = {
            "version": 0.1,
            "storage": {"filesystem": {"rootdirectory": str(folder / "content")}},
            "http": {"addr": self.host},
        }
        if login:
            config["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}}
        (folder / "config.yml").write_text(json.dumps(config))

    def __enter__(self):
        with (self._folder / "log").open("a") as log:
            serve = [*self._enter, "docker-registry", "serve", self._folder / "config.yml"]
            self._process = subprocess.Popen(serve, stdout=log, stderr=log)
        ping = [*self._enter, "curl", "--silent", "--noproxy", "*", f"http://{self.host}/v2/"]
        until(lambda: not subprocess.run(ping, capture_output=True).returncode, "the registry", 30)
        return self

    def __exit__(self, *error):
        self.stop()

    def stop(self):
        self._process.terminate()
        self._process.wait()

    @property
    def log(self):
        return (self._folder / "log").read_text()

    def push(self, name, version, architectures=(HERE,), style="docker", user=""):
        """Pushes NAME:TAG, whose file /version holds `version`. Returns the digests that identify it."""
        repository, tag = name.split(":")
        types, manifests = _MEDIA_TYPES[style], []
        for architecture in architectures:
            platform = {"architecture": _PLATFORMS[architecture], "os": "linux"}
            layer = _layer(version)
            settings = {"Env": ["PATH=/engine:/usr/bin"], "WorkingDir": "/engine", "Entrypoint": ["false"]}
            config = platform | {
                "created": "2020-01-01T00:00:00Z",
                "config": settings | {"User": user},
                "history": [{"created_by": "a test"}],
                "rootfs": {"type": "layers", "diff_ids": [_digest(layer)]},
            }
            manifest = {
                "config": self._upload(repository, json.dumps(config).encode(), types["config"]),
                "layers": [self._upload(repository, gzip.compress(layer, mtime=0), types["layer"])],
            }
            own_tag = tag if len(architectures) == 1 else None
            entry = self._publish(repository, own_tag, manifest, types["manifest"])
            manifests.append(entry | {"platform": platform})
        if len(architectures) > 1:
            manifests.append(self._publish(repository, tag, {"manifests": manifests}, types["index"]))
        return [manifest["digest"] for manifest in manifests]

    def _upload(self, repository, content, media_type):
        url = self._send("POST", f"http://{self.host}/v2/{repository}/blobs/uploads/", b"")
        self._send("PUT", f"{url}&digest={_digest(content)}", content)
        return {"mediaType": media_type, "size": len(content), "digest": _digest(content)}

    def _publish(self, repository, tag, manifest, media_type):
        content = json.dumps({"schemaVersion": 2, "mediaType": media_type, **manifest}).encode()
        url = f"http://{self.host}/v2/{repository}/manifests/{tag or _digest(content)}"
        self._send("PUT", url, content, media_type)
        return {"mediaType": media_type, "size": len(content), "digest": _digest(content)}

    def _send(self, method, url, content, media_type="application/octet-stream"):
        curl = ["curl", "--silent", "--fail", "--noproxy", "*", "--user", f"{USER}:{PASSWORD}"]
        request = ["--request", method, "--header", f"Content-Type: {media_type}", "--data-binary", "@-"]
        argv = [*self._enter, *curl, *request, "--write-out", "%header{location}", url]
        return subprocess.check_output(argv, input=content).decode()
