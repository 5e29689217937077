"""Simulated landscapes: the true throughput of every combination of some flags. Nothing here is measured.

The tuner was developed on `development()` and on editions 1 to 7 of `held_out`, and judged on 8 and 9.
All of those count as seen, so a change to the method has to be judged on a later one.
"""

import random
from dataclasses import dataclass
from functools import cache
from itertools import count, islice, product
from math import comb, exp, log, log2

from sweep.plan.plan import make_plan

CLOSE_ENOUGH = 0.97


@dataclass(frozen=True)
class Landscape:
    name: str
    axes: dict  # flag -> its values
    truth: dict  # combination -> throughput for each GPU, or None if it cannot boot
    noise: float  # the standard deviation between boots, relative

    @property
    def boots(self):
        return len(self.truth) // 5

    @property
    def good(self):
        best = max(filter(None, self.truth.values()))
        return {each for each, value in self.truth.items() if (value or 0) >= CLOSE_ENOUGH * best}

    @property
    def random_success(self):
        """The exact chance for a random search that has no noise and spends no boot on confirming."""
        size = len(self.truth)
        return 1 - comb(size - len(self.good), self.boots) / comb(size, self.boots)

    def measure(self, combination, rng):
        return (value := self.truth[combination]) and value * exp(rng.gauss(0, self.noise))

    @property
    def plan(self):
        axes = (f"+axes.args.x-{flag}=[{','.join(map(str, own))}]" for flag, own in self.axes.items())
        return _plan_over(*axes)

    def words_of(self, server):
        return tuple(value for _, value in server.axes)

    def row(self, combination, point, rng):
        speed = self.measure(combination, rng)
        return {"output_throughput": speed} if speed else {"status": "boot_failed"}


@cache
def _plan_over(*axes):
    return make_plan(["+exp=quickstart", "hardware=cpu", "concurrency=1", "tune.boots=5", *axes])


def development(size=24):
    return hard(((_roofline if seed % 2 else _effects)(seed) for seed in count()), size)


