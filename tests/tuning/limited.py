"""Simulated servers whose batch and KV cache limit the load that they carry. Nothing here is measured.

Each is planned as a user's would be, from a config.json and real flags. Its true cache follows a rule of its
own, which the planner's prediction misses by some GB. The tuner was developed on `development()`, and judged
once on edition 1 of `held_out`. That counts as seen, so a change to the method has to be judged on another.
"""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, product
from math import exp, hypot, log2
from pathlib import Path
from tempfile import TemporaryDirectory

from sweep.plan.plan import make_plan
from tests.tuning.landscapes import Landscape, hard

_GPU_BYTES, _BANDWIDTH, _FLOPS = 79.2 * 2**30, 2.6e12, 5.5e14
_CONTEXT, _VOCABULARY, _HEAD = 8192, 128_000, 128
_SHAPES = [(32, 4096, 14336), (40, 5120, 17408), (64, 5120, 25600), (80, 8192, 28672)]


@dataclass(frozen=True)
class Model:
    layers: int
    hidden: int
    intermediate: int
    kv_heads: int

    @property
    def parameters(self):
        attention = 2 * self.hidden * (self.hidden + self.kv_heads * _HEAD)
        return self.layers * (attention + 3 * self.hidden * self.intermediate) + 2 * _VOCABULARY * self.hidden

    def token_bytes(self, dtype):
        return 2 * self.layers * self.kv_heads * _HEAD * (2 if dtype == "auto" else 1)

    @property
    def config(self):
        return {
            "model_type": "llama",
            "torch_dtype": "bfloat16",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.hidden // _HEAD,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": _VOCABULARY,
            "max_position_embeddings": _CONTEXT,
        }


@dataclass(frozen=True)
class Traffic:
    isl: int
    osl: int
    loads: tuple[int, ...]

    @property
    def held(self):
        return self.isl + self.osl / 2


@dataclass(frozen=True)
class LimitedLandscape(Landscape):
    """The first of its `axes` is the grid's row. `truth` is that of the best load within the limit."""

    engine: str
    model: Model
    traffic: Traffic
    limits: dict
    serve: Callable  # (users, *combination) -> (throughput for each GPU, its other columns), or None

    @property
    def boots(self):
        return len(self.truth) // 10

    @cached_property
    def plan(self):
        (_, widths), *flags = self.axes.items()
        load = f"isl:{self.traffic.isl},osl:{self.traffic.osl},concurrency:{list(self.traffic.loads)}"
        words = [f"+grid.tp{tp}={{tp:{tp},{load}}}" for tp in widths]
        words += [f"+axes.args.{flag}={list(values)}" for flag, values in flags]
        words += [f"limits.{metric}={limit}" for metric, limit in self.limits.items()]
        with TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(self.model.config))
            Path(folder, "exp").mkdir()
            Path(folder, "model").mkdir()
            Path(folder, "model/made_up.yaml").write_text(f"checkpoint: {folder}\nprecision: bf16\n")
            Path(folder, "exp/limited.yaml").write_text("model: made_up\nhardware: h100\n")
            words = ["+exp=limited", f"engine={self.engine}", "tune.boots=5", *words]
            return make_plan([word.replace(" ", "").replace("'", "") for word in words], Path(folder))

    def words_of(self, server):
        return (str(server.gpus), *(value for _, value in server.axes))

    def row(self, combination, point, rng):
        if not (served := self.serve(point.load.concurrency, *combination)):
            return {"status": "boot_failed"}
        luck = exp(rng.gauss(0, self.noise))
        latencies = {name: ms / luck for name, ms in served[1].items() if name.endswith("_ms")}
        return served[1] | latencies | {"output_throughput": served[0] * combination[0] * luck}


