"""The command that starts a container in Docker or Podman."""

import resource
from collections.abc import Mapping
from dataclasses import dataclass

from sweep.core.redact import hide_argv
from sweep.node.facts import has_amd_gpus
from sweep.node.process import Command
from sweep.runtimes import inside
from sweep.runtimes.base import Installed, Launch, ask


@dataclass(frozen=True)
class Container(Installed):
    """Its `kind` is also the name of the program that runs it: docker or podman."""

    image: str  # an id, so that a tag that moves during a sweep changes nothing
    user: str = ""  # the one that the image asks for

    def command(self, launch: Launch, environ: Mapping[str, str]) -> Command:
        def run(image: str, own: list[str], env: Mapping[str, str]) -> list[str]:
            return [
                *(self.kind, "run", "--rm", "--network=host", "--ipc=host", *own),
                *self._permissions(),
                *self._gpu_options(launch),
                *(f"--device={device}" for device in inside.fabric_devices(launch)),
                *(f"--volume={mount}" for mount in inside.mounts(launch, scratch=bool(own))),
                *(f"--env={word}" for word in inside.assignments(env)),
                *launch.runtime.options,
                *(f"--entrypoint={launch.argv[0]}", image, *launch.argv[1:]),
            ]

        own = [f"--name={launch.name}"]
        if launch.cpus and self.kind == "docker":  # its daemon's children do not inherit our CPUs
            own.append(f"--cpuset-cpus={','.join(map(str, launch.cpus))}")
        argv = run(self.image, own, {**launch.private_env, **launch.env})
        shown = run(str(launch.runtime.image), [], launch.typed_env)
        cleanup = [self.kind, "rm", "--force", launch.name]
        return Command(argv, {**environ, **inside.secrets(launch)}, hide_argv(shown), cleanup)

    def outside_pid(self, name: str, environ: Mapping[str, str]) -> int | None:
        pid = ask([self.kind, "inspect", "--format={{.State.Pid}}", name], environ).stdout.strip()
        return int(pid) if pid else None

    def _permissions(self) -> list[str]:
        # RDMA locks memory, and binding memory to a NUMA node is refused without SYS_NICE.
        options = ["--cap-add=IPC_LOCK", "--cap-add=SYS_NICE"]
        if self.kind == "docker" or _may_lock_all_memory():
            options.append("--ulimit=memlock=-1")
        if self.kind == "podman":
            # Eight workers outgrow its limit of 2,048 threads, and SELinux would refuse the mounts.
            options += ["--pids-limit=-1", "--security-opt=label=disable"]
        if self.user.partition(":")[0] not in ("", "0", "root"):
            options.append("--user=0")  # Another user could not write to the folders that we mount.
        return options

    def _gpu_options(self, launch: Launch) -> list[str]:
        ids = inside.gpus(launch)
        if not ids:
            return []
        if has_amd_gpus():
            return [
                "--device=/dev/kfd",
                "--device=/dev/dri",
                "--group-add=video",
                f"--env=ROCR_VISIBLE_DEVICES={ids}",
            ]
        if self.kind == "docker":
            return [f'--gpus="device={ids}"']  # Docker reads this as CSV, so the quotes are its own
        return [f"--device=nvidia.com/gpu={gpu_id}" for gpu_id in ids.split(",")]


def _may_lock_all_memory() -> bool:
    """Podman has no daemon, so it fails if asked for more than our own hard limit."""
    return resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] == resource.RLIM_INFINITY
