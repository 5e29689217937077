"""The commands behind the rows, written so that they run when pasted."""

import shlex
from collections.abc import Sequence

from sweep.analysis.names import Names, joined
from sweep.analysis.rows import grouped, in_grid_order
from sweep.columns import EvalRow, PointRow, ServerRow
from sweep.redact import hide_argv
from sweep.report.document import BootCommands
from sweep.status import Status
from sweep.store.results import Results


def shell_line(words: Sequence[str]) -> str:
    return shlex.join(hide_argv(words))


def server_command(row: ServerRow) -> list[str]:
    """The command that ran, or the planned one if the server never booted. Empty for an endpoint."""
    if row["server_command"] or not row["argv"]:
        return row["server_command"] or []
    settings = [f"{name}={text}" for name, text in (row["env"] or {}).items()]
    return ["env", *settings, *row["argv"]] if settings else list(row["argv"])


def boots_to_show(results: Results, names: Names) -> list[BootCommands]:
    """The commands of each point and eval, grouped by the boot that ran them.

    Only one repeat of each is shown, because the others differ only in port and seed.
    """
    rows: list[PointRow | EvalRow] = [*in_grid_order(results.points), *results.evals]
    shown = [
        min(repeats, key=lambda row: (row["status"] != Status.OK, row["repeat"]))
        for repeats in grouped(rows, lambda row: (row["recipe_id"], row["cell_id"], row.get("eval"))).values()
    ]
    by_boot = grouped(shown, lambda row: (row["recipe_id"], row["boot_id"])).values()
    boots = [_boot_commands(together, names) for together in by_boot]
    return [boot for boot in boots if boot.server or boot.loads or boot.evals]


def _boot_commands(rows: Sequence[PointRow | EvalRow], names: Names) -> BootCommands:
    first, points = rows[0], [row for row in rows if "point_id" in row]
    name = names.series(points) if len({row["series_id"] for row in points}) == 1 else names.server(rows)
    never_booted = first["argv"] and not first["server_command"]
    return BootCommands(
        title=joined(names.arm(first), name, "never booted" if never_booted else None),
        server=server_command(first),
        loads=[row["load_command"] for row in points if row["load_command"]],
        evals=[row["eval_command"] for row in rows if "eval" in row and row["eval_command"]],
        about=rows,
    )


def script(commands: Sequence[Sequence[str]], *, compact: bool = False) -> str:
    """One command a line. With `compact`, the words that they share go into a shell function."""
    hidden = [hide_argv(words) for words in commands]
    whole = "\n".join(map(shlex.join, hidden))
    if not compact or len(set(map(len, hidden))) != 1:
        return whole
    varying = [place for place, words in enumerate(zip(*hidden, strict=True)) if len(set(words)) > 1]
    body = [
        f'"${{{varying.index(place) + 1}}}"' if place in varying else shlex.quote(word)
        for place, word in enumerate(hidden[0])
    ]
    calls = [shlex.join(["measure", *(words[place] for place in varying)]) for words in hidden]
    return min(whole, "\n".join([f"measure() {{ {' '.join(body)}; }}", *calls]), key=len)
