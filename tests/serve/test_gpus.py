"""CI has no GPU, so NVML's functions are replaced. Its constants and errors are the real ones."""

import itertools
import time
import uuid
from types import SimpleNamespace

import pynvml
import pytest

from sweep.core.errors import Failure, Status
from sweep.core.target import Target
from sweep.engines.vllm import AUTO_NUMA_BIND
from sweep.measure.measurer import Measurer
from sweep.model import Point, Runtime, Server, Timeouts
from sweep.node import gpus
from sweep.node.facts import Slot
from sweep.node.gpus import GpuErrors, gpu_limits
from sweep.plan.plan import make_plan
from sweep.runtimes.base import Launch
from sweep.runtimes.staging import Staged
from sweep.serve.claim import Claim
from sweep.serve.deployment import Front
from sweep.serve.running_part import server_cpus
from sweep.serve.telemetry import GpuWindow
from tests.load.loads import random_load
from tests.load.server import Server as LoadServer
from tests.load.server import healthy


def unsupported(*args):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.fixture
def nvml(monkeypatch):
    """Replaces functions by name, and refuses a name that pynvml lacks. All others are not supported."""

    def answer(**functions):
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", function)

    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", unsupported)
    monkeypatch.setattr(gpus, "has_nvml", lambda: True)
    answer(
        DeviceGetHandleByUUID=lambda name: name,
        DeviceGetUUID=lambda handle: handle,
        DeviceGetComputeRunningProcesses=lambda handle: [],
        DeviceGetMemoryInfo=lambda handle: SimpleNamespace(used=1e9, total=80e9),
        DeviceGetCurrentClocksEventReasons=lambda handle: 0x1,  # idle, which is no throttling
    )
    return answer


def real_slot():
    return Slot("node", gpu_ids=(f"GPU-{uuid.uuid4()}",))


def test_someone_elses_process_is_waited_for_and_then_named(nvml):
    nvml(DeviceGetComputeRunningProcesses=lambda handle: [SimpleNamespace(pid=4242)])
    with pytest.raises(Failure, match="process 4242") as raised:
        Claim(real_slot(), wait_s=0.2)
    assert raised.value.status == "gpu_busy"


def test_memory_of_a_process_that_nvml_does_not_list_has_to_drain(nvml):
    readings = [70e9, 70e9, 1e9]
    nvml(DeviceGetMemoryInfo=lambda handle: SimpleNamespace(used=readings.pop(0), total=80e9))
    Claim(real_slot(), wait_s=30).close()
    assert not readings


@pytest.mark.parametrize("daemon", ["nvidia-cuda-mps-server", "/usr/bin/nv-hostengine"])
def test_a_gpu_that_only_a_daemon_holds_is_free(nvml, daemon):
    nvml(
        DeviceGetComputeRunningProcesses=lambda handle: [SimpleNamespace(pid=7, usedGpuMemory=14e9)],
        DeviceGetMemoryInfo=lambda handle: SimpleNamespace(used=15e9, total=80e9),
        SystemGetProcessName={7: daemon, 8: "/usr/bin/python3"}.get,
    )
    Claim(real_slot(), wait_s=0).close()
    nvml(DeviceGetMPSComputeRunningProcesses=lambda handle: [SimpleNamespace(pid=8)])
    with pytest.raises(Failure, match=r"process 8 \(python3\)"):
        Claim(real_slot(), wait_s=0)


def test_files_cached_in_a_gpus_coherent_memory_do_not_make_it_busy(nvml, tmp_path, monkeypatch):
    (tmp_path / "node2").mkdir()
    (tmp_path / "node2/meminfo").write_text(
        "Node 2 Active(anon):          0 kB\nNode 2 Active(file):   20000000 kB\n"
        "Node 2 Inactive(file): 80000000 kB\nNode 2 FilePages:     100000000 kB\n"
    )
    monkeypatch.setattr(gpus, "NUMA_NODES", tmp_path)
    memory = SimpleNamespace(used=103e9, total=198e9)
    nvml(DeviceGetNumaNodeId=lambda handle: 2, DeviceGetMemoryInfo=lambda handle: memory)
    Claim(real_slot(), wait_s=0).close()
    memory.used = 162.4e9
    with pytest.raises(Failure, match="60 GB in use"):
        Claim(real_slot(), wait_s=0)


