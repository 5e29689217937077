"""NVIDIA Dynamo's frontend. Its workers wrap the engine, and announce themselves in etcd."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

from sweep.engines.base import Engine, Fetch, Flags, Role, Site
from sweep.engines.routers.base import Additions, Router, Workers

_PARSER = """
import logging, sys
from dynamo.frontend.main import logger, parse_args
def parse(words):
    logger.handlers = [logging.StreamHandler()]  # it logs an unknown flag, and exits
    sys.argv[1:] = words
    parse_args()
"""
# It follows an engine's `parser_program`. A worker takes Dynamo's flags out, and gives the engine the rest.
_WORKER_PARSER = """
import argparse
from dynamo.common.configuration.groups.runtime_args import DynamoRuntimeArgGroup
from dynamo.{engine}.backend_args import {group}
dynamo_parser, parse_the_rest = argparse.ArgumentParser(allow_abbrev=False), parse
DynamoRuntimeArgGroup().add_arguments(dynamo_parser)
{group}().add_arguments(dynamo_parser)
def parse(words):
    parse_the_rest(dynamo_parser.parse_known_args(words)[1])
"""
_ARGUMENT_GROUPS = {"vllm": "DynamoVllmArgGroup", "sglang": "DynamoSGLangArgGroup"}
_LOGIN_S = 30 * 86_400  # by default, a login to etcd would expire while a worker loads its weights
_SGLANG_PORT_OFFSET = 8  # SGLang derives other ports from its own, so that must lie in the worker's range


class Dynamo(Router):
    name = "dynamo"
    command = ("python3", "-m", "dynamo.frontend")
    no_retries: ClassVar = {"migration-limit": 0}
    runner_flags = frozenset({"http-host", "http-port", "discovery-backend"})
    discovery_command = ("etcd",)
    calls_workers_by_http = False
    parser_program = _PARSER

    def launch(self, site: Site, workers: Workers, discovery: Site | None) -> Additions:
        return Additions({"http-host": site.host, "http-port": site.port}, _network_env(site, discovery))

    def has_registered(self, roles: Sequence[Role], fetch: Fetch) -> bool:
        instances = (fetch("/health") or {}).get("instances", [])
        found = Counter(
            each["component"] == "prefill" for each in instances if each["endpoint"] == "generate"
        )
        has_a_model = bool((fetch("/v1/models") or {}).get("data"))
        return has_a_model and found >= Counter(role == "prefill" for role in roles)

    def launch_discovery(self, site: Site) -> Additions:
        peer = f"http://127.0.0.1:{site.port + 1}"
        clients = dict.fromkeys(("listen-client-urls", "advertise-client-urls"), site.url)
        peers = dict.fromkeys(("listen-peer-urls", "initial-advertise-peer-urls"), peer)
        data = {"initial-cluster": f"default={peer}", "data-dir": f"{site.scratch}/etcd"}
        return Additions(clients | peers | data)

    def key_settings(self, role: Role, everyones_flags: Sequence[Flags], key: str) -> Additions:
        if role == "discovery":
            return Additions({"auth-token-ttl": _LOGIN_S})
        return Additions(env={"ETCD_AUTH_USERNAME": "root", "ETCD_AUTH_PASSWORD": key})

    def discovery_lock(self, key: str) -> list[tuple[str, dict[str, Any]]]:
        """No flag of etcd's sets a password."""
        return [
            ("/v3/auth/user/add", {"name": "root", "password": key}),
            ("/v3/auth/user/grant", {"user": "root", "role": "root"}),
            ("/v3/auth/enable", {}),
        ]

    def worker_command(self, engine: Engine) -> tuple[str, ...]:
        return (
            "python3",
            "-m",
            f"dynamo.{engine.name}",
            "--model" if engine.name == "vllm" else "--model-path",
        )

    def worker_flags(self, engine: Engine, role: Role) -> Flags:
        return {} if role == "aggregated" else {"disaggregation-mode": role}

    def worker_parser_program(self, engine: Engine) -> str:
        group = _ARGUMENT_GROUPS[engine.name]
        return engine.parser_program + _WORKER_PARSER.format(engine=engine.name, group=group)

    def launch_worker(self, engine: Engine, site: Site, discovery: Site | None) -> Additions:
        """A worker has no OpenAI server. Its system server answers /health and /metrics."""
        env = {"DYN_SYSTEM_HOST": site.host, "DYN_SYSTEM_PORT": str(site.port)}
        # Without this, a worker that has no probe request of its own never says that it is healthy.
        env |= {"DYN_SYSTEM_USE_ENDPOINT_HEALTH_STATUS": '["generate"]'} | _network_env(site, discovery)
        if engine.name != "sglang":
            return Additions(env=env)
        # Only a prefill worker's bootstrap server listens at this host.
        flags = {"host": site.address, "port": site.port + _SGLANG_PORT_OFFSET}
        return Additions(flags, env | {"DYN_SGLANG_ENGINE_ROUTES": "flush_cache:tm"})

    def cache_reset_path(self, engine: Engine) -> str:
        return "/engine/flush_cache"


def _network_env(site: Site, discovery: Site | None) -> dict[str, str]:
    """Requests and events go straight from process to process, so no NATS server is needed."""
    assert discovery
    hosts = ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST")
    planes = {"DYN_DISCOVERY_BACKEND": "etcd", "DYN_REQUEST_PLANE": "tcp", "DYN_EVENT_PLANE": "zmq"}
    return {"ETCD_ENDPOINTS": discovery.url, **planes, **dict.fromkeys(hosts, site.address)}


ROUTER = Dynamo()
