"""Drives `vllm bench serve` or SGLang's serving benchmark in place of the built-in load generator."""

import json
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import zip_longest
from math import inf
from pathlib import Path
from typing import Any

import pyarrow as pa

from sweep.columns.meaning import METRIC_NAMES, thin_percentiles
from sweep.columns.schema import REQUESTS
from sweep.core.errors import Failure, Status
from sweep.core.target import Target
from sweep.core.tokenizer import Tokenizer
from sweep.engines import get_engine
from sweep.engines.base import Dialect
from sweep.load.summary import throughputs
from sweep.load.window import burst_columns, overload_columns
from sweep.model import Load, Point
from sweep.model.load import Lengths
from sweep.node.process import Process
from sweep.runtimes.base import Installed, Launch
from sweep.workloads.requests import Salt
from sweep.workloads.sender import Measurement, Sender

# (argv, env, folders that it must see, seconds that it may be silent) -> the command, as typed
RunInRuntime = Callable[[Sequence[str], Mapping[str, str], Sequence[str], float], list[str]]

_SLOWEST_TOKEN_S = 0.5

_KEY_VARIABLES = ("OPENAI_API_KEY", "API_KEY")  # the engines' clients send these to any server
_NO_PROXY = {"no_proxy": "*", "NO_PROXY": "*"}  # vLLM's would send the load, and the key, through a proxy


class EngineClient(Sender):
    """It sends its own test request and warm-ups, as a part of `measure`."""

    def __init__(
        self,
        point: Point,
        tokenizer: Tokenizer,
        run: RunInRuntime,
        stall_s: float,
        dialect: Dialect = frozenset(),
    ) -> None:
        self._dialect = dialect
        self._point, self._tokenizer, self._run, self._stall_s = point, tokenizer, run, stall_s

    def measure(
        self, target: Target, context: int | None, window: AbstractContextManager[Any]
    ) -> Measurement:
        load = self._point.load
        with tempfile.TemporaryDirectory(prefix="sweep-load-") as folder:
            result = Path(folder, "result.json")
            saving = ["--save-result", "--save-detailed", "--result-filename"]
            saving = saving if load.loadgen == "vllm" else ["--output-details", "--output-file"]
            key = {"OPENAI_API_KEY": target.api_key} if target.api_key else {}
            shown = self._run([*self.argv(target), *saving, str(result)], key, [folder], self._patience_s)
            try:
                reported = json.loads(result.read_bytes())
            except (OSError, ValueError) as error:
                raise Failure(
                    Status.CLIENT_DIED, f"{load.loadgen}'s client left no result: {error}"
                ) from None
        requests = _request_table(reported)
        # The folder is gone, so the stored command names the one above it.
        command = [word.replace(folder, str(Path(folder).parent)) for word in shown]
        metrics = overload_columns(requests, load) | burst_columns(requests, load)
        metrics |= _metrics(reported, requests, self._point.server.gpus)
        return Measurement(metrics | {"load_command": command}, requests)

    @property
    def _patience_s(self) -> float:
        """Its progress bar moves only when a request ends, so allow for a long one and a late one."""
        load = self._point.load
        assert load.output_tokens
        return self._stall_s + load.output_tokens[1] * _SLOWEST_TOKEN_S + 10 / (load.request_rate or inf)

    def argv(self, target: Target) -> list[str]:
        load = self._point.load
        assert load.input_tokens and load.output_tokens
        template = self._tokenizer.template_tokens if load.settings.templated else 0
        inputs = (max(1, load.input_tokens[0] - template), max(1, load.input_tokens[1] - template))
        flags = {
            "base-url": target.url,
            "model": self._tokenizer.name,
            "served-model-name": target.model,
            "num-prompts": load.num_requests,
            "max-concurrency": load.concurrency,
            "request-rate": load.request_rate,
            "seed": (load.seed(self._point.sample) + Salt(load).number) % 2**31,
        }
        flags |= (_vllm_flags if load.loadgen == "vllm" else _sglang_flags)(load, inputs, load.output_tokens)
        engine = get_engine(load.loadgen)
        given = {name: value for name, value in flags.items() if value is not None}
        return [*engine.client_command(self._dialect), *engine.flag_words(given)]


def _vllm_flags(load: Load, inputs: Lengths, outputs: Lengths) -> dict[str, Any]:
    """vLLM draws from floor(L(1 - r)) to ceil(L(1 + r)), so L is the middle of the bounds."""

    def middle_and_ratio(low: int, high: int) -> tuple[int, float]:
        middle, reach = (low + high) // 2, (high - low) // 2
        return middle, round(max(reach - 0.5, 0) / middle, 8)

    (input_length, input_ratio), (output_length, output_ratio) = (
        middle_and_ratio(*inputs),
        middle_and_ratio(*outputs),
    )
    ratio = input_ratio if input_ratio == output_ratio else {"input": input_ratio, "output": output_ratio}
    return {
        "backend": "openai-chat" if load.settings.templated else "openai",
        "endpoint": "/v1/chat/completions" if load.settings.templated else "/v1/completions",
        "dataset-name": "random",
        "random-input-len": input_length,
        "random-output-len": output_length,
        "random-range-ratio": ratio,
        "num-warmups": load.warmup_requests,
        "burstiness": "inf" if load.request_rate and load.settings.arrival == "even" else None,
        "temperature": 0,
        "ignore-eos": True,
        "percentile-metrics": "ttft,tpot,itl,e2el",
        "metric-percentiles": "90,99,99.9",
        "goodput": [
            f"{name.removesuffix('_ms')}:{limit:g}" for name, limit in sorted(load.settings.goodput.items())
        ]
        or None,
    }


