"""Launches and runs one process of a deployment on its node: a rank, the router or its discovery."""

import secrets
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any

import psutil

from sweep.core.errors import Failure, Status
from sweep.core.target import Target
from sweep.engines import get_engine
from sweep.engines.base import Dialect, Role, Site
from sweep.model import Server, Timeouts
from sweep.model.parts import LOOPBACK, Part, Wiring, site_of
from sweep.node.facts import Slot
from sweep.node.gpus import count_numa_nodes
from sweep.node.process import Command, CpuReading, Process, read_cpus
from sweep.runtimes.base import Installed, Launch, Overlay
from sweep.runtimes.source import IMPORT_MARK
from sweep.runtimes.staging import Staged, require_unchanged
from sweep.serve.claim import Claim
from sweep.serve.control import Control
from sweep.serve.relay import Relay

_SET_UP_S = 30
_QUIET_S = 2
_TRACES = ("*.json", "*.json.gz", "*.nsys-rep")


class RunningPart(ExitStack):
    """Making one claims its GPUs and ports, or raises Failure. Closing it leaves no process behind."""

    def __init__(
        self,
        part: Part,
        nodes: int,
        slot: Slot,
        staged: Staged,
        timeouts: Timeouts,
        environ: Mapping[str, str],
    ) -> None:
        """`nodes` is how many its whole deployment has."""
        super().__init__()
        self._server, self._slot, self._staged, self._timeouts = part.server, slot, staged, timeouts
        self._environ = {**environ, **staged.env}
        self._engine = get_engine(str(part.server.engine))
        self._claim = self.enter_context(Claim(slot, timeouts.drain_s))
        scratch = f"{tempfile.gettempdir()}/sweep-{uuid.uuid4().hex[:8]}"
        self._site = site_of(part, nodes, slot.address, self._claim.port, scratch)
        key, self._key_env = part.server.api_key, dict[str, str]()
        if part.server.profiler and part.server.is_worker:
            env, spare = {**self._environ, **part.server.env}, key or secrets.token_hex(16)
            admin_key, self._key_env = self._engine.admin_key(part.server.flags, env, spare)
            key = key or admin_key
        target = Target(self._site.url, str(part.server.served_name), key)
        self._control = self.enter_context(closing(Control(target, self._engine)))
        self._from_first_node = target
        if part.spot.node > 0 and part.takes_requests:
            self._from_first_node = self.enter_context(Relay(target, slot.address)).target
        self._one_at_a_time = Lock()  # the driver's calls arrive on several threads

    def whereabouts(self) -> tuple[Site, Target]:
        """Where it listens, and where the deployment's first node can ask it about itself."""
        return self._site, self._from_first_node

    def prepare(self, wiring: Wiring) -> tuple[Launch, list[str]]:
        """Returns the launch, and the command as a person would type it."""
        require_unchanged(self._server, self._staged)
        launch = launch_for(wiring, self._slot, self._staged)
        launch = replace(launch, private_env={**launch.private_env, **self._key_env})
        self._command = guarded(launch, self._staged.installed, wiring, self._environ)
        self._name, self._cpus = launch.name, launch.cpus
        return launch, list(self._command.shown)

    def start(self) -> None:
        Path(scratch := self._site.scratch).mkdir(mode=0o700)
        if self._server.profiler:
            Path(self._site.profile_folder).mkdir()
        process = Process(self._command, self._timeouts.stop_s, self._cpus, self._claim.locks, scratch)
        self._process = self.enter_context(process)

    def set_up(self, requests: Sequence[tuple[str, Mapping[str, Any]]]) -> None:
        for path, body in requests:
            if refusal := self._control.command(path, body, _SET_UP_S):
                raise Failure(
                    Status.BOOT_FAILED, f"The {self._server.role} service was not set up: {refusal}"
                )

    def poll(self) -> tuple[str, int | None]:
        """Returns what it has logged since the last call, and its exit status if it has exited."""
        with self._one_at_a_time:
            return self._process.new_log(), self._process.exit_status()

    def is_healthy(self) -> bool:
        return self._control.healthy()

    def has_registered(self, roles: Sequence[Role]) -> bool:
        """Whether a router has found workers of these roles. The stand-in looks for none."""
        router = self._server.routed_by
        assert router
        if not self.is_healthy():
            return False
        if self._server.simulated:
            return True
        if not router.has_registered(roles, self._control.fetch):
            return False
        return router.late_route is None or self._control.has_route(router.late_route)

    def cause(self) -> str:
        return self._process.cause()

    def verify(self) -> tuple[int | None, str | None]:
        """Refuses a process that is not the planned one. Returns a worker's context length and version."""
        if not self._owns_the_port():
            message = f"Another program answers on port {self._claim.port}. It was left running."
            raise Failure(Status.PORT_TAKEN, message)
        layout, fetch = self._server.layout, self._control.fetch
        if layout is None:
            return None, None
        if difference := self._engine.layout_difference(layout, fetch, self._process.log()):
            raise Failure(Status.LAYOUT_MISMATCH, f"The server's layout is not the plan's: {difference}.")
        models: list[dict[str, Any]] = (fetch("/v1/models") or {}).get("data") or [{}]
        return models[0].get("max_model_len") or self._server.context, self._engine.version(fetch)

    def kv_capacity(self) -> int | None:
        """The tokens that all the worker's ranks cache. Its log says so even if its metrics are off."""
        line, layout = self._engine.capacity_line, self._server.layout
        logged = line.findall(self._process.log())[-1:] if line else []
        found = self._control.kv_capacities(self._engine) or [int(text.replace(",", "")) for text in logged]
        return min(found) * layout.dp_ranks if found and layout else None

    def verify_source(self) -> None:
        """Refuses a worker that is up, and has not imported the snapshot of its source checkout."""
        if self._staged.installed.snapshot and not Path(self._site.import_mark).exists():
            raise Failure(
                Status.SOURCE_IGNORED,
                f"The server did not import {self._engine.name} from {self._server.runtime.source}, but from "
                "another copy. Check that server.command keeps PYTHONPATH, and that the working folder "
                f"holds no {self._engine.name}/.",
            )

    def traces(self) -> dict[str, bytes]:
        return finished_files(self._site, self._timeouts.stall_s)

    def stop(self) -> str:
        """Returns the end of its log."""
        with self._one_at_a_time:
            self._process.stop()
            return self._process.new_log()

    def read_cpus(self) -> CpuReading:
        return read_cpus(self._processes())

    def _processes(self) -> set[psutil.Process]:
        ours = self._process.descendants()
        if self._outside_pid:
            with suppress(psutil.Error):
                root = psutil.Process(self._outside_pid)
                ours |= {root, *root.children(recursive=True)}
        return ours

    @cached_property
    def _outside_pid(self) -> int | None:
        """A container's first process, which is no child of ours. It is known once the server is up."""
        return self._staged.installed.outside_pid(self._name, self._environ)

    def _owns_the_port(self) -> bool:
        """Someone else may have taken the port during the boot, and may even serve the same model."""
        for process in self._processes():
            try:
                if any(c.laddr and c.laddr.port == self._claim.port for c in process.net_connections("tcp")):
                    return True
            except psutil.AccessDenied:  # it runs as a container's root, so we cannot list its sockets
                return True
            except psutil.Error:
                continue
        return False


