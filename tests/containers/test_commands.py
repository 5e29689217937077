"""The commands that start containers."""

from dataclasses import replace

import pytest

from sweep.model import Runtime
from sweep.runtimes import docker, enroot, inside
from sweep.runtimes.base import Launch
from sweep.runtimes.docker import Container
from sweep.runtimes.enroot import Enroot
from sweep.runtimes.registry import ImageName

LAUNCH = Launch(
    name="sweep-1",
    runtime=Runtime("container", "vllm/vllm-openai:v1", mounts=("/my data:/data:ro",), options=("--extra",)),
    argv=("vllm", "serve", "org/model"),
    env={"HF_TOKEN": "hf_secret", "MODE": "fast"},
    private_env={"HF_HUB_OFFLINE": "1"},
    gpu_ids=("GPU-4", "GPU-5"),
    cpus=(8, 9),
    folders=("/weights",),
    scratch="/scratch",
)
DOCKER, PODMAN = (Container("sha256:digest", tool, "image-id") for tool in ("docker", "podman"))
ENROOT = Enroot("sqsh:checksum", "root")


@pytest.fixture(autouse=True)
def devices(monkeypatch, tmp_path):
    """The /dev of an NVIDIA node that has no fast network."""
    for module in (docker, enroot):
        monkeypatch.setattr(module, "has_amd_gpus", lambda: False)
    monkeypatch.setattr(inside, "DEVICES", tmp_path)
    (tmp_path / "log").touch()
    (tmp_path / "mqueue").mkdir()
    return tmp_path


def following(argv, option):
    return [argv[index + 1] for index, word in enumerate(argv) if word == option]


def test_docker_gets_only_its_gpus_and_cpus():
    argv = DOCKER.command(LAUNCH, {}).argv
    assert {'--gpus="device=GPU-4,GPU-5"', "--cpuset-cpus=8,9", "--network=host", "--ipc=host"} <= set(argv)


@pytest.mark.parametrize(("hard", "given"), [(65_536, 65_536), (2**30, 524_288)])
def test_docker_gets_a_limit_on_files_that_its_daemon_may_grant(hard, given, monkeypatch):
    monkeypatch.setattr(docker.resource, "getrlimit", lambda _: (1024, hard))
    assert f"--ulimit=nofile={given}" in DOCKER.command(LAUNCH, {}).argv


def test_podman_names_its_gpus_by_uuid_through_cdi(monkeypatch):
    monkeypatch.setattr(inside, "uuid_of", {"0": "GPU-4", "1": "GPU-5"}.get)
    argv = PODMAN.command(replace(LAUNCH, gpu_ids=("0", "1")), {}).argv
    assert [word for word in argv if word.startswith("--device")] == [
        "--device=nvidia.com/gpu=GPU-4",
        "--device=nvidia.com/gpu=GPU-5",
    ]


@pytest.mark.parametrize(("gpu_ids", "visible"), [(LAUNCH.gpu_ids, "GPU-4,GPU-5"), ((), "void")])
def test_enroot_gets_only_its_gpus_whatever_the_host_says(gpu_ids, visible):
    command = ENROOT.command(replace(LAUNCH, gpu_ids=gpu_ids), {"NVIDIA_VISIBLE_DEVICES": "all"})
    assert f"NVIDIA_VISIBLE_DEVICES={visible}" in following(command.argv, "--env")
    assert command.env["NVIDIA_VISIBLE_DEVICES"] == visible
    assert command.env["ENROOT_RESTRICT_DEV"] == "y"


@pytest.mark.parametrize(
    ("installed", "expected"),
    [
        (DOCKER, ['--gpus="device=GPU-2,GPU-3,GPU-10"', "--pid=host"]),
        (PODMAN, [*(f"--device=nvidia.com/gpu=GPU-{number}" for number in (2, 3, 10)), "--pid=host"]),
        (ENROOT, ["NVIDIA_VISIBLE_DEVICES=GPU-2,GPU-3,GPU-10", "ENROOT_UNSHARE_PID=n"]),
    ],
)
def test_a_worker_sees_its_peers_gpus_and_processes_but_computes_on_its_own(installed, expected, monkeypatch):
    monkeypatch.setattr(inside, "uuid_of", "GPU-{}".format)
    launch = replace(LAUNCH, gpu_ids=("10", "3"), peer_gpu_ids=("2",))
    words = {word.removeprefix("--env=") for word in installed.command(launch, {}).shown}
    assert words >= {*expected, "CUDA_VISIBLE_DEVICES=2,1", "CUDA_DEVICE_ORDER=PCI_BUS_ID"}
    assert expected[-1] not in installed.command(LAUNCH, {}).shown


