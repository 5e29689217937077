"""The one place where a stored row gets what the release that wrote it did not know."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from math import gcd
from pathlib import Path

import pyarrow as pa

from sweep.analysis import validity
from sweep.analysis.names import own_axes
from sweep.analysis.validity import Flaw, short_replies, validity_columns
from sweep.columns.meaning import thin_percentiles
from sweep.core.redact import HIDDEN, hide_argv, hide_text, hide_values, scrub, secrets_in
from sweep.core.version import __version__
from sweep.store.files import DamagedFile, Row, read_table, rows_of

_COMMANDS = ("argv", "router_argv", "requirements", "server_command", "load_command", "eval_command")
_STEADY_LATENCIES = ("median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "p99_tpot_ms")
_SMALLEST_BLOCK = 16  # tokens


def upgraded_rows(rows: Sequence[Row], folder: Path, run_command: Sequence[str]) -> list[Row]:
    """The rows of one table in `folder`, by today's rules. A row that this release wrote stays as it is."""
    repeats = _repeats_of_a_file((row for row in rows if _is_unjudged_point(row)), folder)

    def upgraded(row: Row) -> Row:
        if row.get("sweep_version") == __version__:
            return row
        row = _without_secrets(row | _axes(row) | _pass_mark(row), run_command)
        if not _is_unjudged_point(row):
            return row
        flaws = _short_replies(row, folder)
        if row["row_id"] in repeats and not _cache_is_ruled_out(row):
            flaws.append(Flaw("The endpoint had been sent this file before, so its cache may have held it."))
        return upgraded_point(row, flaws)

    return list(map(upgraded, rows))


def upgraded_point(row: Row, flaws: Iterable[Flaw] = ()) -> Row:
    row = row | {"measure": row.get("measure") or "count"}
    row |= _hit_rate(row) | _thin(row) | _overload(row) | _after_burst(row)
    return row | validity_columns(row, [*_flaws(row), *flaws])


def _is_unjudged_point(row: Row) -> bool:
    return "series_id" in row and row.get("valid") is None


def _axes(row: Row) -> Row:
    """Version 0.1 gave a point, an eval or a boot the values of axes that do not apply to its server."""
    if not row.get("axes"):
        return {}
    is_split = any(worker["role"] == "prefill" for worker in row.get("workers") or ())
    return {"axes": own_axes(row["axes"], is_split=is_split)}


def _pass_mark(row: Row) -> Row:
    """Of the released evals, only GSM8K could be run with nothing to fail by."""
    if "vouches_for" not in row or row.get("has_pass_mark") is not None:
        return {}
    has_own_mark = row["kind"] == "canary" or (row["kind"] != "gsm8k" and row.get("floor") is None)
    return {"has_pass_mark": has_own_mark or bool(row.get("floor"))}


def _thin(row: Row) -> Row:
    if row.get("thin_percentiles") is not None or not row.get("completed"):
        return {}
    samples = dict.fromkeys(("ttft", "tpot", "e2el"), int(row["completed"]))
    return {"thin_percentiles": thin_percentiles(samples)}


def _overload(row: Row) -> Row:
    """A counted point's drain lowers its rate too, so its first tokens must also have come late."""
    offered, served = row.get("request_rate"), row.get("request_throughput")
    if not offered or served is None or row.get("overloaded") is not None:
        return {}
    sending_ms = 1000 * (row.get("num_requests") or 0) / offered
    queued = row.get("settled") is False or (row.get("p99_ttft_ms") or 0) > 0.1 * sending_ms
    return {"overloaded": queued and served < 0.9 * offered}


def _after_burst(row: Row) -> Row:
    steady = {name: row[f"steady_{name}"] for name in _STEADY_LATENCIES if row.get(f"steady_{name}")}
    if not steady or row.get("measure") == "steady" or row.get("request_rate") or row["concurrency"] == 1:
        return {}
    thin = [name for name in steady if f"steady_{name}" in (row.get("thin_percentiles") or ())]
    return {"after_burst_ms": steady, "after_burst_thin": thin}


def _flaws(row: Row) -> list[Flaw]:
    """Version 0.1 kept some of these only as the text of a warning."""
    reasons = []
    if row.get("client_saturated"):
        reasons.append("The load generator could not keep up, so the figures include its own delay.")
    if row.get("settled") is False and not row.get("overloaded"):
        reasons.append("The steady point ended before its throughput was known.")
    if _warns(row, "The users fell into step"):
        reasons.append("The users fell into step, and the point ended before the wave had settled.")
    if _warns(row, "The prefix cache already held") and not (row.get("cache_reset") or "").startswith("ok"):
        reasons.append("The prefix cache already held prompts of this point.")
    return list(map(Flaw, reasons))


def _warns(row: Row, opening: str) -> bool:
    return any(text.startswith(opening) for text in row.get("warnings") or ())


def _short_replies(row: Row, folder: Path) -> list[Flaw]:
    if not row.get("short_outputs") or not json.loads(row["load"]).get("ignore_eos", True):
        return []
    if requests := _requests(row, folder, validity.REPLY_COLUMNS):
        return short_replies(requests)
    # The table was copied without its requests.
    if row["short_outputs"] > validity.MAX_SHORTFALL * row["completed"]:
        return [Flaw(f"{row['short_outputs']} replies were shorter than was asked for, despite ignore_eos.")]
    return []


