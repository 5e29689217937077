"""What planning produces. Everything after planning works from these frozen values."""

from sweep.model.ids import digest
from sweep.model.load import Load
from sweep.model.point import PlannedEval, Point, Search, Timeouts, Work
from sweep.model.server import Commit, Runtime, Server

__all__ = [
    "Commit",
    "Load",
    "PlannedEval",
    "Point",
    "Runtime",
    "Search",
    "Server",
    "Timeouts",
    "Work",
    "digest",
]
