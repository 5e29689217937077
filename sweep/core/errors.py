"""How a point, an eval or a boot ends and whose fault that is, and the errors that a user can act on."""

from collections.abc import Iterable
from difflib import get_close_matches
from enum import Enum, StrEnum, auto
from traceback import format_exception_only
from typing import Self


class Fault(Enum):
    RECIPE = auto()  # the server, as it was configured, could not do what was asked
    INFRASTRUCTURE = auto()  # a node, a download or the network; another attempt may work
    CLIENT = auto()  # the runner or its load generator; it says nothing about the server


class Status(StrEnum):
    """A row's `status`. It compares equal to the text that the tables store."""

    fault: Fault | None

    def __new__(cls, text: str, fault: Fault | None = None) -> Self:
        status = str.__new__(cls, text)
        status._value_, status.fault = text, fault
        return status

    @classmethod
    def _missing_(cls, text: object) -> Self:
        """A later release may store a status that this one does not know. It is then nobody's fault."""
        status = str.__new__(cls, text)
        status._name_, status._value_, status.fault = "UNKNOWN", str(text), None
        return status

    OK = "ok"
    INTERRUPTED = "interrupted"

    NODE_LOST = "node_lost", Fault.INFRASTRUCTURE
    GPU_BUSY = "gpu_busy", Fault.INFRASTRUCTURE
    PORT_TAKEN = "port_taken", Fault.INFRASTRUCTURE
    SETUP_FAILED = "setup_failed", Fault.INFRASTRUCTURE
    UNREACHABLE = "unreachable", Fault.INFRASTRUCTURE

    BOOT_FAILED = "boot_failed", Fault.RECIPE
    BOOT_TIMEOUT = "boot_timeout", Fault.RECIPE
    RANK_DIED = "rank_died", Fault.RECIPE
    LAYOUT_MISMATCH = "layout_mismatch", Fault.RECIPE
    SOURCE_IGNORED = "source_ignored", Fault.RECIPE
    COMMIT_REFUSED = "commit_refused", Fault.RECIPE
    PROBE_FAILED = "probe_failed", Fault.RECIPE
    SERVER_DIED = "server_died", Fault.RECIPE
    WORKER_DIED = "worker_died", Fault.RECIPE
    ROUTER_DIED = "router_died", Fault.RECIPE
    KV_NOT_TRANSFERRED = "kv_not_transferred", Fault.RECIPE
    STALLED = "stalled", Fault.RECIPE
    REQUESTS_FAILED = "requests_failed", Fault.RECIPE
    PROFILE_FAILED = "profile_failed", Fault.RECIPE
    CHECK_FAILED = "check_failed", Fault.RECIPE
    UNSUPPORTED = "unsupported", Fault.RECIPE

    BAD_PROMPTS = "bad_prompts", Fault.CLIENT
    CLIENT_DIED = "client_died", Fault.CLIENT
    CLIENT_PAUSED = "client_paused", Fault.CLIENT
    RUNNER_ERROR = "runner_error", Fault.CLIENT


class UsageError(Exception):
    """A wrong config or call. The command exits 2."""


class Failure(Exception):
    """Something went wrong in a run. It is stored as a row's `status` and `error`."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return self.message


class OutOfMemory(Failure):
    """A boot failed, and the engine's own log puts that down to memory."""


class RunnerBug(Failure):
    """An exception in our own code. Its traceback goes into a log."""

    def __init__(self, node: str, error: BaseException, traceback: str) -> None:
        cause = format_exception_only(error)[-1].strip().splitlines()[-1]
        super().__init__(Status.RUNNER_ERROR, f"The runner hit a bug of its own on {node}. {cause}")
        self.traceback = traceback


def suggest(word: str, known: Iterable[str]) -> str:
    """The sentence that follows "no such name": the nearest name, or else all of them."""
    names = sorted(set(known))
    if nearest := get_close_matches(word, names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."
