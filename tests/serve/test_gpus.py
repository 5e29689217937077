"""There is no GPU to test on, so NVML alone is replaced."""

import itertools
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest

from sweep import gpus
from sweep.engines import get_engine
from sweep.errors import Failure
from sweep.serve.claim import Claim
from sweep.serve.node import Slot
from sweep.serve.telemetry import GpuWindow, counter_figures, read_counters

METRICS = Path(__file__).parents[1] / "data" / "metrics"


@pytest.fixture
def nvml(monkeypatch):
    library = SimpleNamespace(
        NVMLError=OSError,
        nvmlDeviceGetHandleByUUID=lambda name: name,
        nvmlDeviceGetUUID=lambda handle: handle,
        nvmlDeviceGetComputeRunningProcesses=lambda handle: [],
        nvmlDeviceGetMemoryInfo=lambda handle: SimpleNamespace(used=1e9, total=80e9),
        nvmlDeviceGetCurrentClocksEventReasons=lambda handle: 0x1,  # idle, which is no throttling
    )
    monkeypatch.setattr(gpus, "pynvml", library)
    monkeypatch.setattr(gpus, "has_nvml", lambda: True)
    return library


def real_slot():
    return Slot("node", gpu_ids=(f"GPU-{uuid.uuid4()}",))


def test_R11_someone_elses_process_is_waited_for_and_then_named(nvml):
    nvml.nvmlDeviceGetComputeRunningProcesses = lambda handle: [SimpleNamespace(pid=4242)]
    with pytest.raises(Failure, match="process 4242") as raised:
        Claim(real_slot(), wait_s=0.2)
    assert raised.value.status == "gpu_busy"


def test_R11_memory_of_a_process_that_nvml_does_not_list_has_to_drain(nvml):
    readings = [70e9, 70e9, 1e9]
    nvml.nvmlDeviceGetMemoryInfo = lambda handle: SimpleNamespace(used=readings.pop(0), total=80e9)
    Claim(real_slot(), wait_s=30).close()
    assert not readings


def test_energy_is_summed_over_the_gpus_and_the_window(nvml):
    millijoules = itertools.chain([1_000, 5_000], [201_000, 105_000])
    nvml.nvmlDeviceGetTotalEnergyConsumption = lambda handle: next(millijoules)
    with GpuWindow(["GPU-a", "GPU-b"]) as window:
        time.sleep(0.6)
    figures = window.figures(output_tokens=100)
    assert (figures["energy_j"], figures["energy_per_output_token_j"]) == (300, 3)
    assert (figures["peak_gpu_memory_gb"], figures["throttled_fraction"]) == (1, 0)
    assert 0 < figures["mean_power_w"] <= 500


def test_a_card_with_no_energy_counter_gives_no_energy(nvml):
    def unsupported(handle):
        raise OSError

    nvml.nvmlDeviceGetTotalEnergyConsumption = unsupported
    with GpuWindow(["GPU-a"]) as window:
        time.sleep(0.6)
    assert set(window.figures(100)) == {"peak_gpu_memory_gb", "throttled_fraction"}


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ("vllm", {"server_output_tokens": 320, "acceptance_length": 1 + 32 / 24, "preemptions": 0}),
        (
            "sglang",
            {"server_output_tokens": 178, "prefix_cache_hit_tokens": 54, "prefix_cache_hit_rate": 54 / 102},
        ),
    ],
)
def test_recorded_engine_counters(engine, expected):
    after = read_counters((METRICS / f"{engine}.txt").read_text(), get_engine(engine).counters)
    figures = counter_figures({"output_tokens": 0}, after)
    assert figures.items() >= expected.items()
    assert ("acceptance_length" in figures) == (engine == "vllm")
    assert counter_figures({}, {}) == {}