def test_each_gpus_limits_are_listed_and_a_lowered_application_clock_counts(nvml):
    def application_clock(handle, clock, which):
        lowered = (handle, clock, which) == (
            "GPU-b",
            pynvml.NVML_CLOCK_SM,
            pynvml.NVML_CLOCK_ID_APP_CLOCK_TARGET,
        )
        return 900 if lowered else 1095

    assert set(gpu_limits(["GPU-a"]).values()) == set(gpu_limits([]).values()) == {None}
    nvml(
        DeviceGetEnforcedPowerLimit={"GPU-a": 700_000, "GPU-b": 450_500}.get,
        DeviceGetMaxClockInfo=lambda handle, clock: 1980 if clock == pynvml.NVML_CLOCK_SM else 2619,
        DeviceGetClock=application_clock,
    )
    assert gpu_limits(["GPU-a", "GPU-b"]) == {
        "gpu_power_limit_w": [700, 450.5],
        "gpu_sm_clock_limit_mhz": [1980, 900],
        "gpu_memory_clock_limit_mhz": [2619, 2619],
    }


@pytest.fixture
def faults(nvml):
    """The Xids that are waiting to be read, and each GPU's corrected and uncorrected ECC counts."""
    state = SimpleNamespace(xids=[], ecc={"GPU-a": [5, 0], "GPU-b": [0, 0]})

    def wait(events, timeout_ms):
        if not state.xids:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
        return pynvml.c_nvmlEventData_t(eventData=state.xids.pop(0))

    nvml(
        EventSetCreate=object,
        DeviceRegisterEvents=lambda handle, kinds, events: None,
        EventSetWait_v2=wait,
        DeviceGetTotalEccErrors=lambda handle, kind, counter: state.ecc[handle][kind],
    )
    return state


def test_a_points_gpu_errors_are_kept_when_the_server_dies(faults):
    with pytest.raises(Failure), GpuErrors(["GPU-a", "GPU-b"]) as errors:
        faults.xids += [48, 94, 94]
        faults.ecc = {"GPU-a": [7, 0], "GPU-b": [0, 1]}
        raise Failure(Status("server_died"), "It died.")
    assert errors.columns == {
        "xid_errors": [48, 94, 94],
        "ecc_corrected_errors": 2,
        "ecc_uncorrected_errors": 1,
    }
    assert errors.warnings == [
        "The GPUs reported errors during this point: "
        "Xid 48, Xid 94, 1 uncorrected ECC error, 2 corrected ECC errors."
    ]


def test_no_gpu_errors_is_zero_and_not_knowing_is_null(faults, nvml):
    with GpuErrors(["GPU-a"]) as healthy:
        pass
    assert (list(healthy.columns.values()), healthy.warnings) == ([[], 0, 0], [])
    nvml(DeviceRegisterEvents=unsupported, DeviceGetTotalEccErrors=unsupported)
    for gpu_ids in (["GPU-a"], []):
        with GpuErrors(gpu_ids) as unknown:
            pass
        assert (list(unknown.columns.values()), unknown.warnings) == ([None] * 3, [])


