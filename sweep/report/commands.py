"""The commands behind the rows, written so that they run when pasted."""

import shlex
from collections.abc import Sequence

from sweep.redact import hide_argv
from sweep.report.document import Boot
from sweep.report.names import Names, arm_name, joined
from sweep.report.rows import grouped, in_grid_order
from sweep.store.files import Row
from sweep.store.results import Results


def shell_line(words: Sequence[str]) -> str:
    return shlex.join(hide_argv(words))


def server_command(row: Row) -> list[str]:
    """As it ran, or else as it was planned. Empty for a server that someone else runs."""
    if row["server_command"] or not row["argv"]:
        return row["server_command"] or []
    settings = [f"{name}={text}" for name, text in (row["env"] or {}).items()]
    return ["env", *settings, *row["argv"]] if settings else list(row["argv"])


def boots_to_show(results: Results, names: Names) -> list[Boot]:
    """Each point and check once, under the boot that ran it: other repeats differ only in port and seed."""
    rows = [*in_grid_order(results.points), *results.evals]
    shown = [
        min(repeats, key=lambda row: (row["status"] != "ok", row["repeat"]))
        for repeats in grouped(rows, lambda row: (row["recipe_id"], row["cell_id"], row.get("eval"))).values()
    ]
    boots = [
        Boot(
            title=_title(together, names, with_arm=len(results.run.arms) > 1),
            server=server_command(together[0]),
            loads=[row["load_command"] for row in together if row.get("load_command")],
            evals=[row["eval_command"] for row in together if row.get("eval_command")],
        )
        for together in grouped(shown, lambda row: (row["recipe_id"], row["boot_id"])).values()
    ]
    return [boot for boot in boots if boot.server or boot.loads or boot.evals]


def _title(rows: Sequence[Row], names: Names, *, with_arm: bool) -> str:
    first = rows[0]
    server = names.series(rows) if "series_id" in first and _one_series(rows) else names.server(rows)
    never_booted = first["argv"] and not first["server_command"]
    return joined(arm_name(first) if with_arm else None, server, "never booted" if never_booted else None)


def _one_series(rows: Sequence[Row]) -> bool:
    return len({row["series_id"] for row in rows if "series_id" in row}) == 1


def script(commands: Sequence[Sequence[str]], *, compact: bool = False) -> str:
    """One command a line. Compact, the words that they share are written once, as a shell function."""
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