def _sglang_flags(load: Load, inputs: Lengths, outputs: Lengths) -> dict[str, Any]:
    """SGLang draws from int(rL) to L, with one r for both lengths."""
    ratio = min(1, max((low + 0.5) / high for low, high in (inputs, outputs)))
    ids = load.settings.prompt_format == "ids"
    return {
        "backend": "sglang" if ids else "sglang-oai-chat" if load.settings.templated else "sglang-oai",
        "dataset-name": "random-ids",  # `random` downloads ShareGPT
        "tokenize-prompt": ids,
        "random-input-len": inputs[1],
        "random-output-len": outputs[1],
        "random-range-ratio": round(ratio, 8),
        "warmup-requests": load.warmup_requests,
        "disable-ignore-eos": not load.settings.ignore_eos,
    }


def _request_table(reported: dict[str, Any]) -> pa.Table:
    """SGLang's client gives no start times, and no latency but the sum of its gaps."""
    names = ("errors", "input_lens", "output_lens", "ttfts", "itls", "latencies", "start_times")
    origin = min(filter(None, reported.get("start_times", [])), default=0)
    records = []
    for index, details in enumerate(zip_longest(*(reported.get(name, []) for name in names))):
        error, inputs, outputs, ttft, gaps, latency, start = details
        record = {"index": index, "start_s": start - origin if start else None}
        if error or not outputs:
            record |= {"status": "client_error", "error": (error or "No tokens came.").strip()[-500:]}
        else:
            record |= {
                "status": "ok",
                "input_tokens": inputs,
                "output_tokens": outputs,
                "token_source": "client",
            }
            record |= {"ttft_ms": ttft * 1000, "e2el_ms": (latency or ttft + sum(gaps)) * 1000}
            record["itl_ms"] = [gap * 1000 for gap in gaps]
        records.append(record)
    return pa.Table.from_pylist(records, REQUESTS)


def _metrics(reported: dict[str, Any], requests: pa.Table, gpus: int | None) -> dict[str, Any]:
    """The client's own metrics, under our names."""
    failures = Counter(status for status in requests["status"].to_pylist() if status != "ok")
    metrics: dict[str, Any] = {"failed": failures.total(), "failures": dict(failures), "over_context": 0}
    metrics["completed"] = len(requests) - failures.total()
    if not metrics["completed"]:
        return metrics
    renamed = {name.replace("e2e_latency", "e2el"): value for name, value in reported.items()}
    kept = ("duration", "total_input_tokens", "total_output_tokens", "request_goodput")
    metrics |= {
        name: renamed.get(name) for name in (*kept, *(name for name in METRIC_NAMES if name.endswith("_ms")))
    }
    if not any(requests["itl_ms"].to_pylist()):  # both clients report 0 for what they could not measure
        metrics |= {name: None for name in metrics if name.endswith(("_tpot_ms", "_itl_ms"))}
    if metrics["median_tpot_ms"]:
        metrics["output_throughput_per_user"] = 1000 / metrics["median_tpot_ms"]
    return (
        metrics
        | throughputs(metrics, gpus)
        | {"token_source": "client", "mean_concurrency": reported.get("concurrency")}
        | {"thin_percentiles": [name for name in _thin_percentiles(requests) if metrics.get(name)]}
    )


def _thin_percentiles(requests: pa.Table) -> list[str]:
    gaps = [each for each in requests["itl_ms"].to_pylist() if each is not None]
    counts = dict.fromkeys(("ttft", "tpot", "e2el"), len(gaps)) | {"itl": sum(map(len, gaps))}
    return thin_percentiles(counts)


def client_runner(installed: Installed, like: Launch, environ: Mapping[str, str]) -> RunInRuntime:
    """Runs a program inside the engine's runtime."""
    environ = {name: value for name, value in environ.items() if name not in _KEY_VARIABLES} | _NO_PROXY

    def run(
        argv: Sequence[str], env: Mapping[str, str], folders: Sequence[str], patience_s: float
    ) -> list[str]:
        name = f"{like.name}-load-{uuid.uuid4().hex[:8]}"
        launch = replace(like, name=name, argv=argv, env=env, folders=(*like.folders, *folders))
        command = installed.command(launch, environ)
        with Process(command, stop_s=2, cpus=like.cpus) as process:
            heard = time.monotonic()
            while (status := process.exit_status(wait_s=0.2)) is None:
                if process.new_log():
                    heard = time.monotonic()
                elif time.monotonic() - heard > patience_s:
                    raise Failure(Status.STALLED, f"{argv[0]} showed no progress for {patience_s:g} s.")
            if status:
                raise Failure(Status.CLIENT_DIED, f"{argv[0]} exited with status {status}: {process.cause()}")
        return list(command.shown)

    return run
