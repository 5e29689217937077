"""What planning produces. Everything after planning works from these frozen values."""

from sweep.plan.values.eval import Eval, PlannedEval
from sweep.plan.values.ids import digest
from sweep.plan.values.load import TRACE_BLOCK_TOKENS, Load
from sweep.plan.values.point import Point, Search, Timeouts, Work
from sweep.plan.values.prompts import Prompt
from sweep.plan.values.server import Runtime, Server

__all__ = [
    "TRACE_BLOCK_TOKENS",
    "Eval",
    "Load",
    "PlannedEval",
    "Point",
    "Prompt",
    "Runtime",
    "Search",
    "Server",
    "Timeouts",
    "Work",
    "digest",
]
