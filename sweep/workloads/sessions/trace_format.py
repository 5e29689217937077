"""Checks one session of a trace in the format of InferenceX's agentic data sets."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from sweep.core.json_records import T, convert
from sweep.model.load import MAX_TOKENS

MAX_CALLS = 100_000  # this and the next two are for one session
MAX_CALLS_AT_ONCE = 1000
MAX_DISTINCT_BLOCKS = 5_000_000
MAX_BLOCK_TOKENS = 4096

_Seconds = Annotated[float, Meta(ge=0, le=1e12)]
_Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]


class _Call(Struct, rename={"input": "in", "output": "out"}):
    t: _Seconds
    input: _Tokens
    output: _Tokens
    hash_ids: list[Annotated[int, Meta(ge=0, le=2**63 - 1)]]
    type: Literal["n", "s"] = "n"
    model: str | None = None
    api_time: _Seconds | None = None


class _Agent(Struct, kw_only=True):
    requests: list[dict[str, Any]]
    tool_tokens: _Tokens | None = None
    system_tokens: _Tokens | None = None


class _Subagent(_Agent):
    t: _Seconds
    agent_id: str | None = None
    duration_ms: _Seconds | None = None


class _Trace(_Agent):
    block_size: Annotated[int, Meta(ge=4, le=MAX_BLOCK_TOKENS)] = 64
    hash_id_scope: str = "local"


@dataclass(eq=False)
class RecordedCall:
    position: int  # in the file
    start_s: float
    end_s: float
    model: str | None
    input_tokens: int
    output_tokens: int
    ids: NDArray[np.int64]  # one for each full block

    @property
    def order(self) -> tuple[float, int]:
        return self.start_s, self.position


@dataclass
class RecordedAgent:
    """The main agent, or a sub-agent that the trace names."""

    name: str | None
    system_blocks: int
    calls: list[RecordedCall]
    end_s: float | None = None


class Trace:
    """Raises ValueError, which names the call, if the record is not a valid session."""

    def __init__(self, record: Any) -> None:
        trace = convert(record, _Trace)
        if trace.hash_id_scope != "local":
            raise ValueError("hash_id_scope should be 'local', because sessions cannot share blocks")
        self.block_tokens, self._calls = trace.block_size, 0
        self.main = self._agent(None, trace)
        self.subagents: list[RecordedAgent] = []
        for index, entry in enumerate(trace.requests):
            if entry.get("type") == "subagent":
                self._add_subagent(entry, f"requests[{index}]")
            else:
                self.main.calls.append(self._call(entry, f"requests[{index}]"))
        if not self.main.calls:
            raise ValueError("its main agent makes no call")
        _check_size([call for agent in (self.main, *self.subagents) for call in agent.calls])

    def _agent(self, name: str | None, agent: _Agent) -> RecordedAgent:
        tokens = (agent.tool_tokens or 0) + (agent.system_tokens or 0)
        return RecordedAgent(name, -(-tokens // self.block_tokens), [])

    def _add_subagent(self, entry: dict[str, Any], place: str) -> None:
        subagent = _checked(entry, _Subagent, place)
        agent = self._agent(subagent.agent_id or place, subagent)
        for index, inner in enumerate(subagent.requests):
            if inner.get("type") == "subagent":
                raise ValueError(f"{place}.requests[{index}]: a sub-agent cannot have sub-agents of its own")
            agent.calls.append(self._call(inner, f"{place}.requests[{index}]"))
        if any(call.start_s < subagent.t - 1e-6 for call in agent.calls):  # older traces count from the entry
            for call in agent.calls:
                call.start_s, call.end_s = call.start_s + subagent.t, call.end_s + subagent.t
        if subagent.duration_ms is not None:
            agent.end_s = subagent.t + subagent.duration_ms / 1000
        if agent.calls:
            self.subagents.append(agent)

    def _call(self, entry: dict[str, Any], place: str) -> RecordedCall:
        call, size = _checked(entry, _Call, place), self.block_tokens
        if (len(call.hash_ids) - 1) * size >= call.input:
            raise ValueError(
                f"{place}: {len(call.hash_ids)} hash_ids of {size} tokens each are too many for "
                f"{call.input} input tokens"
            )
        self._calls += 1
        if self._calls > MAX_CALLS:
            raise ValueError(f"{place}: a session may have at most {MAX_CALLS:,} calls")
        ids, end_s = np.array(call.hash_ids, np.int64)[: call.input // size], call.t + (call.api_time or 0)
        return RecordedCall(self._calls, call.t, end_s, call.model, max(call.input, 1), call.output, ids)


def _check_size(calls: list[RecordedCall]) -> None:
    """Planning keeps each distinct block, and each pair of calls of which one awaits the other."""
    if len(calls) > MAX_CALLS_AT_ONCE:
        starts, ends = np.sort([call.start_s for call in calls]), np.sort([call.end_s for call in calls])
        if (starts[MAX_CALLS_AT_ONCE:] < ends[:-MAX_CALLS_AT_ONCE]).any():
            raise ValueError(f"a session may have at most {MAX_CALLS_AT_ONCE:,} calls in flight at once")
    if sum(len(call.ids) for call in calls) > MAX_DISTINCT_BLOCKS:
        ids = np.concatenate([call.ids for call in calls])
        ids.sort()
        if np.count_nonzero(ids[1:] != ids[:-1]) >= MAX_DISTINCT_BLOCKS:
            raise ValueError(f"a session may have at most {MAX_DISTINCT_BLOCKS:,} different hash_ids")


def _checked(entry: dict[str, Any], kind: type[T], place: str) -> T:
    try:
        return convert(entry, kind)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def shared_blocks(first: RecordedCall, second: RecordedCall) -> int:
    """How many leading blocks two prompts have in common."""
    length = min(len(first.ids), len(second.ids))
    differ = first.ids[:length] != second.ids[:length]
    return int(differ.argmax()) if differ.any() else length
