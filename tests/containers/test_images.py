"""Which image a name stands for, with a real registry and real container tools."""

import hashlib
import os
import re
import resource
import shutil
import socket
import stat
import subprocess
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sweep.core.errors import Failure
from sweep.node.process import Process
from sweep.runtimes import (
    cached_runtime,
    download_runtime,
    enroot,
    image_store,
    inside,
)
from sweep.runtimes.base import Download, Problem, Unchecked
from tests.containers.registry import ELSEWHERE, HERE, Registry
from tests.serve.booting import eventually, marked

pytestmark = pytest.mark.podman
IMAGE = "team/engine:nightly"


def only(findings, kind):
    assert [type(finding) for finding in findings] == [kind], findings
    return findings[0]


def refusal(node, image):
    """Docker's client cannot speak for its daemon, so there a refusal is only a doubt."""
    if node.tool == "docker":
        return only(node.check(image), Unchecked).what
    problem = only(node.check(image), Problem)
    return f"{problem.what} {problem.remedy}"


def test_a_tag_gives_its_current_image_and_a_pin_keeps_the_old_one(registry, new_node):
    node, other = new_node(registry), new_node(registry)
    [first] = registry.push(IMAGE, "1")
    assert only(node.check(IMAGE), Download).size_bytes > 100
    assert cached_runtime(node.server(IMAGE), node.environ) is None
    installed = node.stage(IMAGE)
    assert (installed.build, installed.pin, node.run(installed)) == (first, first, "1")
    assert node.check(IMAGE) == []

    [second] = registry.push(IMAGE, "2")
    only(node.check(IMAGE), Download)
    installed = node.stage(IMAGE)
    assert (installed.build, node.run(installed)) == (second, "2")
    assert other.run(other.stage(IMAGE, pin=first)) == "1"

    registry.stop()
    assert node.check(IMAGE, pin=first) == []
    installed = node.stage(IMAGE, pin=first)
    assert (installed.build, installed.pin, node.run(installed), node.said) == (first, first, "1", "")
    with pytest.raises(Failure, match=r"no route.*refresh_images=true"):
        other.stage(IMAGE, pin=second)


def test_with_no_route_a_cached_release_is_used_promptly_and_its_age_is_said(registry, new_node, monkeypatch):
    node, release = new_node(registry), "team/engine:v1.2.3"
    [pushed] = registry.push(release, "1")
    node.stage(release)
    registry.stop()
    assert "no route" in refusal(node, "team/other:1")
    assert "cached image is used" in only(node.check(release), Unchecked).what

    monkeypatch.setattr(image_store, "MAX_LOOKUP_S", 0.5)
    monkeypatch.setattr(image_store.time, "time", lambda now=time.time: now() + 3 * 86400)
    # Like a firewall that drops packets, it never answers. Docker's daemon keeps its own time limits.
    with socket.create_server(("127.0.0.1", int(registry.host.partition(":")[2]))) as silent:
        if node.tool == "docker":
            silent.close()
        assert node.stage(release).pin == pushed
    assert "no route" in node.said and "last known to be current 3 days ago" in node.said


def test_with_no_route_a_moving_tag_runs_only_if_it_was_staged_today(registry, new_node, monkeypatch):
    def stage_ahead():
        return list(download_runtime(node.server(IMAGE), node.environ, HERE))

    def assert_refused():
        with pytest.raises(Failure, match=f"may have moved.*server.image=.*{IMAGE}@{pushed}"):
            node.stage(IMAGE)

    node = new_node(registry)
    [pushed] = registry.push(IMAGE, "1")
    node.stage(IMAGE)  # last night's run
    registry.stop()
    assert_refused()
    assert "may have moved" in refusal(node, IMAGE)
    assert node.stage(f"{IMAGE}@{pushed}").build == pushed

    with registry:
        stage_ahead()
    assert time.time() - 60 < node.stage(IMAGE).checked_at < time.time()
    with monkeypatch.context() as tomorrow:
        tomorrow.setattr(image_store.time, "time", lambda now=time.time: now() + 25 * 3600)
        assert_refused()
    with pytest.raises(Failure, match="may have moved"):
        stage_ahead()
    assert_refused()


def test_a_private_registry_takes_the_tools_own_login(new_node, tmp_path):
    with Registry(tmp_path / "private", login=True) as registry:
        node = new_node(registry)
        [pushed] = registry.push(IMAGE, "1")
        assert re.search(r"refuses access.*login", refusal(node, IMAGE))
        with pytest.raises(Failure, match="refuses access"):
            node.stage(IMAGE)
        node.log_in()
        assert only(node.check(IMAGE), Download).size_bytes
        assert node.stage(IMAGE).build == pushed


def test_an_image_that_the_registry_lacks_is_named(registry, new_node):
    node = new_node(registry)
    registry.push(IMAGE, "1")
    assert "has no image" in refusal(node, "team/engine:nighty")
    with pytest.raises(Failure, match=r"has no image .*nighty"):
        node.stage("team/engine:nighty")
    node.stage(IMAGE)
    with pytest.raises(Failure, match=r"has no image .*refresh_images=true"):
        node.stage(IMAGE, pin=f"sha256:{'0' * 64}")


