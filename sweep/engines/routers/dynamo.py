"""NVIDIA Dynamo's frontend. Its workers wrap the engine, and announce themselves in etcd."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

from sweep.engines.base import Engine, Fetch, Flags, Layout, Rendezvous, Role, Site
from sweep.engines.routers.base import Additions, Router, Workers

_PARSER = """
import logging, sys
from dynamo.frontend.main import logger, parse_args
def parse(words):
    logger.handlers = [logging.StreamHandler()]  # it logs an unknown flag, and exits
    sys.argv[1:] = words
    parse_args()
"""
# A worker takes Dynamo's flags out, and gives the rest to a parser that it builds from the engine's. It is
# stopped once that parser has answered, because it would go on to look for the model and the network.
_WORKER_PARSER = """
import argparse, asyncio, contextlib, inspect
try:
    import dynamo.{engine}.main
    mismatch = None
except ImportError as error:
    if str(error.path).endswith(".so"):  # it needs the GPU's driver, which a login node may lack
        raise
    mismatch = ImportError(f"{{error}}. Each release of Dynamo works with only a few of {engine}.")
class Parsed(BaseException):
    pass
def parse_and_stop(parser, *words, parse_args=argparse.ArgumentParser.parse_args, **options):
    parse_args(parser, *words, **options)
    raise Parsed
def parse(words):
    if mismatch:
        raise mismatch
    from dynamo.{engine}.args import parse_args
    argparse.ArgumentParser.parse_args = parse_and_stop
    with contextlib.suppress(Parsed):
        if inspect.iscoroutine(parsing := parse_args(["{model_flag}", *words])):
            asyncio.run(parsing)
"""
# The last release of each series, and the vLLM that it is made for. Tests run each one's frontend.
MADE_FOR_VLLM = {
    "1.1.1": "0.19.0",
    "1.2.1": "0.20.1",
    "1.3.1": "0.23.0",
    "1.4.2": "0.26.0",
    "1.5.1": "0.28.0",
    "1.6.1": "0.31.0",
}
TESTED_RELEASES = tuple(MADE_FOR_VLLM)
_TOO_NEW_VLLM = (0, 36)  # not even the newest Dynamo's worker starts on it
_VLLM_PIN = re.compile(r"(?:vllm==|.*/vllm-openai:v)(\S+)")
_PIN = re.compile(r"ai[-_]dynamo(?:[-_]runtime|\[.*\])?==(\S+)")
_LOGIN_S = 30 * 86_400  # by default, a login to etcd would expire while a worker loads its weights
_SGLANG_PORT_OFFSET = 8  # SGLang derives other ports from its own, so that must lie in the worker's range


class Dynamo(Router):
    name = "dynamo"
    command = ("python3", "-m", "dynamo.frontend")
    no_retries: ClassVar = {"migration-limit": 0}
    runner_flags = frozenset({"http-host", "http-port", "discovery-backend"})
    discovery_command = ("etcd",)
    calls_workers_by_http = False
    late_route = "/v1/completions"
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

    def release_problem(self, pins: Sequence[str]) -> str | None:
        release = _pinned_release(pins)
        if release is None:
            return None
        if release not in TESTED_RELEASES:
            return (
                f"Dynamo {release} is not one of the tested releases, which are "
                f"{', '.join(TESTED_RELEASES)}. Pin one of them in packages."
            )
        vllm = next((found[1] for pin in pins if (found := _VLLM_PIN.fullmatch(pin))), "")
        if _series(vllm) >= _TOO_NEW_VLLM:
            return f"Dynamo {release} does not start on vLLM {vllm}. Pin vLLM {MADE_FOR_VLLM[release]}."
        return None

    def release_env(self, pins: Sequence[str], site: Site) -> dict[str, str]:
        """Before 1.6 this names an interface, of which Dynamo may take the link-local IPv6 address.

        Without it, replies come to the address of the node's default route.
        """
        release = _pinned_release(pins) or ""
        if "dev" in release or _series(release) < (1, 6):
            return {}
        return {"DYN_TCP_RESPONSE_STREAM_HOST": site.address}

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
        """The engine's own program goes first, as it lets the engine be imported without a GPU."""
        model_flag = self.worker_command(engine)[-1]
        return engine.parser_program + _WORKER_PARSER.format(engine=engine.name, model_flag=model_flag)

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

    def reaches_every_node(self, engine: Engine, layout: Layout, nodes: int) -> bool:
        return engine.name == "vllm" and nodes > 1 and layout.dp_ranks % nodes == 0

    def rank_flags(self, engine: Engine, layout: Layout, meeting: Rendezvous) -> Flags:
        """Each node serves its own data-parallel ranks, so that no one process streams for all of them."""
        if not self.reaches_every_node(engine, layout, meeting.nodes):
            return super().rank_flags(engine, layout, meeting)
        local = layout.dp_ranks // meeting.nodes
        return {
            "data-parallel-size-local": local,
            "data-parallel-start-rank": meeting.rank * local,
            "data-parallel-address": meeting.address,
            "data-parallel-rpc-port": meeting.port,
            "data-parallel-hybrid-lb": True,
        }

    def cache_reset_path(self, engine: Engine) -> str:
        return "/engine/flush_cache"

    def resets_offloaded_kv(self, engine: Engine) -> bool:
        return engine.name != "vllm"  # the route does not pass the reset on to vLLM's connector


def tested_packages(version: str, engine: str) -> list[str] | None:
    """The `packages` for the tested release of this version's series, or None if that series has none."""
    release = next((each for each in TESTED_RELEASES if _series(each) == _series(version)), None)
    if release is None:
        return None
    packages = [f"ai-dynamo=={release}", f"ai-dynamo-runtime=={release}"]
    # Workers import these, and the engines do not bring them.
    if _series(release) >= (1, 6):
        packages.append("redis==8.2.1")
    if engine == "sglang":
        packages.append("blake3==1.0.12")
    return packages


def vllm_for(packages: Sequence[str]) -> str:
    """The release of vLLM that these `tested_packages` are made for."""
    return MADE_FOR_VLLM[str(_pinned_release(packages))]


def _pinned_release(pins: Sequence[str]) -> str | None:
    return next((found[1] for pin in pins if (found := _PIN.fullmatch(pin))), None)


def _series(version: str) -> tuple[int, ...]:
    """(1, 3) for 1.3.0.dev20260710. It is empty for what is no version, such as a commit."""
    found = re.match(r"(\d+)\.(\d+)", version)
    return tuple(map(int, found.groups())) if found else ()


def _network_env(site: Site, discovery: Site | None) -> dict[str, str]:
    """Requests and events go straight from process to process, so no NATS server is needed."""
    assert discovery
    hosts = ("DYN_TCP_RPC_HOST", "DYN_EVENT_PLANE_HOST")
    planes = {"DYN_DISCOVERY_BACKEND": "etcd", "DYN_REQUEST_PLANE": "tcp", "DYN_EVENT_PLANE": "zmq"}
    return {"ETCD_ENDPOINTS": discovery.url, **planes, **dict.fromkeys(hosts, site.address)}


ROUTER = Dynamo()
