"""The kinds of workload. Each keeps its settings, its reader, its checks and its requests together."""

from sweep.workloads.base import Workload
from sweep.workloads.prompts import CustomWorkload, PromptFile
from sweep.workloads.random import RandomPrompts
from sweep.workloads.sessions import Sessions
from sweep.workloads.trace import Trace

__all__ = ["KINDS", "CustomWorkload", "Workload"]

KINDS: dict[str, type[Workload]] = {
    "random": RandomPrompts,
    "file": PromptFile,
    "trace": Trace,
    "sessions": Sessions,
}
"""By the value of `load.prompts`."""