def test_an_image_for_another_architecture_is_refused(registry, new_node):
    node = new_node(registry)
    registry.push("team/engine:one", "1", [ELSEWHERE])
    registry.push("team/engine:two", "1", [HERE, ELSEWHERE])
    with pytest.raises(Failure, match=f"built for {ELSEWHERE}, and the nodes' architecture is {HERE}"):
        node.stage("team/engine:one")
    assert "architecture is ppc64le" in only(node.check("team/engine:two", "ppc64le"), Problem).what


def test_a_login_node_stages_any_architecture_for_nodes_with_no_route(registry, new_node):
    login = new_node(registry)
    node = new_node(registry, cache=login.cache)
    ours, _, index = registry.push(IMAGE, "1", [HERE, ELSEWHERE])
    for architecture in (HERE, ELSEWHERE):
        list(download_runtime(login.server(IMAGE), login.environ, architecture))
    assert login.check(IMAGE, ELSEWHERE) == []
    registry.stop()

    assert cached_runtime(node.server(IMAGE), node.environ)
    installed = node.stage(IMAGE)
    assert installed.pin == {"enroot": ours, "docker": index, "podman": min(ours, index)}[node.tool]
    assert node.run(installed) == "1"
    assert new_node(registry, cache=login.cache).stage(IMAGE, pin=installed.pin).build == installed.build
    with registry:
        assert node.stage(IMAGE).build == installed.build


def test_a_name_with_a_digest_needs_the_registry_once(registry, new_node):
    node = new_node(registry)
    [pushed] = registry.push(IMAGE, "1")
    registry.push(IMAGE, "2")
    assert node.run(node.stage(f"{IMAGE}@{pushed}")) == "1"
    registry.stop()
    assert (node.stage(f"{IMAGE}@{pushed}").pin, node.said) == (pushed, "")


def test_a_container_writes_to_its_folders_and_keeps_the_rest_to_itself(registry, new_node, tmp_path):
    node = new_node(registry)
    registry.push(IMAGE, "1", user="1234")
    installed = node.stage(IMAGE)
    cache = tmp_path / "read only/compile cache"
    cache.mkdir(parents=True, mode=0o700)
    script = f"echo kept >'{cache}/kernel' && echo 2 >/version && echo $PWD ${{HOME:+home}} $LOGGED_IN"
    around = f"{cache.parent}:{cache.parent}:ro"
    assert node.run(installed, script, folders=[str(cache)], mounts=[around]) == "/engine home"
    assert (cache / "kernel").read_text() == "kept\n"
    assert node.run(installed) == "1"


@pytest.mark.parametrize("tool", ["podman"])
class TestPodman:
    def test_an_oci_image_has_a_size(self, registry, new_node):
        registry.push(IMAGE, "1", style="oci")
        assert only(new_node(registry).check(IMAGE), Download).size_bytes > 100

    @pytest.mark.parametrize("name", ["localhost/mine:1", "team/mine:1"])
    def test_an_image_that_was_built_here_again_is_a_new_build(self, registry, new_node, tmp_path, name):
        node = new_node(registry)

        def build(version):
            (tmp_path / "version").write_text(version)
            with tarfile.open(tmp_path / "image.tar", "w") as image:
                image.add(tmp_path / "version", "version")
            node.ask("import", "--quiet", str(tmp_path / "image.tar"), node.server(name).runtime.image)
            return node.ask("image", "inspect", "--format={{.Digest}}", node.server(name).runtime.image)

        first = build("1")
        assert (node.stage(name).build, node.stage(name).pin) == (first, None)
        second = build("2")
        assert node.stage(name, pin=first).build == second != first


def test_a_container_may_open_as_many_files_as_the_runner(registry, new_node):
    node = new_node(registry)
    if node.tool != "docker":
        pytest.skip("only Docker's containers get their limits from a daemon")
    registry.push(IMAGE, "1")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    assert int(node.run(node.stage(IMAGE), "ulimit -Sn")) == min(hard, 524_288)


def test_a_worker_sees_its_peers_processes_and_still_leaves_none_behind(registry, new_node):
    node = new_node(registry)
    node.env["ENROOT_UNSHARE_PID"] = "y"  # as a site may set it
    registry.push(IMAGE, "1")
    script = "(trap '' TERM; sleep 600) & sleep 1; readlink /proc/self/ns/pid; wait"
    command = node.command(node.stage(IMAGE), script, peer_gpu_ids=("1",), env={"MARK": str(node.folder)})
    with Process(command, stop_s=1) as process:
        eventually(lambda: "pid:" in process.log(), within_s=90)
        assert str(Path("/proc/self/ns/pid").readlink()) in process.log() and len(marked(node.folder)) > 1
    eventually(lambda: not marked(node.folder))


