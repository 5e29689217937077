"""Dynamo's real frontend, etcd and mock workers, on two Ray nodes that share no loopback."""

import platform
import subprocess
from pathlib import Path

import pytest

from tests.cluster.network import FAR_ADDRESS, Cluster, Network, require
from tests.cluster.sweeps import SWEEP, Drill

pytestmark = [pytest.mark.deployments, pytest.mark.timeout(900)]

MOCK_WORKERS = (
    *("router=dynamo", "runtime=venv", "hardware=gb200", "concurrency=[2,4]"),
    f"hardware.gb200.cpu_architecture={platform.machine()}",
    f"server.command=python3 {Path(__file__).with_name('dynamo_mock_worker.py')}",
    "server.requirements=aiohttp msgspec prometheus-client pydantic pyyaml pyzmq transformers uvloop",
    *(f"+grid.short.{size}" for size in ("tp=1", "prefill.tp=4", "decode.replicas=2", "decode.tp=2")),
)


def test_dynamos_frontend_serves_a_sweep_across_two_nodes(network, tmp_path):
    require("etcd")
    run = Drill(tmp_path, *MOCK_WORKERS)
    subprocess.run([*SWEEP, "stage", *run.words], check=True)
    network.env["HF_HUB_OFFLINE"] = "1"
    with Network() as far:
        network.plug_in(far)
        cluster = Cluster(network, ("--num-gpus=4", "--labels=ray.io/accelerator-type=GB200"))
        cluster.add(network=far)
        cluster.sweep(run, "+cluster.nodes=2").finish()
        for each in (network, far):
            each.assert_gone("dynamo.", "etcd")
        cluster.stop()

    run.assert_each_point_once()
    for row in run.results.points:
        assert (row["failed"], row["total_output_tokens"]) == (0, 16 * row["num_requests"])
        assert len(row["node"].split(",")) == 2 and FAR_ADDRESS in str(row["deployment_commands"])
        assert "The workers' /metrics do not show that KV was transferred." in row["warnings"]
