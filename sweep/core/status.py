"""How a point, an eval or a boot ended, and whose fault that was."""

from enum import Enum, StrEnum, auto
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
    PROBE_FAILED = "probe_failed", Fault.RECIPE
    SERVER_DIED = "server_died", Fault.RECIPE
    WORKER_DIED = "worker_died", Fault.RECIPE
    ROUTER_DIED = "router_died", Fault.RECIPE
    KV_NOT_TRANSFERRED = "kv_not_transferred", Fault.RECIPE
    STALLED = "stalled", Fault.RECIPE
    REQUESTS_FAILED = "requests_failed", Fault.RECIPE
    PROFILE_FAILED = "profile_failed", Fault.RECIPE
    CHECK_FAILED = "check_failed", Fault.RECIPE

    BAD_PROMPTS = "bad_prompts", Fault.CLIENT
    CLIENT_DIED = "client_died", Fault.CLIENT
    CLIENT_PAUSED = "client_paused", Fault.CLIENT
    RUNNER_ERROR = "runner_error", Fault.CLIENT