@pytest.mark.parametrize("tool", ["enroot"])
class TestEnroot:
    def test_two_nodes_that_share_the_cache_import_an_image_once(self, registry, new_node, tmp_path):
        registry.push(IMAGE, "1")
        nodes = [new_node(registry, cache=tmp_path / "shared") for _ in range(2)]
        with ThreadPoolExecutor() as pool:
            assert len({installed.root for installed in pool.map(lambda node: node.stage(IMAGE), nodes)}) == 1
        said = "".join(node.said for node in nodes)
        assert said.count("Importing") == said.count("Unpacking") == 1

    @pytest.mark.parametrize(("program", "step"), [("mksquashfs", "Importing"), ("unsquashfs", "Unpacking")])
    def test_what_was_left_half_done_is_done_again(self, registry, new_node, tmp_path, program, step):
        node = new_node(registry)
        registry.push(IMAGE, "1")
        full_disk = tmp_path / "bin" / program
        full_disk.parent.mkdir()
        full_disk.write_text(
            f'#!/bin/sh\n{shutil.which(program)} "$@" || exit\n[ "$1" = -s ] && exit\n'
            "echo 'Write failed because No space left on device' >&2; exit 1\n"
        )
        full_disk.chmod(0o755)
        node.env["PATH"] = f"{full_disk.parent}:{os.environ['PATH']}"
        with pytest.raises(Failure, match=f"{step} .* failed: .*No space left"):
            node.stage(IMAGE)
        full_disk.unlink()
        installed = node.stage(IMAGE)
        assert step in node.said and node.run(installed) == "1"
        assert [root.name for root in (node.cache / "images/roots/enroot").iterdir()] == [installed.root]

    def test_a_shared_cache_keeps_the_image_and_the_nodes_own_disk_its_root(
        self, registry, new_node, tmp_path, monkeypatch
    ):
        node, disk = new_node(registry), tmp_path / "disk"
        disk.mkdir()
        node.env["TMPDIR"] = str(disk)
        monkeypatch.setattr(enroot, "_is_local", lambda folder: folder == disk)
        registry.push(IMAGE, "1")
        assert node.run(node.stage(IMAGE)) == "1"
        [version] = disk.glob("inference-sweep-roots-*/enroot/*/version")
        assert list(node.cache.rglob("*.sqsh")) and not list(node.cache.rglob("version"))
        node.stage(IMAGE)
        assert "Unpacking" not in node.said
        version.unlink()  # as a cleaner of old files would
        assert node.run(node.stage(IMAGE)) == "1" and "Unpacking" in node.said

    def test_a_changed_file_is_a_new_build(self, registry, new_node, tmp_path):
        node, file, builds = new_node(registry), tmp_path / "mine.sqsh", [None]
        for version in "12":
            registry.push(IMAGE, version)
            node.stage(IMAGE)
            next((node.cache / "images").glob("*.sqsh")).replace(file)
            installed = node.stage(str(file), pin=builds[-1])
            builds.append(f"sqsh:{hashlib.sha256(file.read_bytes()).hexdigest()}")
            assert (installed.build, installed.pin, node.run(installed)) == (builds[-1], None, version)

    def test_a_file_for_another_architecture_is_named(self, registry, new_node, tmp_path):
        node = new_node(registry)
        (tmp_path / "root/usr/bin").mkdir(parents=True)
        shutil.copy("/usr/bin/env", tmp_path / "root/usr/bin")
        file = str(tmp_path / "mine.sqsh")
        subprocess.run(["mksquashfs", tmp_path / "root", file, "-quiet", "-no-progress"], check=True)
        assert node.check(file) == []
        assert f"built for {HERE}" in only(node.check(file, ELSEWHERE), Problem).what

    def test_a_sites_settings_bring_in_neither_the_home_nor_other_devices(self, registry, new_node, tmp_path):
        node = new_node(registry)
        registry.push(IMAGE, "1")
        installed = node.stage(IMAGE)
        (tmp_path / "home").mkdir()
        (tmp_path / "home/.profile").touch()
        node.env |= {"HOME": str(tmp_path / "home"), "ENROOT_MOUNT_HOME": "y", "ENROOT_LOGIN_SHELL": "y"}
        assert node.run(installed, f"ls -A {tmp_path}/home; echo $LOGGED_IN") == ""

        # A /dev like a GPU node's, in a mount namespace of its own.
        devices = tmp_path / "dev"
        for folder in ("mqueue", "shm", "pts", "infiniband"):
            (devices / folder).mkdir(parents=True)
        for file in ("log", "nvidia7", "infiniband/uverbs0"):
            (devices / file).touch()
        for name in ("null", "zero", "full", "random", "urandom", "tty"):
            os.mknod(devices / name, 0o666 | stat.S_IFCHR, Path("/dev", name).stat().st_rdev)
        (devices / "fd").symlink_to("/proc/self/fd")
        (devices / "stdin").symlink_to("/proc/self/fd/0")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(inside, "DEVICES", devices)
            patch.setattr(inside, "fabric_devices", lambda launch: ["/dev/infiniband"])
            command = node.command(installed, "ls /dev /dev/infiniband")
        enter = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /dev && exec "$@"', devices]
        seen = subprocess.check_output([*enter, *command.argv], env=command.env, text=True).split()
        assert "uverbs0" in seen and "nvidia7" not in seen
