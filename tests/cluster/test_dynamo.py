"""Dynamo's real frontend, etcd and mock workers, on two Ray nodes that share no loopback."""

import json
import os
import platform
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from sweep.analysis.validity import is_spoiled
from sweep.core.files import cache_dir
from sweep.engines.routers.dynamo import TESTED_RELEASES
from sweep.engines.routers.dynamo import tested_packages as packages_of
from sweep.runtimes import stage_runtime
from sweep.runtimes.weights import hub_cache
from tests.cluster.network import FAR_ADDRESS, Cluster, Network, require
from tests.cluster.sweeps import SWEEP, Drill, command_of, drill, matching, until
from tests.containers.nodes import FreshNode
from tests.containers.registry import MOUNTS, Registry
from tests.containers.test_sweeps import give_stand_in_gpus
from tests.serve.booting import finish
from tests.serve.pasting import blocks_of, pasted, url_in

pytestmark = [pytest.mark.deployments, pytest.mark.timeout(900)]

MOCK_WORKERS = (
    *("router=dynamo", "hardware=gb200", "concurrency=[2,4]"),
    f"hardware.gb200.cpu_architecture={platform.machine()}",
    f"server.command=python3 {Path(__file__).with_name('dynamo_mock_worker.py')}",
    *(f"+grid.short.{size}" for size in ("tp=1", "prefill.tp=4", "decode.replicas=2", "decode.tp=2")),
)
IN_A_VENV = (
    "runtime=venv",
    "server.requirements=aiohttp msgspec prometheus-client pydantic pyyaml pyzmq transformers uvloop",
)
GB200 = ("--num-gpus=4", "--labels=ray.io/accelerator-type=GB200")
REQUEST = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "prompt": "Hello", "max_tokens": 2}


def assert_closed(first, second):
    """From the other node, etcd asks for a login, and a worker's control routes do not answer."""
    [etcd] = matching(first.processes(), "--listen-client-urls")
    url = re.search(r"--listen-client-urls (\S+)", command_of(etcd))[1]
    for route in ("range", "put"):
        status, said = second.curl(f"{url}/v3/kv/{route}", "--json", '{"key": "YQ=="}')
        assert status >= 400 and "user name is empty" in said
    port = until(lambda: matching(second.processes(), "dynamo.mocker"), "a worker")[0].environ()[
        "DYN_SYSTEM_PORT"
    ]
    until(lambda: second.curl(f"http://127.0.0.1:{port}/health")[0], "its own node to reach the worker")
    assert first.curl(f"http://{second.address}:{port}/health")[0] == 0


def assert_served_by_two_nodes(run):
    """Ray, two nodes' containers and the workers share this machine's CPUs, which may spoil a point."""
    assert run.process.returncode == any(map(is_spoiled, run.results.points)), run.output
    assert [row["status"] for row in run.results.points] == ["ok", "ok"], run.output
    for row in run.results.points:
        assert (row["failed"], row["total_output_tokens"]) == (0, 16 * row["num_requests"])
        assert len(row["node"].split(",")) == 2 and FAR_ADDRESS in str(row["deployment_commands"])
        assert "The workers' /metrics do not show that KV was transferred." in row["warnings"]


def test_dynamos_frontend_serves_a_sweep_across_two_nodes(network, tmp_path):
    require("etcd")
    run = Drill(tmp_path, *MOCK_WORKERS, *IN_A_VENV)
    subprocess.run([*SWEEP, "stage", *run.words], check=True)
    network.env["HF_HUB_OFFLINE"] = "1"
    with Network() as far:
        network.plug_in(far)
        cluster = Cluster(network, GB200)
        cluster.add(network=far)
        cluster.sweep(run, "+cluster.nodes=2")
        # Either node may be the first, which has etcd.
        until(
            lambda: (
                matching([*network.processes(), *far.processes()], "dynamo.frontend") or run.process.poll()
            ),
            "the frontend",
        )
        assert run.process.poll() is None, run.output
        nodes = (network, far) if matching(network.processes(), "dynamo.frontend") else (far, network)
        assert_closed(*nodes)
        run.process.wait(240)
        for each in nodes:
            each.assert_gone("dynamo.", "etcd")
        cluster.stop()

        script, loads = blocks_of(run.results_dir)
        first, second = (f"# On {block}" for block in script.split("# On ")[1:])
        ask = [f"{url_in(loads)}/v1/completions", "--json", json.dumps(REQUEST)]
        with pasted(first, os.environ, nodes[0].enter):
            until(lambda: matching(nodes[0].processes(), "dynamo.frontend"), "the pasted frontend")
            with pasted(second, os.environ, nodes[1].enter):
                until(lambda: nodes[0].curl(*ask)[0] == 200, "an answer")
                assert_closed(*nodes)

    assert_served_by_two_nodes(run)


