import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from sweep.errors import Failure
from sweep.plan.values import Runtime
from sweep.serve.runtimes import containers
from sweep.serve.runtimes.base import Launch
from sweep.serve.runtimes.containers import Container, Enroot, stage_container
from tests.cluster.network import Network, require
from tests.cluster.sweeps import ROOT, STAND_IN, SWEEP, Drill, kill, matching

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
ENROOT = Enroot("sqsh:checksum", "root", "/root.sh")

# Like the real one, it writes in place and refuses to overwrite.
FAKE_ENROOT = """#!/bin/bash
cd "$(dirname "$0")"
echo "$@" >>calls
case $1 in
import) [[ ! -e $3 ]] && echo half >"$3" && sleep 0.5 && [[ $FAIL != import ]] && echo whole >"$3" ;;
create) mkdir "roots/$3" && [[ $FAIL != create ]] && cp "$4" "roots/$3/content" ;;
list) ls roots ;;
remove) rm -r "roots/$3" ;;
esac
"""


@pytest.fixture(autouse=True)
def nvidia(monkeypatch):
    monkeypatch.setattr(containers, "has_amd_gpus", lambda: False)


def following(argv, option):
    return [argv[index + 1] for index, word in enumerate(argv) if word == option]


def test_docker_gets_only_its_gpus_and_cpus():
    argv = DOCKER.command(LAUNCH, {}).argv
    assert {'--gpus="device=GPU-4,GPU-5"', "--cpuset-cpus=8,9", "--network=host", "--ipc=host"} <= set(argv)


def test_podman_names_its_gpus_by_uuid_through_cdi(monkeypatch):
    monkeypatch.setattr(containers, "uuid_of", {"0": "GPU-4", "1": "GPU-5"}.get)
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


@pytest.mark.parametrize("installed", [DOCKER, PODMAN, ENROOT])
def test_amd_gpus_are_chosen_through_rocm(installed, monkeypatch):
    monkeypatch.setattr(containers, "has_amd_gpus", lambda: True)
    line = " ".join(installed.command(LAUNCH, {}).argv)
    assert "ROCR_VISIBLE_DEVICES=GPU-4,GPU-5" in line and "nvidia" not in line.lower()


@pytest.mark.parametrize("installed", [DOCKER, PODMAN])
def test_a_container_runs_the_staged_image_and_is_removed_by_name(installed):
    command = installed.command(LAUNCH, {})
    assert command.argv[-5:] == ["--extra", "--entrypoint=vllm", "image-id", "serve", "org/model"]
    assert command.shown[-3] == "vllm/vllm-openai:v1"
    assert "--name=sweep-1" in command.argv
    assert command.cleanup == [installed.tool, "rm", "--force", "sweep-1"]
    volumes = {word.removeprefix("--volume=") for word in command.argv if word.startswith("--volume=")}
    assert volumes == {"/scratch:/scratch", "/weights:/weights", "/my data:/data:ro"}


def test_enroots_mounts_are_lines_of_fstab():
    argv = ENROOT.command(LAUNCH, {}).argv
    assert following(argv, "--mount")[1:] == [
        "/weights:/weights:none:x-create=auto,rbind",
        r"/my\040data:/data:none:x-create=auto,rbind,ro",
    ]
    assert argv[-5:] == ["--extra", "root", "vllm", "serve", "org/model"]


@pytest.mark.parametrize("installed", [DOCKER, PODMAN, ENROOT])
def test_r14_a_secret_goes_by_name(installed):
    command = installed.command(LAUNCH, {})
    words = {word.removeprefix("--env=") for word in command.argv}
    assert {"HF_TOKEN", "MODE=fast", "HF_HUB_OFFLINE=1"} <= words
    assert command.env["HF_TOKEN"] == "hf_secret"
    assert "hf_secret" not in " ".join([*command.argv, *command.shown])


@pytest.fixture
def enroot(tmp_path, monkeypatch):
    (tmp_path / "roots").mkdir()
    (tmp_path / "enroot").write_text(FAKE_ENROOT)
    (tmp_path / "enroot").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path


def stage(image="org/image:1", kind="enroot", **env):
    return list(stage_container(Runtime(kind, image), os.environ | env))


def calls(folder, verb):
    return [line.split() for line in (folder / "calls").read_text().splitlines() if line.startswith(verb)]


def unpacked(folder):
    return [(root / "content").read_text() for root in (folder / "roots").iterdir()]


