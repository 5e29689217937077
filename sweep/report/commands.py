"""The commands behind the rows, written so that they run when pasted."""

import shlex
from collections.abc import Mapping, Sequence

from sweep.analysis.names import Names, joined
from sweep.analysis.rows import distinct, grouped, in_grid_order
from sweep.columns import EvalRow, PointRow, ServerRow
from sweep.columns.server import ProcessColumns
from sweep.core.errors import Status
from sweep.core.redact import hide_argv
from sweep.report.document import BootCommands
from sweep.store.results import Results


def shell_line(words: Sequence[str]) -> str:
    return shlex.join(hide_argv(words))


def start_script(row: ServerRow) -> str:
    """What starts the row's server, or its planned commands if it never booted. Empty for an endpoint."""
    commands, processes = row["deployment_commands"], row["deployment_processes"]
    if commands and processes:
        return _deployment_script(list(zip(processes, commands, strict=True)))
    if commands:
        return f"# Start each in a shell of its own, on its own node and GPUs.\n{script(commands)}"
    if row["router_argv"]:
        planned = [_with_env(worker["env"], worker["argv"]) for worker in row["workers"] or ()]
        planned.append(_with_env(row["router_env"], row["router_argv"]))
        return f"# `python -m sweep plan` shows these with addresses and ports.\n{script(planned)}"
    return shell_line(row["server_command"] or (_with_env(row["env"], row["argv"]) if row["argv"] else []))


def _with_env(env: Mapping[str, str] | None, argv: Sequence[str]) -> list[str]:
    settings = [f"{name}={text}" for name, text in (env or {}).items()]
    return ["env", *settings, *argv] if settings else list(argv)


def _deployment_script(launched: Sequence[tuple[ProcessColumns, Sequence[str]]]) -> str:
    """A block of bash for each node. As in the run, a process starts once those that it needs are healthy."""
    nodes, lines = distinct(process["node"] for process, _ in launched), []
    for node in nodes:
        where = f"On {' '.join(node.split())}, in" if len(nodes) > 1 else "In"
        lines += [f"# {where} bash. Ctrl-C stops these processes.", "(", "trap 'kill $(jobs -p)' EXIT"]
        awaited: list[ProcessColumns] = []
        for process, command in launched:
            if process["node"] != node:
                continue
            for other, _ in launched:
                if _needs(process, other) and other not in awaited:
                    awaited.append(other)
                    lines += _once_healthy(other, node)
            lines += [f"# {process['name']}", f"{shell_line(command)} &"]
        lines += ["wait", ")"]
    return "\n".join(lines)


def _needs(process: ProcessColumns, other: ProcessColumns) -> bool:
    if other["role"] == "discovery":
        return process is not other
    return process["role"] == "router" and other["role"] != "router"


def _once_healthy(process: ProcessColumns, node: str) -> list[str]:
    """Waits on `node` for a process, unless that cannot be asked from there."""
    url, is_here = process["url"], process["node"] == node
    if not url or (not is_here and url.startswith("http://127.")):
        return []
    ask = shlex.join(["curl", "-fs", "--noproxy", "*", "-o", "/dev/null", f"{url}/health"])
    return [f"until {ask}; do sleep 1; done", *map(shell_line, process["set_up"] if is_here else ())]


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
        server=start_script(first),
        loads=[row["load_command"] for row in points if row["load_command"]],
        evals=[command for row in rows if "eval" in row for command in _eval_commands(row)],
        about=rows,
    )


def _eval_commands(row: EvalRow) -> list[list[str]]:
    return [command for command in (row["eval_command"], row["harness_command"]) if command]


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