def test_cuda_chooses_the_gpus_where_enroot_cannot_hide_the_others(devices):
    (devices / "log").unlink()
    command = ENROOT.command(LAUNCH, {"ENROOT_RESTRICT_DEV": "y"})
    assert "CUDA_VISIBLE_DEVICES=GPU-4,GPU-5" in following(command.argv, "--env")
    assert command.env["ENROOT_RESTRICT_DEV"] == "n"


@pytest.mark.parametrize("installed", [DOCKER, PODMAN, ENROOT])
def test_a_server_gets_the_infiniband_and_imex_devices_that_its_node_has(installed, devices):
    def given():
        line = " ".join(installed.command(LAUNCH, {}).argv)
        return [name for name in ("infiniband", "nvidia-caps-imex-channels") if f"{devices}/{name}" in line]

    (devices / "infiniband").mkdir()
    assert given() == []
    (devices / "infiniband/uverbs0").touch()
    assert given() == ["infiniband"]
    (devices / "nvidia-caps-imex-channels").mkdir()
    (devices / "nvidia-caps-imex-channels/channel0").touch()
    assert given() == ["infiniband", "nvidia-caps-imex-channels"]


@pytest.mark.parametrize("installed", [DOCKER, PODMAN, ENROOT])
def test_amd_gpus_are_chosen_through_rocm(installed, monkeypatch):
    for module in (docker, enroot):
        monkeypatch.setattr(module, "has_amd_gpus", lambda: True)
    line = " ".join(installed.command(LAUNCH, {}).argv)
    assert "ROCR_VISIBLE_DEVICES=GPU-4,GPU-5" in line and "nvidia" not in line.lower()


@pytest.mark.parametrize("installed", [DOCKER, PODMAN])
def test_a_container_runs_the_staged_image_and_is_removed_by_name(installed):
    command = installed.command(LAUNCH, {})
    assert command.argv[-5:] == ["--extra", "--entrypoint=vllm", "image-id", "serve", "org/model"]
    assert command.shown[-3] == "vllm/vllm-openai:v1"
    assert "--name=sweep-1" in command.argv
    assert command.cleanup == [installed.kind, "rm", "--force", "sweep-1"]
    volumes = {word.removeprefix("--volume=") for word in command.argv if word.startswith("--volume=")}
    assert volumes == {"/scratch:/scratch", "/weights:/weights", "/my data:/data:ro"}


def test_enroots_mounts_are_lines_of_fstab():
    argv = ENROOT.command(LAUNCH, {}).argv
    assert following(argv, "--mount") == [
        r"/my\040data:/data:none:x-create=auto,rbind,ro",
        "/scratch:/scratch:none:x-create=auto,rbind",
        "/weights:/weights:none:x-create=auto,rbind",
    ]
    assert argv[-5:] == ["--extra", "root", "vllm", "serve", "org/model"]


@pytest.mark.parametrize("installed", [DOCKER, PODMAN, ENROOT])
def test_a_secret_goes_by_name(installed):
    command = installed.command(LAUNCH, {})
    words = {word.removeprefix("--env=") for word in command.argv}
    assert {"HF_TOKEN", "MODE=fast", "HF_HUB_OFFLINE=1"} <= words
    assert command.env["HF_TOKEN"] == "hf_secret"
    assert "hf_secret" not in " ".join([*command.argv, *command.shown])


@pytest.mark.parametrize(
    ("image", "for_docker", "for_enroot"),
    [
        ("vllm/vllm-openai:v1", "docker.io/vllm/vllm-openai:v1", "docker://vllm/vllm-openai:v1"),
        ("ubuntu", "docker.io/library/ubuntu:latest", "docker://library/ubuntu:latest"),
        ("r.example:5000/team/e:v1", "r.example:5000/team/e:v1", "docker://r.example:5000#team/e:v1"),
        ("docker://r.example#team/e:v1", "r.example/team/e:v1", "docker://r.example#team/e:v1"),
        ("team/e:v1@sha256:abc", "docker.io/team/e@sha256:abc", "docker://team/e:sha256:abc"),
    ],
)
def test_each_tool_is_given_its_own_form_of_a_name(image, for_docker, for_enroot):
    name = ImageName.parse(image)
    assert (name.for_docker(), name.for_enroot()) == (for_docker, for_enroot)
