"""Short made-up sessions, which a rehearsal plays in place of the real ones."""

from functools import cache
from typing import Any

from sweep.model.prompts import PromptFile
from sweep.model.sessions import PackedSessions
from sweep.plan.sessions.files import file_of
from sweep.plan.sessions.trace_format import Trace
from sweep.plan.sessions.traces import session_of

_SESSIONS, _TURNS, _TURN_S = 8, 4, 0.2


@cache
def rehearsal_sessions(name: str) -> PromptFile:
    def calls(first_id: int, count: int) -> list[dict[str, Any]]:
        prompts = (list(range(first_id, first_id + 4 + 2 * turn)) for turn in range(count))
        return [
            {"t": turn * _TURN_S, "in": 64 * len(ids) + 10, "out": 8, "hash_ids": ids}
            for turn, ids in enumerate(prompts)
        ]

    requests = calls(0, _TURNS)
    requests.insert(1, {"type": "subagent", "t": _TURN_S / 2, "agent_id": "a", "requests": calls(100, 2)})
    trace = Trace({"requests": requests})
    sessions = (session_of(trace, f"simulated_{number}")[0] for number in range(_SESSIONS))
    return file_of(name, PackedSessions.of(sessions))
