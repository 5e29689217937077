"""Finds the rows that the first release saved under another id, though they measured the same thing.

That release left some secrets in a row and in its id, and it left the content of an engine's files out.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sweep.core.command_line import split_at_flags
from sweep.core.redact import hide_argv, hide_values
from sweep.model import PlannedEval, Point, Server, digest
from sweep.store.files import Row


class FormerIds:
    def __init__(self, stored: Mapping[str, list[Row]]) -> None:
        """`stored` holds the saved rows by their point's or eval's id."""
        self._stored = stored
        released = {
            row["recipe_id"]: row for rows in stored.values() for row in rows if row.get("files") is None
        }
        self._recipes: dict[str, list[Row]] = defaultdict(list)
        for row in released.values():
            self._recipes[_command_id(hide_argv(row["argv"] or []), hide_values(row["env"] or {}))].append(
                row
            )

    def rows_of(self, item: Point | PlannedEval) -> list[Row]:
        """Rows with the server's own secrets are preferred. Only they will do for a twin."""
        if not self._recipes:
            return []
        server = item.server
        alike = self._recipes.get(_command_id(server.shown_argv, server.shown_env), [])
        exact = [row for row in alike if _has_the_secrets_of(row, server)]
        rows = []
        for recipe in exact if exact or server.twin else alike:
            former = replace(server, files=(), twin=0, stored_as=(recipe["argv"], recipe["env"]))
            rows += self._stored.get(replace(item, server=former).id, [])
        return [row for row in rows if _has_the_files_of(row, server)]


def _command_id(argv: Sequence[str], env: Mapping[str, str]) -> str:
    return digest(sorted(split_at_flags(argv)), env)


def _has_the_secrets_of(row: Row, server: Server) -> bool:
    words, variables = {*server.argv, *server.shown_argv}, {*server.env.items(), *server.shown_env.items()}
    in_clear = hide_argv(row["argv"]) != row["argv"] or hide_values(row["env"]) != row["env"]
    is_equal = words.issuperset(row["argv"]) and variables.issuperset(row["env"].items())
    return is_equal and (in_clear or not server.twin)


def _has_the_files_of(row: Row, server: Server) -> bool:
    """The row does not say what the files held, so they must not have been touched since."""
    started = row.get("started_at")
    return all(started and file.changed_at < started.timestamp() for file in server.files)
