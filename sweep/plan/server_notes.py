"""Warns of servers that will boot as they are written, but probably not as they were meant."""

import re
from collections.abc import Iterable, Iterator

from sweep.engines import get_engine
from sweep.model import Server
from sweep.plan.engine_files import config_flags

_TYPED_LIST = re.compile(r"\[[^\[\]{}\"]+,[^\[\]{}\"]+\]")


def server_notes(servers: Iterable[Server]) -> Iterator[str]:
    for server in servers:
        if server.engine and not server.url:
            yield from _lists(server)
            yield from _config_file(server)


def _lists(server: Server) -> Iterator[str]:
    takes_a_list = get_engine(str(server.engine)).list_flags.fullmatch
    values = {f"args.{name}": value for name, value in server.flags.items() if not takes_a_list(name)}
    for key, value in (values | {f"env.{name}": value for name, value in server.env.items()}).items():
        is_list = len(value) > 1 if isinstance(value, list) else _TYPED_LIST.fullmatch(str(value))
        if is_list and key.count(".") == 1:  # a key inside a JSON flag may hold any JSON
            yield (
                f"{key} is a list, and one server gets all of it. "
                f"For one server with each value, write +axes.{key}=[A,B] instead."
            )


def _config_file(server: Server) -> Iterator[str]:
    file = next((file for file in server.files if file.flag == "config"), None)
    if file is None:
        return
    engine = get_engine(str(server.engine))
    for flag in config_flags(engine, [file]):
        if flag in server.flags or flag in engine.runner_flags:
            yield f"{flag} in {file.path} does nothing, because the command sets --{flag} too."