def _repeats_of_a_file(points: Iterable[Row], folder: Path) -> set[str]:
    """The `row_id` of each point that sent an endpoint the same prompts as an earlier one."""
    on_endpoints = [row for row in points if not row.get("argv") and row.get("completed")]
    sent, repeats = set[object](), set[str]()
    verbatim = (row for row in on_endpoints if _sent_its_file_verbatim(row, folder))
    for row in sorted(verbatim, key=lambda row: row["started_at"]):
        url = next((word for word in row.get("load_command") or () if word.startswith("url=")), None)
        sending = url, row["model"], json.loads(row["load"]).get("file")
        if sending in sent:
            repeats.add(row["row_id"])
        sent.add(sending)
    return repeats


def _sent_its_file_verbatim(row: Row, folder: Path) -> bool:
    """Prompt files and untimed conversations did. Traces and timed sessions got new prompts at each load."""
    if not row.get("sessions_played"):
        return _warns(row, "An endpoint's prefix cache is not reset")
    if json.loads(row["load"]).get("duration_s"):
        return False
    # The row does not say which kind of session it played, but a trace's ideal hits are whole blocks.
    requests = _requests(row, folder, ["ideal_cached_tokens"])
    block = gcd(*(request["ideal_cached_tokens"] or 0 for request in requests))
    return block == 0 or block % _SMALLEST_BLOCK != 0


def _cache_is_ruled_out(row: Row) -> bool:
    """Whether the server's counters show that it computed all that the point itself had not cached."""
    rate, ideal = row.get("prefix_cache_hit_rate"), row.get("ideal_cache_hit_rate") or 0
    return rate is not None and 1 - rate >= validity.MIN_COMPUTED * (1 - ideal)


def _requests(row: Row, folder: Path, columns: list[str]) -> list[Row]:
    for place in (folder, folder / "superseded"):
        with suppress(DamagedFile):
            return rows_of(read_table(place / "requests" / f"{row['row_id']}.parquet", columns))
    return []


def _hit_rate(row: Row) -> Row:
    """Version 0.1 left offloaded KV out of vLLM's overall rate."""
    on_gpu, offloaded = row.get("gpu_cache_hit_rate"), row.get("cpu_cache_hit_rate")
    if row.get("engine") != "vllm" or on_gpu is None or not offloaded:
        return {}
    rate, total = on_gpu + offloaded, row.get("server_input_tokens")
    return {"prefix_cache_hit_rate": rate, "prefix_cache_hit_tokens": total and round(rate * total)}


def _without_secrets(row: Row, run_command: Sequence[str] = ()) -> Row:
    """A point, an eval or a boot, with all that is a secret by today's rules hidden."""
    hidden = {name: _hidden_command(tuple(row[name])) for name in _COMMANDS if row.get(name)}
    changes: Row = {name: list(words) for name, words in hidden.items()}
    changes |= {name: hide_values(row[name]) for name in ("env", "router_env") if row.get(name)}
    if row.get("workers"):
        changes["workers"] = list(map(_without_secrets, row["workers"]))
    if row.get("deployment_commands"):
        changes["deployment_commands"] = [list(_hidden_command(tuple(c))) for c in row["deployment_commands"]]
    if row.get("axes"):
        changes["axes"] = _hidden_labels(row["axes"])
    if row.get("load"):
        changes["load"] = _hidden_load(row["load"])
    if row.get("error") or row.get("warnings"):  # a server may have quoted a secret
        commands = [run_command, *(row.get(name) or () for name in _COMMANDS)]
        secrets = set[str]().union(*(secrets_in(command, row.get("env") or {}) for command in commands))
        if row.get("error"):
            changes["error"] = hide_text(scrub(row["error"], secrets))
        if row.get("warnings"):
            changes["warnings"] = [hide_text(scrub(warning, secrets)) for warning in row["warnings"]]
    return row | changes


def stored_command(points: pa.Table) -> list[str]:
    """The run's command as it was saved, with any secret that its release overlooked."""
    return list(json.loads((points.schema.metadata or {}).get(b"run", "{}")).get("command", ()))


def run_without_secrets(run: Row) -> Row:
    """What is stored about the run as a whole, with its secrets hidden."""
    run = run | {"command": hide_argv(run["command"])}
    for name in ("start", "leader", "winner"):
        if finalist := (run.get("tuning") or {}).get(name):
            run["tuning"] = run["tuning"] | {
                name: finalist | {"settings": _hidden_labels(finalist["settings"])}
            }
    return run


@lru_cache(maxsize=1024)  # a server's rows share their commands
def _hidden_command(words: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(hide_argv(words))


def _hidden_labels(values: Mapping[str, str]) -> dict[str, str]:
    """One that was hidden already keeps the number that tells it from the others."""
    return {
        name: hide_text(text) if HIDDEN in text else hide_values(text, name) for name, text in values.items()
    }


def _hidden_load(text: str) -> str:
    if '"headers"' not in text and '"body"' not in text:
        return text
    return json.dumps(hide_values(json.loads(text)))
