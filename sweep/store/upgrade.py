"""The one place where a stored row gets what the release that wrote it did not know."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache

import pyarrow as pa

from sweep.analysis.names import own_axes
from sweep.analysis.validity import Flaw, validity_columns
from sweep.columns.meaning import thin_percentiles
from sweep.core.redact import HIDDEN, hide_argv, hide_text, hide_values, scrub, secrets_in
from sweep.store.files import Row, rows_of

_COMMANDS = ("argv", "router_argv", "requirements", "server_command", "load_command", "eval_command")
_VARIABLES = ("env", "router_env")
_MAY_HOLD_SECRETS = {
    *_COMMANDS,
    *_VARIABLES,
    "workers",
    "deployment_commands",
    "axes",
    "load",
    "error",
    "warnings",
}

_STEADY_LATENCIES = ("median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "p99_tpot_ms")


def upgraded_server(row: Row) -> Row:
    """Version 0.1 gave a point, an eval or a boot the values of axes that do not apply to its server."""
    if not row.get("axes"):
        return row
    is_split = any(worker["role"] == "prefill" for worker in row["workers"] or ())
    return row | {"axes": own_axes(row["axes"], is_split=is_split)}


def upgraded_eval(row: Row) -> Row:
    """Of the released evals, only GSM8K could be run with nothing to fail by. Other rows stay as they are."""
    if "vouches_for" not in row or row.get("has_pass_mark") is not None:
        return row
    has_own_mark = row["kind"] == "canary" or (row["kind"] != "gsm8k" and row.get("floor") is None)
    return row | {"has_pass_mark": has_own_mark or bool(row.get("floor"))}


def upgraded_point(row: Row) -> Row:
    if row.get("valid") is not None:
        return row
    row = row | _hit_rate(row) | _thin(row) | _overload(row) | _after_burst(row)
    return row | validity_columns(row, _flaws(row))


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
    reasons, warnings = [], row.get("warnings") or ()
    if row.get("client_saturated"):
        reasons.append("The load generator could not keep up, so the figures include its own delay.")
    if row.get("settled") is False and not row.get("overloaded"):
        reasons.append("The steady point ended before its throughput was known.")
    if any(text.startswith("The users fell into step") for text in warnings):
        reasons.append("The users fell into step, and the point ended before the wave had settled.")
    was_reset = (row.get("cache_reset") or "").startswith("ok")
    if not was_reset and any(text.startswith("The prefix cache already held") for text in warnings):
        reasons.append("The prefix cache already held prompts of this point.")
    return list(map(Flaw, reasons))


def _hit_rate(row: Row) -> Row:
    """Version 0.1 left offloaded KV out of vLLM's overall rate."""
    on_gpu, offloaded = row.get("gpu_cache_hit_rate"), row.get("cpu_cache_hit_rate")
    if row.get("engine") != "vllm" or on_gpu is None or not offloaded:
        return {}
    rate, total = on_gpu + offloaded, row.get("server_input_tokens")
    return {"prefix_cache_hit_rate": rate, "prefix_cache_hit_tokens": total and round(rate * total)}


def without_secrets(row: Row, run_command: Sequence[str] = ()) -> Row:
    """A point, an eval or a boot, with all that is a secret by today's rules hidden."""
    hidden = {name: _hidden_command(tuple(row[name])) for name in _COMMANDS if row.get(name)}
    changes: Row = {name: list(words) for name, words in hidden.items()}
    changes |= {name: hide_values(row[name]) for name in _VARIABLES if row.get(name)}
    if row.get("workers"):
        changes["workers"] = list(map(without_secrets, row["workers"]))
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


def table_without_secrets(table: pa.Table, run_command: Sequence[str]) -> pa.Table:
    """The same for a whole table, of which only the columns that can hold a secret are unpacked."""
    names = _MAY_HOLD_SECRETS.intersection(table.column_names)
    texts = table.select([name for name in names if table[name].null_count < len(table)])
    hidden = pa.Table.from_pylist([without_secrets(row, run_command) for row in rows_of(texts)], texts.schema)
    for name in texts.column_names:
        table = table.set_column(table.schema.get_field_index(name), table.field(name), hidden[name])
    return table


def stored_command(points: pa.Table) -> list[str]:
    """The run's command as it was saved, with any secret that its release overlooked."""
    return list(json.loads((points.schema.metadata or {}).get(b"run", "{}")).get("command", ()))


def run_without_secrets(run: Row) -> Row:
    """The same for what is stored about the run as a whole."""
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
