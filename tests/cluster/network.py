"""A network namespace with no way out, and Ray nodes inside it."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.cluster.sweeps import SWEEP, command_of, is_alive, kill, matching, until

_SET_UP = """
ip link set lo up
ip link add near type veth peer name far
ip address add 198.51.100.1/24 dev near
ip link set near up
ip link set far up
echo up
exec cat
"""
FAR_ADDRESS = "198.51.100.2"
_SET_UP_FAR = f"ip link set lo up; ip address add {FAR_ADDRESS}/24 dev far; ip link set far up"


def require(*programs):
    missing = [program for program in programs if not shutil.which(program)] + ["root"] * (os.geteuid() != 0)
    if missing:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"needs {', '.join(missing)}: see the tests in docs/architecture.md")


class Network:
    address = "198.51.100.1"

    def __enter__(self):
        require("ip", "unshare", "nsenter")
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-ec", _SET_UP], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline() == b"up\n"
        self._id = _network_of(self._holder.pid)
        assert self._id != _network_of(os.getpid())
        self.enter = ("nsenter", f"--net=/proc/{self._holder.pid}/ns/net")
        self.ray_folder = Path(tempfile.mkdtemp(dir="/tmp"))  # short enough for sockets
        self.env = {"RAY_TMPDIR": str(self.ray_folder), "SWEEP_PYTHON": sys.executable}
        return self

    def __exit__(self, *error):
        def emptied():
            kill(left := self.processes())
            return not left

        until(emptied, "the namespace to empty")
        self._holder.communicate()
        shutil.rmtree(self.ray_folder)

    def start(self, *argv, env=None, **options):
        return subprocess.Popen([*self.enter, *argv], env=os.environ | self.env | (env or {}), **options)

    def plug_in(self, other):
        """Gives another namespace the far end of this one's cable, so that the two share no loopback."""
        subprocess.run([*other.enter, "ip", "link", "delete", "near"], check=True)
        subprocess.run([*self.enter, "ip", "link", "set", "far", "netns", str(other._holder.pid)], check=True)
        subprocess.run([*other.enter, "sh", "-ec", _SET_UP_FAR], check=True)
        other.address = FAR_ADDRESS

    def curl(self, url, *options):
        """The status and the body of the reply to a request from inside. The status is 0 if none came."""
        argv = [*self.enter, "curl", "-s", "--noproxy", "*", "-m", "60", "-w", "%{http_code}", url, *options]
        said = subprocess.run(argv, capture_output=True, text=True).stdout
        return int(said[-3:]), said[:-3]

    def processes(self):
        inside = (process for process in psutil.process_iter() if _network_of(process.pid) == self._id)
        return [process for process in inside if process.pid != self._holder.pid and is_alive(process)]

    def assert_gone(self, *texts, wait_s=45):
        def left():
            return [command_of(p) for text in texts for p in matching(self.processes(), text)]

        with suppress(AssertionError):
            until(lambda: not left(), "processes to end", wait_s)
        assert not left()


class Cluster:
    """Separate raylets, each declaring eight B200s unless told otherwise."""

    def __init__(
        self, network, options=("--num-gpus=8", "--labels=ray.io/accelerator-type=B200"), head_options=None
    ):
        self._network, self._options = network, head_options or options
        self.env = network.env | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.head = self._start()
        self.env["RAY_ADDRESS"] = self.head.stdout.readline().strip()
        assert self.env["RAY_ADDRESS"], "The head did not start."
        self.workers, self._options = [], options

    def add(self, count=1, network=None, **env):
        added = [self._start("--join", self.env["RAY_ADDRESS"], network=network, **env) for _ in range(count)]
        self.workers += added
        for worker in added:
            assert worker.stdout.readline(), "A worker did not start."

    def kill_node(self, worker):
        raylets = [process for process in self._network.processes() if _is_raylet_of(process, worker)]
        assert raylets
        kill(raylets)
        self.workers.remove(worker)

    def sweep(self, run, *more):
        return run.start("cluster=ray", *more, command=(*self._network.enter, *SWEEP), env=self.env)

    def stop(self):
        for node in (*self.workers, self.head):
            node.terminate()
            node.wait(60)

    def _start(self, *role, network=None, **env):
        argv = (sys.executable, "-m", "sweep.cluster.node", *role, *self._options)
        env = self.env | env | {"NODE": secrets.token_hex(4)}
        node = (network or self._network).start(*argv, env=env, stdout=subprocess.PIPE, text=True)
        node.mark = env["NODE"]
        return node


def _is_raylet_of(process, node):
    with suppress(psutil.Error):
        return process.name() == "raylet" and process.environ()["NODE"] == node.mark
    return False


def _network_of(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/ns/net").readlink()
    return None