def test_r15_two_processes_import_an_image_once(enroot):
    code = (
        "import os; from sweep.plan.values import Runtime; from sweep.serve.runtimes import stage_container\n"
        "list(stage_container(Runtime('enroot', 'org/image:1'), os.environ))"
    )
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(subprocess.call, [[sys.executable, "-c", code]] * 2)) == [0, 0]
    assert len(calls(enroot, "import")) == len(calls(enroot, "create")) == 1
    assert unpacked(enroot) == ["whole\n"]


@pytest.mark.parametrize("step", ["import", "create"])
def test_r15_what_was_left_half_done_is_done_again(enroot, step):
    with pytest.raises(Failure, match=f"enroot {step} failed"):
        stage(FAIL=step)
    stage()
    assert unpacked(enroot) == ["whole\n"]


@pytest.mark.parametrize(
    ("image", "address"),
    [
        ("vllm/vllm-openai:v1", "docker://vllm/vllm-openai:v1"),
        ("registry.example:5000/team/engine:v1", "docker://registry.example:5000#team/engine:v1"),
        ("team/engine:v1@sha256:abc", "docker://team/engine:sha256:abc"),
    ],
)
def test_enroot_is_given_its_own_form_of_address(enroot, image, address):
    with pytest.raises(Failure):
        stage(image, FAIL="import")
    assert calls(enroot, "import")[0][-1] == address


def test_a_missing_tool_or_image_file_is_named(enroot):
    with pytest.raises(Failure, match="needs enroot or docker or podman"):
        stage(kind="container", PATH=str(enroot / "roots"))
    with pytest.raises(Failure, match="no image file"):
        stage(str(enroot / "absent.sqsh"))


@pytest.fixture
def podman(tmp_path, monkeypatch, request):
    """A store of its own, with one image that is empty but for links into /usr."""
    require("podman", "runc")
    runroot = tempfile.mkdtemp(dir="/tmp")  # Podman wants a short path
    request.addfinalizer(lambda: shutil.rmtree(runroot))
    (tmp_path / "containers.conf").write_text(
        '[containers]\ndefault_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]\n'
        '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "file"\n'
        f'tmp_dir = "{tmp_path}/engine"\n'
    )
    (tmp_path / "storage.conf").write_text(
        f'[storage]\ndriver = "vfs"\ngraphroot = "{tmp_path}/store"\nrunroot = "{runroot}"\n'
    )
    monkeypatch.setenv("CONTAINERS_CONF", str(tmp_path / "containers.conf"))
    monkeypatch.setenv("CONTAINERS_STORAGE_CONF", str(tmp_path / "storage.conf"))
    with tarfile.open(tmp_path / "image.tar", "w") as image:
        for link in filter(Path.is_symlink, map(Path, ("/bin", "/lib", "/lib64"))):
            image.add(link)
        for folder in ("/tmp", "/etc"):
            image.add(folder, recursive=False)

    def ask(*words):
        return subprocess.run(
            ["podman", *words], check=True, stdout=subprocess.PIPE, text=True
        ).stdout.strip()

    ask("import", "--quiet", str(tmp_path / "image.tar"), "localhost/bare:1")
    yield ask
    ask("rm", "--all", "--force")


@pytest.mark.podman
def test_a_server_runs_in_podman_and_nothing_outlives_a_killed_actor(podman, tmp_path):
    weights = tmp_path / "weights"
    weights.mkdir()
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(500)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(str(weights / "tokenizer.json"))
    mounts = [f"{folder}:{folder}:ro" for folder in {"/usr", sys.base_prefix, sys.prefix, str(ROOT)}]
    run = Drill(
        tmp_path / "run",
        *("hardware=cpu", "grid.short.tp=1", "osl=100", "runtime=podman", "+server.image=localhost/bare:1"),
        f"+weights.HuggingFaceTB/SmolLM2-135M-Instruct={weights}",
        f"+server.command={sys.executable} -m {STAND_IN}",
        f"+server.mounts={shlex.join(mounts)}",
        "+server.env.SWEEP_STAND_IN=stubborn_child=1",
        "timeouts.stop_s=1",
    )
    with Network() as network:
        run.start(command=(*network.enter, *SWEEP), env=network.env).wait_for_points(1)
        assert podman("ps", "--format={{.Names}}").startswith("sweep-")
        kill(matching(network.processes(), "ray::ServerActor"))
        run.finish()
        network.assert_gone("")

    assert podman("ps", "--all", "--quiet") == ""
    run.assert_each_point_once()
    assert [boot["status"] for boot in run.results.boots] == ["node_lost", "ok"]
    digest = podman("image", "inspect", "--format={{.Digest}}", "localhost/bare:1")
    origins = {(row["runtime"], row["engine_build"], row["simulated"]) for row in run.results.points}
    assert origins == {("podman", digest, False)}
