"""Writes synthetic traces in the format of PyTorch's profiler. Their times are made up, not a GPU's."""

import gzip
import json
from dataclasses import dataclass
from itertools import count

FLASH = (
    "void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<cutlass::gemm::X> > >()"
)
TRITON_ATTENTION = "kernel_unified_attention"
GEMM, EXPERTS = "nvjet_tst_64x8_64x16_4x1_v_bz_TNT", "fused_moe_kernel"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
NORM, SAMPLE = "triton_red_fused__to_copy_add_mean_mul_pow_rsqrt_0", "_gumbel_sample_kernel"
LAYER = {NORM: 10, GEMM: 200, FLASH: 100, EXPERTS: 290}  # in microseconds, as are all the times here
GAP_US, SAMPLE_US, GRAPH_LAUNCH_US, ORIGIN = 1, 100, 50, 1_365_627_912_000


@dataclass(frozen=True)
class Step:
    requests: int = 8
    prompt_tokens: int = 0
    scale: float = 1  # of its kernels' times
    wait_us: float = 0  # before the scheduler begins on it

    def annotation(self, engine):
        if engine == "vllm":
            prefill = f"{int(self.prompt_tokens > 0)}({self.prompt_tokens})"
            return f"execute_context_{prefill}_generation_{self.requests}({self.requests})"
        if self.prompt_tokens:
            return f"step[EXTEND bs=1 toks={self.prompt_tokens}]"
        return f"step[DECODE bs={self.requests}]"


def event(category, name, start, duration, thread=1, **args):
    on_gpu = category in ("kernel", "gpu_memcpy", "gpu_user_annotation")
    place = {"pid": 0 if on_gpu else 4321, "tid": thread, "ts": ORIGIN + start, "dur": duration}
    return {"ph": "X", "cat": category, "name": name, **place, "args": args}


def events(
    steps=(Step(),) * 12,
    *,
    engine="vllm",
    layer=LAYER,
    layers=10,
    beside=None,
    overlap=True,
    launch_us=None,
    scheduler_us=500,
    python_calls=3,
):
    """Runs a CPU and a GPU against each other.

    With `overlap` the CPU is a step ahead. With `launch_us` each kernel is launched alone, in no graph.
    `beside` maps a kernel to the name and time of another, which starts with it on a second stream.
    """
    cpu, gpu, finished, ids = 0, 0, [0, 0], count(1)

    def launch(name, duration):
        nonlocal cpu
        correlation = next(ids)
        cpu += duration
        return correlation, event("cuda_runtime", name, cpu - duration, duration, correlation=correlation)

    def run(name, duration, correlation):
        nonlocal gpu
        start = max(gpu + GAP_US, cpu)
        gpu = start + duration
        yield event("kernel", name, start, duration, 7, stream=7, correlation=correlation, grid=[132, 1, 1])
        yield {
            "ph": "f",
            "id": correlation,
            "pid": 0,
            "tid": 7,
            "ts": ORIGIN + start,
            "cat": "ac2g",
            "name": "ac2g",
        }
        if name in (beside or {}):
            other, its_duration = beside[name]
            gpu = max(gpu, start + its_duration)
            yield event("kernel", other, start, its_duration, 9, stream=9, correlation=correlation)

    yield {
        "name": "process_name",
        "ph": "M",
        "ts": ORIGIN,
        "pid": "Spans",
        "tid": "",
        "args": {"name": "synthetic"},
    }
    for step in steps:
        cpu = max(cpu, finished[-2 if overlap else -1]) + step.wait_us
        if engine == "sglang" and step.prompt_tokens:  # it fills its page tables before it annotates the step
            correlation, call = launch("cuLaunchKernelEx", 5)
            yield from (call | {"cat": "cuda_driver"}, *run("write_req_to_token_pool_triton", 2, correlation))
        cpu += scheduler_us
        began, began_on_gpu = cpu, gpu
        if not launch_us:
            correlation, call = launch("cudaGraphLaunch", GRAPH_LAUNCH_US)
            yield call
        for name, duration in list(layer.items()) * layers:
            if launch_us:
                correlation, call = launch("cudaLaunchKernel", launch_us)
                yield call
            yield from run(name, duration * step.scale, correlation)
        yield event("user_annotation", step.annotation(engine), began, cpu - began)
        yield event("gpu_user_annotation", step.annotation(engine), began_on_gpu, gpu - began_on_gpu, 7)
        correlation, call = launch("cudaLaunchKernel", 5)
        yield from (call, *run(SAMPLE, SAMPLE_US, correlation))
        finished.append(gpu)
        for _ in range(python_calls):  # a name may hold what looks like the end of an event
            yield event("python_function", "<lambda> of [{}, {}]", began, 1, **{"Python id": next(ids)})


def write(path, found):
    path.parent.mkdir(parents=True, exist_ok=True)
    with gzip.open(path, "wt", compresslevel=1) if path.suffix == ".gz" else path.open("w") as file:
        file.write('{\n  "schemaVersion": 1,\n  "traceEvents": [')
        for number, each in enumerate(found):
            file.write(f"{',' * bool(number)}\n  {json.dumps(each)}")
        file.write('\n  ],\n  "deviceProperties": [{"name": "synthetic"}, {"name": "synthetic"}]\n}')
    return path


def trace(folder, *steps, rank=0, **settings):
    """Writes one rank's trace under the name that its engine would give it, and returns the folder."""
    name = f"dp0_pp0_tp{rank}_dcp0_ep0_rank{rank}.1779465152501859808.pt.trace.json.gz"
    if settings.get("engine") == "sglang":
        name = f"1779468013.9753807-TP-{rank}.trace.json.gz"
    write(folder / name, events(*steps, **settings))
    return folder
