"""Runs one Ray node for the scripts in launch/, until it is told to stop, and then cleans up.

    python -m sweep.cluster.node [--join HOST:PORT] [options of `ray start`]

Without --join, the node is the cluster's head. It prints the cluster's address once it is up.
RAY_AUTH_TOKEN must be set, to the same value on every node.
"""

import argparse
import ipaddress
import os
import signal
import socket
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil

from sweep.cluster import ray_settings
from sweep.cluster.ray_settings import knock
from sweep.node.process import Command, Process

_STOP_S = 30  # long enough for the watchdogs of the node's servers to stop them first


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--join", metavar="HOST:PORT")
    arguments, options = parser.parse_known_args()
    if not os.environ.get("RAY_AUTH_TOKEN"):
        sys.exit("error: RAY_AUTH_TOKEN is not set.")
    if arguments.join:
        try:
            knock(arguments.join)
        except (OSError, ValueError) as error:
            sys.exit(f"error: Cannot reach a Ray cluster at {arguments.join}: {error}.")
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, _leave)
    _run(arguments.join, [*_role(arguments.join), *options])


def _leave(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second signal would interrupt the clean-up
    sys.exit()


def _run(head: str | None, options: list[str]) -> None:
    folder = ray_settings.private_folder()
    argv = [
        *(sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--temp-dir={folder}"),
        *(f"--num-cpus={ray_settings.CPUS}", f"--object-store-memory={ray_settings.OBJECT_STORE_BYTES}"),
        # Port 0 means any free port, which lets two clusters share a machine.
        *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
        *options,
    ]
    # Only the head needs Ray's address lookup turned off. A node that joins makes no lookup, and Ray
    # refuses to join with that setting.
    lookup = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"} if head else ray_settings.NO_ADDRESS_LOOKUP
    env = {**os.environ, **ray_settings.node_settings(folder), **lookup}
    env["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] = "0"  # or Ray waits for a head that is stopping too
    env.pop("RAY_ADDRESS", None)
    note, address = Path(folder, "ray_current_cluster"), ""
    with Process(Command(argv, env), _STOP_S, scratch=folder) as ray:
        while ray.exit_status(wait_s=1 if address else 0.1) is None:
            if not address and note.exists() and (address := note.read_text().strip()):
                print(address, flush=True)
            if head and _has_closed(head):
                return
        cause = "one of its processes died." if address else ray.cause()
        sys.exit(f"error: Ray ended on {socket.gethostname()}: {cause}")


def _role(head: str | None) -> list[str]:
    """The options of `ray start` that make this node the head, or make it join `head`."""
    interface = os.environ.get("SWEEP_INTERFACE")
    if head and not interface:
        return [f"--address={head}"]  # Ray takes the address from which the head is reached
    own = f"--node-ip-address={_own_address(interface)}"
    if head:
        return [f"--address={head}", own]
    # Where grpc is installed, Ray also serves clients, by default on a fixed port.
    clients = [f"--ray-client-server-port={_free_port()}"] if find_spec("grpc") else []
    return ["--head", own, "--port=0", "--include-dashboard=false", "--no-monitor", *clients]


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _own_address(interface: str | None) -> str:
    """This node's IPv4 address. It avoids loopback, and prefers the one that the host name resolves to."""
    addresses = [
        entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and interface in (None, "", name)
    ]
    if not addresses:
        sys.exit(f"error: SWEEP_INTERFACE={interface} has no IPv4 address on {socket.gethostname()}.")
    named = None
    if len(addresses) > 1:
        with suppress(OSError):
            named = socket.gethostbyname(socket.gethostname())
    return min(addresses, key=lambda address: (ipaddress.ip_address(address).is_loopback, address != named))


def _has_closed(head: str) -> bool:
    """Whether the head has stopped. A timeout does not count, as Ray survives a short network outage."""
    try:
        knock(head)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


if __name__ == "__main__":
    main()