@pytest.mark.parametrize(
    ("overrides", "sockets", "is_pinned"),
    [
        ("engine=vllm", 1, True),
        ("engine=vllm", 2, False),
        ("engine=vllm +server.args.numa_bind=true", 1, False),
        ("engine=vllm +server.args.numa-bind-nodes=[0,0]", 1, False),
        ("engine=vllm +server.args.numa-bind=false", 2, True),
        ("engine=vllm +server.env.VLLM_WORKER_MULTIPROC_METHOD=fork", 2, True),
        ("engine=vllm +server.args.distributed-executor-backend=ray", 2, True),
        ("engine=sglang", 2, True),
        ("engine=sglang +server.env.SGLANG_SET_CPU_AFFINITY=1", 1, False),
        ("engine=sglang +server.args.numa-node=[0,1]", 2, False),
    ],
)
def test_a_server_is_pinned_unless_its_engine_binds_its_own_workers(nvml, overrides, sockets, is_pinned):
    masks = {"GPU-a": [0x0F], "GPU-b": [0x0F if sockets == 1 else 0xF0]}
    nvml(DeviceGetCpuAffinity=lambda handle, words: masks[handle])
    server = make_plan(["+exp=quickstart", "hardware=h100", *overrides.split()]).works[0].server
    slot = Slot("node", gpu_ids=tuple(masks), server_cpus=(0, 1, 2))
    assert server_cpus(server, slot, {AUTO_NUMA_BIND}) == ((0, 1, 2) if is_pinned else ())


@pytest.mark.parametrize(("overrides", "cpus"), [([], (0, 1, 2)), (["+server.args.numa-bind=true"], ())])
def test_a_vllm_that_binds_only_when_asked_is_pinned_on_two_sockets(nvml, overrides, cpus):
    masks = {"GPU-a": [0x0F], "GPU-b": [0xF0]}
    nvml(DeviceGetCpuAffinity=lambda handle, words: masks[handle])
    server = make_plan(["+exp=quickstart", "hardware=h100", "engine=vllm", *overrides]).works[0].server
    assert server_cpus(server, Slot("node", gpu_ids=tuple(masks), server_cpus=(0, 1, 2)), set()) == cpus


def test_energy_is_summed_over_the_gpus_and_the_window(nvml):
    millijoules = itertools.chain([1_000, 5_000], itertools.repeat(153_000))
    nvml(DeviceGetTotalEnergyConsumption=lambda handle: next(millijoules))
    with GpuWindow(["GPU-a", "GPU-b"]) as window:
        time.sleep(0.6)
    metrics = window.metrics(output_tokens=100)
    assert (metrics["energy_j"], metrics["energy_per_output_token_j"]) == (300, 3)
    assert (metrics["peak_gpu_memory_gb"], metrics["throttled_fraction"]) == (1, 0)
    assert 0 < metrics["mean_power_w"] <= 500


def test_energy_can_be_narrowed_to_a_steady_window(nvml):
    nvml(DeviceGetTotalEnergyConsumption=lambda handle: 400_000 * time.monotonic())
    with GpuWindow(["GPU-a"]) as window:
        start = time.monotonic()
        time.sleep(0.8)
    assert window.metrics(100, (start + 0.1, start + 0.7))["energy_j"] == pytest.approx(240, rel=0.15)


def test_a_gpu_with_no_energy_counter_gives_no_energy(nvml):
    with GpuWindow(["GPU-a"]) as window:
        time.sleep(0.6)
    assert set(window.metrics(100)) == {"peak_gpu_memory_gb", "throttled_fraction"}


@pytest.mark.parametrize(
    ("xids", "ecc", "is_flawed"), [([94], [0, 0], True), ([], [0, 1], True), ([], [3, 0], False)]
)
def test_a_point_during_which_a_gpu_had_a_fault_does_not_count(xids, ecc, is_flawed, faults):
    async def faulting(call):
        faults.xids, faults.ecc["GPU-b"] = list(xids), ecc
        await healthy(call)

    server = LoadServer(lambda request: len(request["prompt"]), faulting)
    load = random_load((8, 8), (2, 2), num_requests=1, concurrency=1, prompt_format="ids")
    point = Point(Server("model", "toy"), load, "fixed", 8, 2, "row", "series", ("a",))
    front = Front(
        Target(server.url, "model"), None, Staged(None), Launch("client", Runtime(), ()), ("GPU-b",)
    )
    with Measurer(front, Timeouts(), environ={}) as measurer:
        result = measurer.measure(point, context=None)
    server.stop()
    assert result.row["status"] == "ok"
    assert [flaw.reason for flaw in result.flaws] == (
        ["A GPU had a fault during this point."] if is_flawed else []
    )