@pytest.mark.parametrize("release", TESTED_RELEASES)
def test_each_release_serves_from_containers_that_cannot_reach_the_hub(release, network, tmp_path):
    """The image holds no Python. It borrows an environment that has what an engine's image would have."""
    require("etcd")
    packages = f"server.packages={' '.join(packages_of(release, 'vllm'))}"
    borrowed = Drill(tmp_path, *MOCK_WORKERS, *IN_A_VENV, packages)
    subprocess.run([*SWEEP, "stage", *borrowed.words], check=True)
    programs = finish(stage_runtime(drill(*borrowed.overrides).works[0].server, os.environ)).under.programs
    with (
        Network() as far,
        Registry(tmp_path / "registry", network.enter) as registry,
        FreshNode("podman", tmp_path / "node", registry) as node,
    ):
        network.plug_in(far)
        registry.push("team/engine:v1.0.0", "1")
        run = Drill(
            tmp_path / "run",
            *(*MOCK_WORKERS, packages, "runtime=podman", f"server.image={registry.host}/team/engine:v1.0.0"),
            f"server.mounts={shlex.join([*MOUNTS, str(Path(programs).parent)])}",
            *("+recipe.path.when.role=[prefill,decode,router]", f"+recipe.path.env.PATH={programs}:/usr/bin"),
        )
        (node.cache / "hub").parent.mkdir()
        (node.cache / "hub").symlink_to(hub_cache(os.environ))
        (node.cache / "packages").symlink_to(cache_dir() / "packages")
        network.env |= node.env | {"HF_HUB_OFFLINE": "1"}
        assert network.start(*SWEEP, "stage", *run.words).wait() == 0  # only the near node has a registry
        for name, each in (("near", network), ("far", far)):
            subprocess.run([*each.enter, "ip", "route", "add", "default", "dev", name], check=True)
            give_stand_in_gpus(each, tmp_path / name)
        cluster = Cluster(network, GB200)
        cluster.add(network=far)
        cluster.sweep(run, "+cluster.nodes=2").process.wait(600)
        assert node.ask("ps", "--all", "--quiet") == ""
        for each in (network, far):
            each.assert_gone("dynamo.", "etcd")
        cluster.stop()

    assert_served_by_two_nodes(run)
    assert {row["runtime"] for row in run.results.points} == {"podman"}
    assert all(f"ai_dynamo-{release}" in row["engine_build"] for row in run.results.points)


def test_a_frontend_that_never_lists_its_workers_is_given_up_and_quoted(network, tmp_path):
    """Before 1.6, Dynamo takes this address for an interface's name, and tries again without end."""
    require("etcd")
    old = f"server.packages={' '.join(packages_of('1.3.1', 'vllm'))}"
    address = ("+recipe.a.when.role=router", "+recipe.a.env.DYN_TCP_RESPONSE_STREAM_HOST=127.0.0.1")
    run = Drill(tmp_path, *MOCK_WORKERS, *IN_A_VENV, old, *address, "hardware.gb200.gpus_per_node=8")
    subprocess.run([*SWEEP, "stage", *run.words], check=True)
    network.env["HF_HUB_OFFLINE"] = "1"
    cluster = Cluster(network, ("--num-gpus=8", GB200[1]))
    cluster.sweep(run, "timeouts.router_s=20").finish(status=1)
    cluster.stop()
    assert [row["status"] for row in run.results.points] == ["boot_timeout"] * 2
    error = run.results.points[0]["error"]
    assert "did not list all of its healthy workers after 20 s" in error and "Interface not found" in error
