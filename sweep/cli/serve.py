"""`serve`: boots the one server that the overrides select, and shows its log until it is stopped."""

import asyncio
import shlex
import signal
import sys
from dataclasses import replace
from typing import Any

from sweep.cli.run import Stop
from sweep.cluster.connect import connected
from sweep.cluster.nodes import require_room, this_machine
from sweep.cluster.recorder import secrets_of
from sweep.cluster.serve import serve
from sweep.errors import Failure, RunnerBug, UsageError
from sweep.plan.labels import lengths_label, server_label
from sweep.plan.plan import Plan
from sweep.plan.values import Server
from sweep.redact import scrub
from sweep.serve.deployment import Front

_MAX_LISTED = 12


def serve_plan(plan: Plan) -> int:
    plan = _with_one_server(plan)
    if plan.config.cluster.kind != "ray":
        require_room(this_machine(plan), plan)
    stop, terminal = Stop(), _Terminal(plan.works[0].server)
    try:
        with connected(plan.config.cluster) as cluster:
            asyncio.run(serve(cluster, plan, terminal, terminal.say, terminal.ready))
    except Failure as failure:
        terminal.say(failure.traceback if isinstance(failure, RunnerBug) else "")
        terminal.say(f"error: {failure.status}: {failure}")
    except KeyboardInterrupt:
        return 128 + (stop.by or signal.SIGINT)
    return 1


def _with_one_server(plan: Plan) -> Plan:
    """Repeats boot the same server again, so they count as one."""
    if plan.config.url:
        raise UsageError("With url= the server is already running, so there is nothing to serve.")
    works = [work for work in plan.works if not work.server.repeat]
    if len(works) > 1:
        rows = [work.first.columns() for work in works[:_MAX_LISTED]]
        names = [f"  {server_label(row)} {lengths_label(row) if 'isl' in row else 'evals'}" for row in rows]
        raise UsageError(
            f"serve boots one server, and these overrides select {len(works)}:\n"
            + "\n".join(names)
            + "\n  ..." * (len(works) > _MAX_LISTED)
            + "\nNarrow them down, as in hardware=b200 isl=1024 +only.tp=8 +only.ep=1 +only.arm=baseline."
        )
    return replace(plan, works=tuple(works))


class _Terminal:
    """The URL goes to standard output, and everything else to standard error."""

    def __init__(self, server: Server) -> None:
        self._secrets, self._simulated = secrets_of(server), server.simulated

    def say(self, line: str) -> None:
        self.log(f"{line}\n", rank=0)

    def log(self, text: str, rank: int) -> None:
        lines = scrub(text, self._secrets).splitlines(keepends=True)
        print(*(f"[rank {rank}] " * bool(rank) + line for line in lines), sep="", end="", file=sys.stderr)

    def describe(self, columns: dict[str, Any]) -> None:
        if command := columns.get("server_command"):
            self.say(f"Booting: {shlex.join(command)}")

    def ready(self, front: Front, node: str) -> None:
        what = "A simulated server" if self._simulated else front.target.model
        print(f"{what} is up at {front.target.url} on {node}. Ctrl-C stops it.", flush=True)
