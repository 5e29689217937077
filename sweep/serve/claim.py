"""Reserves a slot's GPUs and a range of ports for one boot, so that no other server takes them."""

import socket
import time
from contextlib import ExitStack

from sweep.core.errors import Failure, Status
from sweep.model.parts import PORTS_EACH
from sweep.node.facts import Slot
from sweep.node.gpus import find_occupant, uuid_of

# These lie above the ports of Ray's workers, and below those at which the engines' ranks meet by default.
_PORTS = range(20_000, 29_400, PORTS_EACH)


class Claim(ExitStack):
    """Holds the locks on a slot's GPUs and ports, or raises Failure if they stay busy for `wait_s`.

    Each lock is a Unix socket in Linux's abstract namespace. It leaves no file behind, and it lasts as
    long as any process holds it. The server's watchdog inherits the locks, so they outlast a lost actor.
    """

    def __init__(self, slot: Slot, wait_s: float) -> None:
        super().__init__()
        self.locks: list[int] = []
        try:
            self._wait_for_gpus(slot, wait_s)
            self.port = self._free_ports()
        except Failure:
            self.close()
            raise

    def _wait_for_gpus(self, slot: Slot, wait_s: float) -> None:
        deadline = time.monotonic() + wait_s
        for name in _lock_names(slot):
            while not self._lock(name):
                _pause(
                    deadline, f"After {wait_s:g} s, another sweep's server still holds {name} on {slot.node}."
                )
        while occupant := find_occupant(slot.real_gpu_ids):
            _pause(deadline, f"After {wait_s:g} s, on {slot.node}, {occupant}. It was left running.")

    def _free_ports(self) -> int:
        for first in _PORTS:
            if all(map(_is_free, range(first, first + _PORTS.step))) and self._lock(f"ports {first}"):
                return first
        raise Failure(Status.PORT_TAKEN, f"No range of ports from {_PORTS.start} to {_PORTS.stop} is free.")

    def _lock(self, name: str) -> bool:
        if lock := _bind(name):
            self.locks.append(self.enter_context(lock).fileno())
        return lock is not None


def wait_until_released(slot: Slot, wait_s: float) -> bool:
    """Waits up to `wait_s` for the slot's last server to be gone, and returns whether it is."""
    deadline = time.monotonic() + wait_s
    while (lock := _bind(_lock_names(slot)[0])) is None and time.monotonic() < deadline:
        time.sleep(0.05)
    if lock:
        lock.close()
    return lock is not None


def _lock_names(slot: Slot) -> list[str]:
    """A real GPU is locked by its UUID, which keeps out every other sweep on the node.

    A virtual GPU, or a node without GPUs, is locked by the node's id in Ray, so only within one cluster.
    """
    if slot.real_gpu_ids:
        return [f"GPU {uuid_of(gpu_id)}" for gpu_id in slot.gpu_ids]
    return [f"{slot.node_id[-40:]} {gpu_id}" for gpu_id in slot.gpu_ids or [slot.lock_without_gpus]]


def _bind(name: str) -> socket.socket | None:
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0inference-sweep {name}")
    except OSError:
        lock.close()
        return None
    return lock


def _is_free(port: int) -> bool:
    with socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


def _pause(deadline: float, message: str) -> None:
    if time.monotonic() > deadline:
        raise Failure(Status.GPU_BUSY, message)
    time.sleep(0.1)
