"""Dynamo's real frontend, etcd and mock workers, on two Ray nodes that share no loopback."""

import json
import os
import platform
import re
import subprocess
from pathlib import Path

import pytest

from tests.cluster.network import FAR_ADDRESS, Cluster, Network, require
from tests.cluster.sweeps import SWEEP, Drill, command_of, matching, until
from tests.serve.pasting import blocks_of, pasted, url_in

pytestmark = [pytest.mark.deployments, pytest.mark.timeout(900)]

MOCK_WORKERS = (
    *("router=dynamo", "runtime=venv", "hardware=gb200", "concurrency=[2,4]"),
    f"hardware.gb200.cpu_architecture={platform.machine()}",
    f"server.command=python3 {Path(__file__).with_name('dynamo_mock_worker.py')}",
    "server.requirements=aiohttp msgspec prometheus-client pydantic pyyaml pyzmq transformers uvloop",
    *(f"+grid.short.{size}" for size in ("tp=1", "prefill.tp=4", "decode.replicas=2", "decode.tp=2")),
)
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


def test_dynamos_frontend_serves_a_sweep_across_two_nodes(network, tmp_path):
    require("etcd")
    run = Drill(tmp_path, *MOCK_WORKERS)
    subprocess.run([*SWEEP, "stage", *run.words], check=True)
    network.env["HF_HUB_OFFLINE"] = "1"
    with Network() as far:
        network.plug_in(far)
        cluster = Cluster(network, ("--num-gpus=4", "--labels=ray.io/accelerator-type=GB200"))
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
        run.finish()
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

    run.assert_each_point_once()
    for row in run.results.points:
        assert (row["failed"], row["total_output_tokens"]) == (0, 16 * row["num_requests"])
        assert len(row["node"].split(",")) == 2 and FAR_ADDRESS in str(row["deployment_commands"])
        assert "The workers' /metrics do not show that KV was transferred." in row["warnings"]
