"""The commands that repeat one load or one planned by hand, against a server that is up."""

from sweep.core.redact import HIDDEN, hide_argv
from sweep.core.target import Target
from sweep.model import PlannedEval, Point, Server


def load_command(point: Point, target: Target) -> list[str]:
    load, server = point.load, point.server
    counts = {
        "concurrency": load.concurrency,
        "request_rate": load.request_rate,
        "num_requests": load.planned_requests,
        "warmup_requests": load.warmup_requests,
        "gpus": server.gpus or None,
    }
    given = [f"{name}={value}" for name, value in counts.items() if value is not None]
    tokenizer = [f"tokenizer={server.tokenizer}"] if server.tokenizer else []
    return [*_endpoint(server, target), *tokenizer, *point.load_overrides, *given]


def eval_command(planned: PlannedEval, target: Target) -> list[str]:
    headers = hide_argv([f"load.headers.{name}={text}" for name, text in target.own_headers])
    return [*_endpoint(planned.server, target), "checks_only=true", *planned.eval.overrides(), *headers]


def _endpoint(server: Server, target: Target) -> list[str]:
    key = [f"api_key={HIDDEN}"] if target.api_key else []
    if server.api_key_env:
        key = [f"api_key_env={server.api_key_env}"]
    model = [f"model={server.served_name}"] if server.url and server.served_name else []
    # A folder for each server, or one arm's command would resume from the other's rows.
    results = f"results_dir=results/by_hand/{server.id}"
    return ["python", "-m", "sweep", "+exp=endpoint", f"url={target.url}", *key, *model, results]
