"""Asks an installed engine which flags it takes. This needs no GPU and no model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from sweep.analysis.names import Names
from sweep.core.errors import Failure
from sweep.core.redact import hide_argv
from sweep.core.words import counted
from sweep.engines import get_engine
from sweep.engines.base import Dialect
from sweep.model import Server
from sweep.model.parts import example_wiring
from sweep.runtimes.base import Finding, Installed, Problem, Unchecked, run_python

_MAX_NAMED_SERVERS = 3

# It follows an engine's `parser_program`, and answers each command with its refusal or with None.
_PARSE_EACH = """
import contextlib, io
def refusal(words):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            parse(words)
        except SystemExit:
            return said.getvalue().rpartition(": error: ")[2].strip() or "It exited without a message."
        except Exception as error:
            return f"{type(error).__name__}: {error}"
answer = [refusal(words) for words in question]
"""


def learn_dialect(server: Server, installed: Installed, environ: Mapping[str, str]) -> Dialect:
    """Which incompatible changes the installed engine has. The engine is not imported.

    Where the runtime cannot say, as in an image without Python, commands are launched as planned.
    """
    program = get_engine(str(server.engine)).dialect_program
    if program is None or not server.is_worker:
        return Dialect()
    try:
        return Dialect(run_python(program, None, server, installed, environ))
    except Failure:
        return Dialect()


class Parser(NamedTuple):
    name: str
    command: tuple[str, ...]
    program: str  # defines `parse(words)` for the words that follow `command`


def parser_of(member: Server) -> Parser:
    """The parser of a worker's command, or of a router's."""
    engine, router = get_engine(str(member.engine)), member.routed_by
    if router is None:
        return Parser(engine.name, engine.command, engine.parser_program)
    if member.is_worker:
        return Parser(engine.name, router.worker_command(engine), router.worker_parser_program(engine))
    return Parser(router.name, router.command, router.parser_program)


def parser_findings(
    servers: Iterable[Server], runtime_of: Callable[[Server], Installed | None], environ: Mapping[str, str]
) -> Iterator[Finding]:
    """Puts every command through its engine's own parser, where `runtime_of` gives that engine."""
    groups = defaultdict(list)
    for server in servers:
        for role, member in {member.role: member for member in server.members}.items():
            if role != "discovery":
                groups[member.runtime, parser_of(member), member.cpu_architecture].append((server, member))
    for (runtime, parser, _), group in groups.items():
        if installed := runtime_of(group[0][1]):
            yield from member_findings(group, installed, environ)
        else:
            yield Unchecked(
                f"The flags were not put through the parser of {runtime.image or parser.name}, which cannot "
                "start here without a download. Check again after `python -m sweep stage`, "
                "on a compute node."
            )


def member_findings(
    members: Sequence[tuple[Server, Server]], installed: Installed, environ: Mapping[str, str]
) -> Iterator[Finding]:
    """Each of `members` is a deployment and one of its members. Those share a parser and a runtime."""
    parser, names = parser_of(members[0][1]), _names_of(server for server, _ in members)
    if custom := [server for server, member in members if member.program != parser.command]:
        yield Unchecked(
            f"The flags of {_some(custom, names)} were not checked, because server.command is set."
        )
    members = [(server, member) for server, member in members if member.program == parser.command]
    if not members:
        return
    first = members[0][1]
    dialect = learn_dialect(first, installed, environ)
    users: dict[tuple[str, ...], list[Server]] = defaultdict(list)
    for server, member in members:
        for wiring in example_wiring(server, address="127.0.0.1"):
            if wiring.part.server.role == member.role:
                users[tuple(hide_argv(wiring.command(dialect)))[len(parser.command) :]].append(server)
    try:
        refusals = run_python(parser.program + _PARSE_EACH, list(users), first, installed, environ)
    except Failure as failure:
        yield Unchecked(
            f"The flags of {_some([server for server, _ in members], names)} were not checked, because "
            f"{parser.name}'s argument parser could not be loaded here: {failure.message}"
        )
        return
    refused: dict[str, list[Server]] = defaultdict(list)
    for refusal, its_servers in zip(refusals, users.values(), strict=True):
        if refusal:
            refused[" ".join(refusal.split())] += its_servers
    for refusal, its_servers in refused.items():
        yield Problem(
            f'{parser.name} refuses the command of {_some(its_servers, names)}. Its parser says: "{refusal}"',
            f"Correct the flag in the recipe or in server.args, or use another version of {parser.name}.",
        )


def _names_of(servers: Iterable[Server]) -> dict[str, str]:
    """By `recipe_id`. A node knows the servers but not their points, so each stands in a cell of its own."""
    rows = {each.recipe_id: each.columns() | {"cell_id": each.recipe_id, "arms": [""]} for each in servers}
    names = Names([], list(rows.values()))
    return {recipe_id: names.in_full(row) for recipe_id, row in rows.items()}


def _some(servers: Iterable[Server], by_recipe: Mapping[str, str]) -> str:
    names = list(dict.fromkeys(by_recipe[server.recipe_id] for server in servers))
    named, others = ", ".join(names[:_MAX_NAMED_SERVERS]), len(names) - _MAX_NAMED_SERVERS
    return f"{named} and {counted(others, 'other server')}" if others > 0 else named
