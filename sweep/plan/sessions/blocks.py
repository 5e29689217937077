"""Gives each block of a trace's prompts a number and a role, and counts the ideal cache hits."""

from itertools import takewhile

from sweep.model.sessions import Call, Role
from sweep.plan.sessions.trace_format import RecordedCall, shared_blocks


class Blocks:
    """Give it a session's calls in the order of their times.

    A block keeps the role that it first had, in every stream. Otherwise the chat template would put its
    tokens in different places, and two prompts would share less than was recorded.
    """

    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._known: dict[int, tuple[int, Role]] = {}  # by hash id
        self._roles: dict[RecordedCall, bytearray] = {}  # of each stream's last call

    def call(self, recorded: RecordedCall, previous: RecordedCall | None, system_blocks: int) -> Call:
        """`previous` is the call before it in its stream."""
        kept = shared_blocks(recorded, previous) if previous else 0
        roles = self._roles.pop(previous)[:kept] if previous else bytearray()
        seen = list(takewhile(self._known.__contains__, recorded.ids[kept:].tolist()))
        hits, total = kept + len(seen), len(recorded.ids)
        for hash_id in seen:
            roles.append(_allowed(self._known[hash_id][1], roles))
        opening = (Role.ASSISTANT, kept + self._blocks_for(previous.output_tokens)) if previous else None
        role, until = opening or (Role.SYSTEM, system_blocks)
        roles += bytes([_allowed(role, roles)]) * (min(until, total) - hits)
        roles += bytes([Role.USER]) * (total - len(roles))
        if recorded.input_tokens == total * self._block_tokens and roles[-1] != Role.USER:
            roles[-1], kept = Role.USER, min(kept, total - 1)  # a prompt ends with the user
        self._roles[recorded] = roles
        return Call(
            recorded.start_s,
            input_tokens=recorded.input_tokens,
            output_tokens=max(recorded.output_tokens, 1),
            kept_blocks=kept,
            new_blocks=self._ranges(recorded.ids[kept:].tolist(), roles[kept:]),
            ideal_hit_blocks=hits,
        )

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_tokens)

    def _ranges(self, hash_ids: list[int], roles: bytearray) -> tuple[tuple[Role, int, int], ...]:
        """Blocks are numbered as they first appear, so those of a message are mostly one range."""
        ranges: list[tuple[Role, int, int]] = []
        for hash_id, role in zip(hash_ids, map(tuple(Role).__getitem__, roles), strict=True):
            number, _ = self._known.setdefault(hash_id, (len(self._known), role))
            joins = ranges and ranges[-1][0] is role and ranges[-1][2] == number
            ranges.append((role, ranges.pop()[1] if joins else number, number + 1))
        return tuple(ranges)


def _allowed(role: Role, before: bytearray) -> Role:
    """Chat templates want the system message first, and a user's message before the assistant's."""
    has_user = bool(before) and before[-1] != Role.SYSTEM
    return Role.USER if role == (Role.SYSTEM if has_user else Role.ASSISTANT) else role
