"""`serve`: boots the one server that the overrides select, and shows its log until it is stopped."""

import asyncio
import shlex
import signal
import sys
from dataclasses import replace
from typing import Any

from sweep.analysis.names import lengths_name
from sweep.cli.run import Stop
from sweep.cluster.connect import connected
from sweep.cluster.fleet import Fleet
from sweep.cluster.placement import job_on, place
from sweep.cluster.recorder import secrets_of
from sweep.cluster.run import refuse_early
from sweep.core.errors import Failure, RunnerBug, UsageError
from sweep.core.redact import scrub
from sweep.model import Server
from sweep.plan.plan import Plan

_MAX_LISTED = 12


def serve_plan(plan: Plan) -> int:
    plan = _with_one_server(plan)
    refuse_early(plan)
    stop, terminal = Stop(), _Terminal(plan.works[0].server)
    try:
        with connected(plan.config.cluster) as cluster:
            asyncio.run(_serve(Fleet(cluster, plan, terminal.say), plan, terminal))
    except Failure as failure:
        terminal.say(failure.traceback if isinstance(failure, RunnerBug) else "")
        terminal.say(f"error: {failure.status}: {failure}")
    except KeyboardInterrupt:
        return 128 + (stop.by or signal.SIGINT)
    return 1


async def _serve(fleet: Fleet, plan: Plan, terminal: "_Terminal") -> None:
    """Boots the server as a sweep would. It stays up until it fails or the task is cancelled."""
    await fleet.start()
    server, nodes = plan.works[0].server, fleet.nodes.values()
    job = job_on(nodes, plan.works, plan.config.exclusive, fleet.unstaged(plan.works))
    if not (placements := place([job], nodes, busy={})):
        outcomes = (fleet.stager.outcome(node, server) for node in nodes)
        raise next(outcome for outcome in outcomes if isinstance(outcome, Failure))
    async with (boot := fleet.boot(server, placements[0])):
        target = (await boot.start(terminal)).target
        await boot.while_up(boot.ready())
        what = "A simulated server" if server.simulated else target.model
        node = boot.columns["node"].partition(",")[0]
        print(f"{what} is up at {target.url} on {node}. Ctrl-C stops it.", flush=True)
        if target.api_key and not any(member.api_key for member in server.members):
            print(f"Its API key, for this boot only, is {target.api_key}", flush=True)
        await boot.while_up(boot.exited())
        if failure := await boot.diagnose():
            raise failure


def _purpose(row: dict[str, Any]) -> str:
    return "evals" if "eval" in row else lengths_name(row) or row["workload"]


def _with_one_server(plan: Plan) -> Plan:
    """Repeats boot the same server again, so they count as one."""
    works = [work for work in plan.works if not work.server.repeat]
    if len(works) > 1:
        rows = [work.first.columns() for work in works[:_MAX_LISTED]]
        names = [f"  {plan.names.boot(row)}  {_purpose(row)}" for row in rows]
        raise UsageError(
            f"serve boots one server, and these overrides select {len(works)}:\n"
            + "\n".join(names)
            + "\n  ..." * (len(works) > _MAX_LISTED)
            + "\nNarrow them down, as in hardware=b200 isl=1024 +only.tp=8 +only.ep=1 +only.arm=baseline."
        )
    # It runs no eval, so it should not wait for a harness to be installed.
    return replace(plan, works=tuple(replace(work, evals=()) if work.points else work for work in works))


class _Terminal:
    """Writes progress and the server's log to standard error, which leaves standard output to the URL."""

    def __init__(self, server: Server) -> None:
        self._secrets = secrets_of(server)
        self._shown: list[list[str]] = []

    def say(self, line: str) -> None:
        self.log(f"{line}\n", part="")

    def log(self, text: str, part: str) -> None:
        lines = scrub(text, self._secrets).splitlines(keepends=True)
        prefix = f"[{part.replace('rank', 'rank ').replace('.', ' ')}] " * bool(part)
        print(*(prefix + line for line in lines), sep="", end="", file=sys.stderr)

    def blame(self, part: str) -> None:
        """Every log has been shown already."""

    def describe(self, columns: dict[str, Any]) -> None:
        for command in filter(None, columns.get("deployment_commands") or [columns.get("server_command")]):
            if command not in self._shown:
                self._shown.append(command)
                self.say(f"Booting: {shlex.join(command)}")
