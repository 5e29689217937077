"""One server's life on one node: claim, start, wait, verify, measure, stop."""

import os
import tempfile
import time
import uuid
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import psutil

from sweep.engines import get_engine
from sweep.engines.base import Rendezvous
from sweep.errors import Failure
from sweep.gpus import ask, handle_of
from sweep.load.target import Target
from sweep.load.tokenizer import Tokenizer
from sweep.redact import scrub, secrets_in
from sweep.serve.bench import Assignment, Bench, Subject
from sweep.serve.claim import Claim
from sweep.serve.client_runner import client_runner
from sweep.serve.control import Control
from sweep.serve.events import Described, Event, Failed, Logged, now
from sweep.serve.node import Slot
from sweep.serve.process import Process
from sweep.serve.runtimes.base import Launch
from sweep.serve.staging import Staged

_LOOPBACK = "127.0.0.1"


class Boot:
    """Making one claims the slot, or raises Failure. `run` then does the rest, and needs no Ray."""

    def __init__(
        self, assignment: Assignment, slot: Slot, staged: Staged, environ: Mapping[str, str] = os.environ
    ) -> None:
        self._assignment, self._slot, self._staged = assignment, slot, staged
        self._environ = {**environ, **staged.env}
        self._server, self._timeouts = assignment.work.server, assignment.timeouts
        self._engine = get_engine(str(self._server.engine))
        self._claim = Claim(slot, self._timeouts.drain_s)
        self.port = self._claim.port

    def run(self, meeting: Rendezvous | None = None) -> Iterator[Event]:
        """Rank 0 measures. Other ranks only keep their part of the server alive."""
        scratch = tempfile.mkdtemp(prefix="sweep-")
        launch = self._launch(scratch, meeting)
        command = self._staged.installed.command(launch, self._environ)
        stop_s, cpus = self._timeouts.stop_s, self._slot.server_cpus
        with self._claim, Process(command, stop_s, cpus, self._claim.locks, scratch) as process:
            yield Described(self._origin() | {"server_command": list(command.shown)})
            failure = None
            try:
                events = self._follow(process) if meeting and meeting.rank else self._lead(process, launch)
                for event in events:
                    if text := process.new_log():
                        yield Logged(text)
                    if event:
                        yield event
            except Failure as error:
                failure = Failed(error.status, scrub(error.message, secrets_in(command.argv, command.env)))
            process.stop()
            yield Logged(process.new_log())
            if failure:
                yield failure

    def _launch(self, scratch: str, meeting: Rendezvous | None) -> Launch:
        server, engine, slot = self._server, self._engine, self._slot
        flags = {"host": _LOOPBACK, "port": self.port}
        private = {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        private |= self._staged.env
        if meeting and server.layout:
            flags |= engine.rank_flags(server.layout, meeting)
            private |= engine.private_env(slot.address, None) | _interface_env(slot.address)
        else:
            private |= engine.private_env(_LOOPBACK, scratch) | _interface_env(_LOOPBACK)
        words = [word for name, value in flags.items() for word in engine.words(name, value)]
        return Launch(
            name=f"sweep-{server.id[:8]}-{uuid.uuid4().hex[:8]}",
            runtime=replace(server.runtime, mounts=(*self._staged.mounts, *server.runtime.mounts)),
            argv=(*server.argv, *words),
            env=server.env,
            private_env=private,
            gpu_ids=slot.gpu_ids,
            cpus=slot.server_cpus,
            folders=self._staged.folders,
            scratch=scratch,
        )

    def _origin(self) -> dict[str, object]:
        slot, installed = self._slot, self._staged.installed
        handle = handle_of(slot.gpu_ids[0]) if slot.gpu_ids and not slot.virtual else None
        return {
            "runtime": installed.kind,
            "revisions": dict(self._staged.revisions),
            "gpu_name": handle and ask("nvmlDeviceGetName", handle),
            "driver_version": handle and ask("nvmlSystemGetDriverVersion"),
        }

    def _follow(self, process: Process) -> Iterator[None]:
        while (status := process.exit_status(wait_s=0.5)) is None:
            yield None
        raise Failure(
            "rank_died", f"Its rank on {self._slot.node} exited with status {status}: {process.cause()}"
        )

    def _lead(self, process: Process, launch: Launch) -> Iterator[Event | None]:
        server, staged = self._server, self._staged
        target = Target(f"http://{_LOOPBACK}:{self.port}", str(server.served_name), server.api_key)
        runner = client_runner(staged.installed, replace(launch, cpus=self._slot.load_cpus), self._environ)
        with ExitStack() as stack:
            _pin(self._slot.load_cpus, stack)
            control = stack.enter_context(closing(Control(target, self._engine)))
            bench = stack.enter_context(Bench(self._assignment, target.model, runner))
            tokenizer = Tokenizer.from_folder(staged.tokenizer) if staged.tokenizer else Tokenizer.toy()
            background = ThreadPoolExecutor(1)
            stack.callback(background.shutdown, wait=False)
            prompts = background.submit(bench.prepare, tokenizer)
            yield from self._wait_until_ready(process, control)
            self._require_our_own(process, launch.name)
            context = self._verify(process, control)
            yield Described({"ready_at": now(), "engine_version": self._engine.version(control.fetch)})
            prompts.result()
            # One node's share of a server's energy would be a wrong figure.
            metered = () if self._slot.virtual or server.nodes > 1 else self._slot.gpu_ids
            subject = Subject(target, control, context, metered, lambda: _death(process, control), True)
            try:
                yield from bench.run(subject)
            except Failure as failure:
                if cause := _death(process, control):
                    raise Failure("server_died", f"The server died at its first request: {cause}") from None
                status = "probe_failed" if failure.status == "unreachable" else failure.status
                raise Failure(status, failure.message) from None

    def _wait_until_ready(self, process: Process, control: Control) -> Generator[None, None, None]:
        began = time.monotonic()
        while not control.healthy():
            waited = time.monotonic() - began
            if (status := process.exit_status(wait_s=min(0.02 + waited / 20, 0.5))) is not None:
                cause = process.cause()
                kind = "port_taken" if "address already in use" in cause.lower() else "boot_failed"
                raise Failure(kind, f"The server exited with status {status} while booting: {cause}")
            if waited > self._timeouts.boot_s:
                raise Failure(
                    "boot_timeout",
                    f"The server was not ready after {self._timeouts.boot_s:g} s (timeouts.boot_s). "
                    f"Its log says: {process.cause()}",
                )
            yield None

    def _require_our_own(self, process: Process, name: str) -> None:
        """Someone else may have taken the port while we booted, and may serve the same model."""
        ours = process.descendants()
        if pid := self._staged.installed.outside_pid(name, self._environ):
            with suppress(psutil.Error):
                ours |= {psutil.Process(pid), *psutil.Process(pid).children(recursive=True)}
        hidden = False
        for member in ours:
            try:
                if any(c.laddr and c.laddr.port == self.port for c in member.net_connections("tcp")):
                    return
            except psutil.AccessDenied:  # a container's root, whose sockets we cannot list
                hidden = True
            except psutil.Error:
                continue
        if not hidden:
            raise Failure("port_taken", f"Another program answers on port {self.port}. It was left running.")

    def _verify(self, process: Process, control: Control) -> int | None:
        """Refuses a server that is not what the plan says, and returns its context length."""
        layout = self._server.layout
        if layout and (difference := self._engine.layout_difference(layout, control.fetch, process.log())):
            raise Failure("layout_mismatch", f"The server's layout is not the plan's: {difference}.")
        models = (control.fetch("/v1/models") or {}).get("data") or [{}]
        return models[0].get("max_model_len") or self._server.context


def _death(process: Process, control: Control) -> str | None:
    if process.exit_status() is None and control.healthy():
        return None
    process.exit_status(wait_s=2)  # gives it time to log why
    return process.cause()


def _pin(cpus: Sequence[int], stack: ExitStack) -> None:
    if cpus:
        stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        os.sched_setaffinity(0, cpus)


def _interface_env(address: str) -> dict[str, str]:
    """Gloo and NCCL otherwise pick an interface by the host's name."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(candidate.address == address for candidate in addresses):
            return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}
    return {}
