"""In a deployment that spans nodes, control routes and etcd answer only the runner and the deployment."""

import asyncio
import importlib.util
import re

import httpx
import pytest

from sweep.core.target import Target
from sweep.engines import get_engine
from sweep.model.parts import parts_of, site_of, wire, with_key
from sweep.runtimes.python import Environment
from sweep.runtimes.staging import Staged
from sweep.serve.control import Control
from sweep.serve.relay import Relay
from sweep.serve.running_part import guarded, launch_for
from tests.load.server import Server
from tests.serve.booting import new_slot, quickstart

TWO_NODES = ("hardware=gb200", "+grid.small.tp=4", "+grid.small.replicas=2")


def commands_of(tmp_path, *overrides):
    """Each process's command line and environment, by its name."""
    server = quickstart(tmp_path, *overrides).works[0].server
    parts, staged = with_key(parts_of(server), "the-key"), Staged(Environment("", ""))
    sites = [
        site_of(part, server.nodes, f"198.51.100.{part.spot.node + 1}", 20_000, "/tmp") for part in parts
    ]
    return {
        each.part.name: guarded(launch_for(each, new_slot(), staged), staged.installed, each, {})
        for each in wire(parts, sites)
    }


def status_behind(middleware, path, client):
    async def route(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})

    async def ask():
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(middleware(route), client=(client, 1))
        ) as http:
            return (await http.post(f"http://198.51.100.2{path}")).status_code

    return asyncio.run(ask())


def test_vllm_on_the_network_gives_other_nodes_only_what_a_router_needs(tmp_path):
    commands = commands_of(tmp_path, "engine=vllm", *TWO_NODES)
    assert "--middleware" not in commands["worker1"].argv  # it listens on loopback
    argv, folder = commands["worker2"].argv, commands["worker2"].env["PYTHONPATH"]
    module, name = argv[argv.index("--middleware") + 1].split(".")
    spec = importlib.util.spec_from_file_location(module, f"{folder}/{module}.py")
    spec.loader.exec_module(loaded := importlib.util.module_from_spec(spec))
    paths = ("/v1/completions", "/metrics", "/reset_prefix_cache", "/collective_rpc", "/v1/load_lora_adapter")
    for client, expected in (("198.51.100.1", [200, 200, 403, 403, 403]), ("198.51.100.2", [200] * 5)):
        assert [status_behind(getattr(loaded, name), path, client) for path in paths] == expected


def test_vllms_rust_frontend_takes_no_guard_so_it_gets_no_development_routes(tmp_path):
    far = commands_of(tmp_path, "engine=vllm", *TWO_NODES, "+server.env.VLLM_USE_RUST_FRONTEND=1")["worker2"]
    assert far.env["VLLM_SERVER_DEV_MODE"] == "0" and "--middleware" not in far.argv


@pytest.mark.parametrize(
    ("own", "key"), [((), "the-key"), (("+server.args.api-key=my-own-key",), "my-own-key")]
)
def test_sglangs_workers_and_router_share_a_key(own, key, tmp_path):
    for command in commands_of(tmp_path, *TWO_NODES, *own).values():
        assert re.findall(r"--api-key (\S+)", " ".join(command.argv)) == [key]
        assert key not in str(command.shown)


def test_dynamos_control_routes_are_on_loopback_and_its_processes_log_in_to_etcd(tmp_path):
    commands = commands_of(tmp_path, "engine=vllm", "router=dynamo", *TWO_NODES)
    assert commands["worker2"].env["DYN_SYSTEM_HOST"] == "127.0.0.1"
    for name in ("worker1", "worker2", "router"):
        assert commands[name].env["ETCD_AUTH_PASSWORD"] == "the-key"
        assert "the-key" not in str(commands[name].shown)


def test_a_deployment_on_one_node_needs_no_key(tmp_path):
    assert "the-key" not in str(commands_of(tmp_path, "hardware=gb200", "+grid.small.replicas=2"))


def test_a_relay_passes_on_only_the_runners_requests():
    worker = Server(len)
    with Relay(Target(worker.url, "model", "the-workers-key"), "127.0.0.1") as relay:
        for headers in ({}, {"Authorization": "Bearer the-workers-key"}):
            stranger = httpx.post(f"{relay.target.url}/reset_prefix_cache", headers=headers, trust_env=False)
            assert stranger.status_code == 401
        assert not worker.heads
        control = Control(relay.target, get_engine("vllm"))
        assert control.fetch("/v1/models") == worker.models[1]
        assert (
            control.reset_cache("/reset_prefix_cache", {"reset_external": "true"}, 0).outcome == "unsupported"
        )
        assert worker.heads[1].startswith("POST /reset_prefix_cache?reset_external=true ")
        assert "Bearer the-workers-key" in worker.heads[1]
        worker.stop()
        assert not control.healthy()
        control.close()