def development(size=24):
    kinds = (_vllm, _vllm_within_a_limit)
    return [each for kind in kinds for each in hard(map(kind, count()), size // 2)]


def held_out(edition, size=30):
    """A third of these are of a kind that `development` lacks."""
    kinds = (_vllm, _vllm_within_a_limit, _sglang)
    seeds = [count(100_000 * edition + 30_000 * place) for place in range(3)]
    return [each for kind, own in zip(kinds, seeds, strict=True) for each in hard(map(kind, own), size // 3)]


def _setting(rng):
    model = Model(*rng.choice(_SHAPES), kv_heads=8)
    isl, osl = rng.choice([(1024, 256), (1024, 1024), (2048, 512), (4096, 512), (4096, 2048)])
    users = rng.choice([128, 192, 256, 384, 512])
    narrowest = next(tp for tp in (1, 2, 4) if 2 * model.parameters / tp < 0.85 * _GPU_BYTES)
    return model, Traffic(isl, osl, (users // 4, users // 2, users)), [narrowest << n for n in range(3)]


def _landscape(name, engine, axes, model, traffic, serve, rng):
    truth = {
        each: max((one[0] for users in traffic.loads if (one := serve(users, *each))), default=None)
        for each in product(*axes.values())
    }
    return LimitedLandscape(name, axes, truth, rng.uniform(0.005, 0.015), engine, model, traffic, {}, serve)


def _vllm(seed):
    """A step reads the weights and the cache, or is bound by compute. A full cache also preempts."""
    rng = random.Random(f"vllm {seed}")
    model, traffic, widths = _setting(rng)
    last = rng.choice(["max-num-batched-tokens", "attention-backend"])
    choices = {
        "max-num-batched-tokens": [2048, 8192, 16384],
        "attention-backend": ["FLASH", "INFER", "TRITON"],
    }
    axes = {
        "tp": widths,
        "max-num-seqs": rng.choice([[32, 64, 128, 256], [64, 128, 256, 512], [32, 128, 512]]),
        "gpu-memory-utilization": rng.choice([[0.8, 0.9, 0.96], [0.85, 0.95]]),
        "kv-cache-dtype": ["auto", "fp8"],
        last: choices[last],
    }
    kernel = {pair: rng.uniform(1, 1.4) for pair in product(axes[last], axes["kv-cache-dtype"])}
    unplanned, talk, preempting = rng.uniform(0, 5e9), rng.uniform(0.03, 0.2), rng.uniform(0.8, 0.97)
    graphs, launch, small_chunks = rng.uniform(4e6, 3e7), rng.uniform(0.5e-3, 2e-3), rng.uniform(100, 700)
    clash = rng.choice([*kernel, None, None])

    def serve(users, tp, seqs, share, dtype, value):
        chunk = value if last == "max-num-batched-tokens" else 8192
        free = share * _GPU_BYTES - 2 * model.parameters / tp - unplanned - 16 * chunk * model.hidden
        tokens = free * tp / model.token_bytes(dtype)
        is_clash = last == "attention-backend" and (value, dtype) == clash
        if tokens < _CONTEXT or graphs * seqs + 1e5 * chunk > (1 - share) * _GPU_BYTES or is_clash:
            return None
        batch = min(users, seqs, tokens / traffic.held)
        slowness = kernel[value if last == "attention-backend" else 8192, dtype]
        reading = batch * traffic.held * model.token_bytes(dtype) / _BANDWIDTH * slowness
        prompts = batch * traffic.isl / traffic.osl * (1 + small_chunks / chunk)
        matrices = 2 * model.parameters * (hypot(1 / _BANDWIDTH, batch / _FLOPS) + prompts / _FLOPS)
        step = (matrices + reading) / tp * (1 + talk * log2(tp)) + launch
        step /= preempting if batch < min(users, seqs) else 1
        prompt = 2 * model.parameters * traffic.isl / _FLOPS / tp
        ttft = prompt + step * (2 + traffic.osl * (users / batch - 1))
        latencies = {"median_tpot_ms": 1000 * step, "median_ttft_ms": 1000 * ttft}
        return batch / step / tp, latencies | {"queued_for_kv": batch < min(users, seqs)}

    return _landscape(f"vllm {seed}", "vllm", axes, model, traffic, serve, rng)


def _vllm_within_a_limit(seed):
    """A limit on TPOT rules out the fastest recipe's best load. In half of them, one on TTFT bars a queue."""
    free, rng = _vllm(seed + 10_000), random.Random(f"limit {seed}")
    loads, booting = free.traffic.loads, [each for each, value in free.truth.items() if value]
    if not booting:
        return free
    _, fastest = free.serve(loads[-1], *max(booting, key=free.truth.get))
    limits = {"median_tpot_ms": round(fastest["median_tpot_ms"] * rng.uniform(0.4, 0.9), 1)}
    limits |= {"median_ttft_ms": 2000} if rng.random() < 0.5 else {}

    def score(combination):
        served = (free.serve(users, *combination) for users in loads)
        within = (speed for speed, ms in served if all(ms[name] <= limits[name] for name in limits))
        return max(within, default=0)

    truth = free.truth | {each: score(each) for each in booting}
    return replace(free, name=f"limit {seed}", truth=truth, limits=limits)


def _sglang(seed):
    """Speculation pays only in small batches, the CPU can hold a step back, and prompts need free memory."""
    rng = random.Random(f"sglang {seed}")
    model, traffic, widths = _setting(rng)
    axes = {
        "tp": widths[:2],
        "max-running-requests": rng.choice([[24, 48, 96, 256], [64, 160, 512]]),
        "mem-fraction-static": [0.75, 0.85, 0.92],
        "chunked-prefill-size": rng.choice([[2048, 8192], [2048, 8192, 32768]]),
        "speculative-num-steps": [0, 2],
        "kv-cache-dtype": ["auto", "fp8_e4m3"],
    }
    unplanned, talk, acceptance = rng.uniform(0, 4e9), rng.uniform(0.05, 0.25), rng.uniform(0.4, 0.8)
    host, activations, unpacking = rng.uniform(2e-5, 1.2e-4), rng.uniform(40, 160), rng.uniform(1, 1.9)
    reserve, overhead = rng.uniform(0.6, 1), rng.uniform(200, 900)

    def serve(users, tp, running, share, chunk, drafts, dtype):
        free = share * _GPU_BYTES - 2 * model.parameters / tp * (1.03 if drafts else 1) - unplanned
        tokens = free * tp / model.token_bytes(dtype)
        needed = activations * chunk * model.hidden + 6e6 * running * (1 + drafts)
        if tokens < _CONTEXT or needed > (1 - share) * _GPU_BYTES:
            return None
        batch = min(users, running, tokens / (traffic.isl + reserve * traffic.osl))
        made = sum(acceptance**place for place in range(drafts + 1))
        reading = batch * traffic.held * model.token_bytes(dtype) * (1 if dtype == "auto" else unpacking)
        matrices = 2 * model.parameters * max(1 / _BANDWIDTH, batch * (1 + drafts) / _FLOPS)
        spread = (1 + talk * log2(tp)) / tp
        step = max((matrices + reading / _BANDWIDTH) * spread + 1e-3 * drafts, host * batch) / made
        prompt = 2 * model.parameters * traffic.isl * (1 + overhead / chunk) / _FLOPS * spread
        step += batch * prompt / traffic.osl
        return batch / step / tp, {"queued_for_kv": batch < min(users, running)}

    return _landscape(f"sglang {seed}", "sglang", axes, model, traffic, serve, rng)