def launch_for(wiring: Wiring, slot: Slot, staged: Staged) -> Launch:
    server, site = wiring.part.server, wiring.site
    weights = {"HF_HUB_OFFLINE": "1", **staged.env}
    private = {"DO_NOT_TRACK": "1", "PYTHONUNBUFFERED": "1", **weights, **_engine_env(wiring, site.scratch)}
    if staged.compile_cache:
        private |= get_engine(str(server.engine)).compile_cache_env(staged.compile_cache)
    if staged.installed.snapshot:
        private[IMPORT_MARK] = site.import_mark
    wiring_env = {}
    if server.router or server.nodes > 1:
        wiring_env = weights | _engine_env(wiring, scratch=None) if server.is_worker else weights
    return Launch(
        name=f"sweep-{server.id[:8]}-{uuid.uuid4().hex[:8]}",
        runtime=replace(server.runtime, mounts=(*staged.mounts, *server.runtime.mounts)),
        argv=(
            *(nsys_command(site) if server.profiler == "nsys" else ()),
            *wiring.command(staged.dialect),
        ),
        env=server.env | wiring.additions.env,
        private_env=private,
        gpu_ids=slot.gpu_ids,
        peer_gpu_ids=slot.peer_gpu_ids,
        cpus=server_cpus(server, slot, staged.dialect) if server.is_worker else slot.server_cpus,
        folders=staged.folders,
        scratch=site.scratch,
        listens_at=(site.host, site.port),
        wiring_env=wiring_env,
    )


