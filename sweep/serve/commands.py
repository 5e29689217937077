"""The commands that repeat one load or one check by hand, against a server that is up."""

from sweep.load.target import Target
from sweep.plan.values import Check, Point
from sweep.redact import HIDDEN


def load_command(point: Point, target: Target, tokenizer: str) -> list[str]:
    load = point.load
    counts = {
        "concurrency": load.concurrency,
        "request_rate": load.request_rate,
        "num_requests": load.num_requests,
        "warmup_requests": load.warmup_requests,
        "gpus": point.server.gpus or None,
    }
    given = [f"{name}={value}" for name, value in counts.items() if value is not None]
    return [*_endpoint(target), f"tokenizer={tokenizer or 'NAME'}", *point.load_overrides, *given]


def eval_command(check: Check, target: Target) -> list[str]:
    exam = check.eval
    settings = {name: getattr(exam, name) for name in ("concurrency", "questions", "floor", "data")}
    given = [f"eval.{exam.name}.{name}={value}" for name, value in settings.items() if value is not None]
    return [*_endpoint(target), "checks_only=true", f"eval={exam.name}", *given]


def _endpoint(target: Target) -> list[str]:
    key = [f"api_key={HIDDEN}"] if target.api_key else []
    return ["python", "-m", "sweep", "+exp=endpoint", f"url={target.url}", *key]
