"""The environment of a node that has one container tool, an empty image store and an empty cache."""

import base64
import json
import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest

from sweep.model import Runtime, Server
from sweep.runtimes import check_runtime, stage_runtime
from sweep.runtimes.base import Launch
from tests.cluster.network import require
from tests.cluster.sweeps import until
from tests.containers.registry import MOUNTS, PASSWORD, USER


class FreshNode:
    def __init__(self, tool, folder, registry, cache=None):
        if tool == "podman":
            require("podman", "runc")
        elif not shutil.which(program := {"docker": "dockerd"}.get(tool, tool)):
            pytest.skip(f"needs {program} on PATH")
        folder.mkdir(parents=True)
        self.tool, self.folder, self.cache = tool, folder, cache or folder / "cache"
        self._registry = registry
        self._short = Path(tempfile.mkdtemp(dir="/tmp"))  # Podman wants a short path
        self.env = {"SWEEP_CACHE_DIR": str(self.cache), "no_proxy": "127.0.0.1"}
        self.env |= {"podman": self._podman, "docker": self._docker, "enroot": self._enroot}[tool]()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self.tool == "podman":
            self.ask("rm", "--all", "--force")
        if self.tool == "docker":
            self._daemon.terminate()
            self._daemon.wait()
        shutil.rmtree(self._short)

    @property
    def environ(self):
        return os.environ | self.env

    def ask(self, *words):
        return subprocess.check_output([self.tool, *words], env=self.environ, text=True).strip()

    def server(self, image):
        """An image with no registry in its name is in the loopback one."""
        if not image.startswith(("/", "localhost/")):
            image = f"{self._registry.host}/{image}"
        return Server("model", "model", runtime=Runtime(self.tool, image, mounts=tuple(MOUNTS)))

    def stage(self, image, pin=None):
        """Drives the steps as Ray does, with `send`. What they said is left in `said`."""
        steps, lines = stage_runtime(self.server(image), self.environ, pin), []
        try:
            while True:
                lines.append(steps.send("resumed" if lines else None))
        except StopIteration as end:
            return end.value
        finally:
            self.said = "\n".join(lines)

    def check(self, image, architecture=None, pin=None):
        return list(check_runtime(self.server(image), self.environ, architecture, pin))

    def command(self, installed, script, mounts=(), **launch):
        # Where the tests run in a container, Docker's daemon may not lift this limit.
        options = ("--ulimit=memlock=65536",) if self.tool == "docker" else ()
        runtime = Runtime(self.tool, "image", mounts=(*MOUNTS, *mounts), options=options)
        name = f"sweep-{uuid.uuid4().hex}"
        return installed.command(Launch(name, runtime, ["sh", "-c", script], **launch), self.environ)

    def run(self, installed, script="cat /version", **launch):
        command = self.command(installed, script, **launch)
        return subprocess.check_output(command.argv, env=command.env, text=True).strip()

    def log_in(self):
        """Leaves what `podman login` leaves, or what enroot's manual says to write."""
        auth = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        (self.folder / "config.json").write_text(json.dumps({"auths": {self._registry.host: {"auth": auth}}}))
        (self.folder / ".credentials").write_text(f"machine 127.0.0.1 login {USER} password {PASSWORD}\n")

    def _podman(self):
        host = self._registry.host
        files = {
            "CONTAINERS_CONF": '[containers]\ndefault_ulimits = ["nofile=4096:4096", "nproc=1024:1024"]\n'
            '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "file"\n'
            f'tmp_dir = "{self.folder}/engine"\n',
            "CONTAINERS_STORAGE_CONF": '[storage]\ndriver = "vfs"\n'
            f'graphroot = "{self.folder}/store"\nrunroot = "{self._short}"\n',
            # Docker Hub's names lead to the loopback registry too.
            "CONTAINERS_REGISTRIES_CONF": "".join(
                f'[[registry]]\nprefix = "{prefix}"\nlocation = "{host}"\ninsecure = true\n'
                for prefix in (host, "docker.io")
            ),
        }
        for variable, text in files.items():
            (self.folder / variable).write_text(text)
        (self.folder / "config.json").write_text("{}")
        paths = {variable: str(self.folder / variable) for variable in files}
        return paths | {"REGISTRY_AUTH_FILE": str(self.folder / "config.json")}

    def _docker(self):
        """A daemon of its own, which leaves the machine's network alone."""
        host = f"unix://{self._short}/socket"
        settings = dict.fromkeys(("iptables", "ip-forward", "ip-masq"), False) | {
            "bridge": "none",
            "hosts": [host],
            "storage-driver": "vfs",
            "data-root": str(self.folder / "store"),
            "exec-root": str(self._short),
            "pidfile": str(self._short / "pid"),
        }
        (self.folder / "daemon.json").write_text(json.dumps(settings))
        with (self.folder / "daemon.log").open("w") as log:
            daemon = ["unshare", "--mount", "dockerd", "--config-file", self.folder / "daemon.json"]
            self._daemon = subprocess.Popen(daemon, stdout=log, stderr=log)
        info = ["docker", "--host", host, "info"]
        until(lambda: not subprocess.run(info, capture_output=True).returncode, "Docker's daemon", 60)
        return {"DOCKER_HOST": host, "DOCKER_CONFIG": str(self.folder)}

    def _enroot(self):
        return {
            "ENROOT_ALLOW_HTTP": "y",
            "ENROOT_CONFIG_PATH": str(self.folder),
            "ENROOT_RUNTIME_PATH": str(self._short),
        }