def guarded(launch: Launch, installed: Installed, wiring: Wiring, environ: Mapping[str, str]) -> Command:
    """The launch's command. A worker that listens on the network keeps its control routes to its own node."""
    server = wiring.part.server
    if not server.is_worker or wiring.site.host == LOOPBACK:
        return installed.command(launch, environ)
    engine = get_engine(str(server.engine))
    flags, env = engine.guard_settings({**environ, **launch.env})
    if engine.guard_folder:
        installed = Overlay.on(installed, engine.guard_folder, "guard")
    argv = (*launch.argv, *engine.flag_words(flags))
    return installed.command(replace(launch, argv=argv, env={**launch.env, **env}), environ)


def _engine_env(wiring: Wiring, scratch: str | None) -> dict[str, str]:
    """Keeps the engine's own sockets on loopback, unless its ranks or its KV must reach another node."""
    server, site = wiring.part.server, wiring.site
    engine, is_wide = get_engine(str(server.engine)), server.nodes > 1
    address = site.address if is_wide or server.role in ("prefill", "decode") else LOOPBACK
    # Each dp rank makes a process group of its own, so they cannot all meet in one scratch file.
    if is_wide or (server.layout and server.layout.dp > 1):
        scratch = None
    return engine.private_env(address, scratch) | _interface_env(site.address if is_wide else LOOPBACK)


def server_cpus(server: Server, slot: Slot, dialect: Dialect) -> tuple[int, ...]:
    """The slot's CPUs, or none if pinning would get in the way of the engine's own NUMA binding."""
    engine, numa_nodes = get_engine(str(server.engine)), count_numa_nodes(slot.real_gpu_ids)
    return () if engine.binds_cpus_itself(server.flags, server.env, numa_nodes, dialect) else slot.server_cpus


def _interface_env(address: str) -> dict[str, str]:
    """Gloo and NCCL would otherwise pick a network interface by the node's name."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(candidate.address == address for candidate in addresses):
            return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}
    return {}


def nsys_command(site: Site) -> tuple[str, ...]:
    """Goes before a worker's command. It records only between the engine's own start and stop."""
    return (
        *("nsys", "profile", f"--output={site.profile_folder}/trace", "--trace-fork-before-exec=true"),
        *("--cuda-graph-trace=node", "--capture-range=cudaProfilerApi", "--capture-range-end=stop"),
    )


def finished_files(site: Site, wait_s: float) -> dict[str, bytes]:
    """The files by name. A profiler may still be writing when the engine says that it has stopped."""
    folder, deadline, sizes = Path(site.profile_folder), time.monotonic() + wait_s, dict[Path, int]()
    while time.monotonic() < deadline:
        before, sizes = sizes, {file: file.stat().st_size for file in folder.iterdir() if file.is_file()}
        if sizes == before and any(file.match(pattern) for file in sizes for pattern in _TRACES):
            break
        time.sleep(_QUIET_S)
    return {file.name: file.read_bytes() for file in sizes}