def held_out(edition, size=9):
    """A third of these are of a kind that `development` lacks."""
    kinds = (_roofline, _effects, _bottleneck)
    seeds = [count(1000 * edition + 300 * place) for place in range(3)]
    return [each for kind, own in zip(kinds, seeds, strict=True) for each in hard(map(kind, own), size // 3)]


def hard(landscapes, size):
    def qualifies(each):
        broken = sum(value is None for value in each.truth.values()) / len(each.truth)
        return (
            len(each.truth) >= 80
            and 0.08 <= broken <= 0.35
            and any(each.truth.values())
            and each.random_success < 0.5
        )

    return list(islice(filter(qualifies, landscapes), size))


def _landscape(name, axes, throughput, rng):
    truth = {values: throughput(*values) for values in product(*axes.values())}
    return Landscape(name, axes, truth, noise=rng.uniform(0.005, 0.015))


def _roofline(seed):
    """A decode step reads the weights and the cache, or is bound by compute. Speculation trades the two."""
    rng = random.Random(seed)
    axes = {
        "tp": [2, 4, 8],
        "max-num-seqs": [64, 128, 256, 512][: rng.choice([3, 4])],
        "speculative-tokens": [0, 1, 3],
        "kv-cache-dtype": ["auto", "fp8"],
        "attention-backend": ["flash", "flashinfer", "triton"][: rng.choice([2, 3])],
    }
    weights, cache, compute = rng.uniform(90, 140), rng.uniform(0.3, 1.2), rng.uniform(0.04, 0.16)
    acceptance, talk = rng.uniform(0.45, 0.8), rng.uniform(0.03, 0.2)
    kernel = {pair: rng.uniform(1, 1.4) for pair in product(axes["attention-backend"], ["auto", "fp8"])}

    def throughput(tp, seqs, drafts, dtype, backend):
        room = 76 * tp - weights - 0.03 * seqs * (1 + drafts)
        if room < 10 or (backend, dtype, drafts) == ("flash", "fp8", 3):
            return None
        size = cache / (2 if dtype == "fp8" else 1)
        batch = min(seqs, room / size)
        reading, computing = weights / 3, compute * batch * (1 + drafts) * 2
        step = (reading**2 + computing**2) ** 0.5 + batch * size / 3 * kernel[backend, dtype]
        step = step / tp * (1 + talk * log2(tp)) + 0.5 * drafts + 1
        tokens = sum(acceptance**place for place in range(drafts + 1))
        return 1000 * batch * tokens / step / tp * (0.93 if batch < seqs else 1)

    return _landscape(f"roofline {seed}", axes, throughput, rng)


def _effects(seed):
    """Each flag rises, peaks or has unordered values. Three pairs interact, and two flags share memory."""
    rng = random.Random(seed)
    sizes = rng.choice([(4, 4, 3, 2), (4, 3, 3, 3), (5, 4, 3, 2), (4, 3, 2, 2, 2), (4, 3, 3, 2, 2)])
    axes = {
        f"flag-{axis}": [16 << level for level in range(size)] if axis < 2 else list("abc"[:size])
        for axis, size in enumerate(sizes)
    }
    effects = []
    for axis, size in enumerate(sizes):
        height, peak = exp(rng.uniform(log(0.03), log(0.4))), rng.uniform(0.3, 1.2)
        curve = [-2 * (level / (size - 1) - peak) ** 2 for level in range(size)]
        effects.append([height * (each if axis < 2 else rng.random()) for each in curve])
    pairs = [(rng.sample(range(len(sizes)), 2), rng.gauss(0, 0.06)) for _ in range(3)]
    memory, clash = rng.uniform(1.3, 1.8), (rng.randrange(sizes[2]), rng.randrange(sizes[3]))

    def throughput(*values):
        levels = [own.index(value) for own, value in zip(axes.values(), values, strict=True)]
        place = [level / (size - 1) for level, size in zip(levels, sizes, strict=True)]
        if place[0] + place[1] > memory or (seed % 4 == 0 and tuple(levels[2:4]) == clash):
            return None
        alone = sum(own[level] for own, level in zip(effects, levels, strict=True))
        return 1000 * exp(alone + sum(weight * place[a] * place[b] for (a, b), weight in pairs))

    return _landscape(f"effects {seed}", axes, throughput, rng)


def _bottleneck(seed):
    """Prefill and decode share the GPU, and the scheduler on the CPU can hold both back."""
    rng = random.Random(seed)
    axes = {
        "chunked-prefill-size": [2048, 4096, 8192, 16384],
        "mem-fraction": [0.8, 0.87, 0.94],
        "moe-backend": ["triton", "cutlass", "deepgemm"],
        "stream-interval": [1, 10],
        "overlap": ["on", "off"],
    }
    overhead, floor, host = rng.uniform(600, 2500), rng.uniform(0.5, 0.7), rng.uniform(0.6, 1.1)
    kernels = {name: (rng.uniform(1, 1.35), rng.uniform(1, 1.35)) for name in axes["moe-backend"]}
    share, activations = rng.uniform(0.3, 0.6), rng.uniform(0.7e-5, 1.4e-5)

    def throughput(chunk, fraction, backend, interval, overlap):
        if fraction + chunk * activations + 0.02 * (backend == "deepgemm") > 1.02:
            return None
        prefill = share * (1 + overhead / chunk) * kernels[backend][0]
        decode = (1 - share) * (0.5 + 0.5 * (0.94 - floor) / (fraction - floor)) * kernels[backend][1]
        gpu, cpu = prefill + decode, host * (0.15 + 0.35 / interval)
        return 1000 / (max(1.02 * gpu, 3 * cpu) if overlap == "on" else gpu + cpu / 2)

    return _landscape(f"bottleneck {seed}", axes, throughput, rng)
