"""The command that starts a container in enroot."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sweep.core.redact import hide_argv
from sweep.node.facts import has_amd_gpus
from sweep.node.process import Command
from sweep.runtimes import inside
from sweep.runtimes.base import Installed, Launch

_CONFIG = Path(__file__).with_name("enroot_start.sh")
# A login shell and the user's home would bring in settings and packages that the image does not have.
_ISOLATED = {"ENROOT_LOGIN_SHELL": "n", "ENROOT_MOUNT_HOME": "n"}


@dataclass(frozen=True)
class Enroot(Installed):
    kind: str = field(default="enroot", kw_only=True)
    root: str  # the name of the unpacked image
    folders: Mapping[str, str] = field(default_factory=dict)  # the variables by which enroot finds it

    def command(self, launch: Launch, environ: Mapping[str, str]) -> Command:
        restricted = _can_restrict_devices()
        visible = _visible_gpus(launch, restricted)
        settings = {**self.folders, **_ISOLATED, "ENROOT_RESTRICT_DEV": "y" if restricted else "n"}
        devices = [f"{device}:{device}" for device in inside.fabric_devices(launch)] if restricted else []

        def start(env: Mapping[str, str], scratch: bool) -> list[str]:
            mounts = [*devices, *inside.mounts(launch, scratch=scratch)]
            assignments = inside.assignments({**env, **visible})
            return [
                *("enroot", "start", "--rw", "--conf", str(_CONFIG)),
                *(word for mount in mounts for word in ("--mount", _fstab_line(mount))),
                *(word for assignment in assignments for word in ("--env", assignment)),
                *launch.runtime.options,
                *(self.root, *launch.argv),
            ]

        argv = start({**launch.private_env, **launch.env}, scratch=True)
        shown = ["env", *(f"{name}={value}" for name, value in settings.items())]
        shown += start(launch.typed_env, scratch=False)
        # Enroot's GPU hook prefers the host's variable to the container's.
        return Command(argv, {**environ, **settings, **visible, **inside.secrets(launch)}, hide_argv(shown))


def _can_restrict_devices() -> bool:
    """Enroot's small /dev has no place for AMD's GPUs, and it fails on a node that lacks these two."""
    return not has_amd_gpus() and all((inside.DEVICES / name).exists() for name in ("log", "mqueue"))


def _visible_gpus(launch: Launch, restricted: bool) -> dict[str, str]:
    if has_amd_gpus():
        return {"ROCR_VISIBLE_DEVICES": inside.gpus(launch)}
    if restricted or not launch.gpu_ids:
        return {"NVIDIA_VISIBLE_DEVICES": inside.gpus(launch) or "void"}
    # With the node's whole /dev, the container sees every GPU. CUDA chooses, as it does outside one.
    chosen = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(launch.gpu_ids)}
    return {"NVIDIA_VISIBLE_DEVICES": "all", **chosen}


def _fstab_line(mount: str) -> str:
    """With colons for spaces."""
    outside, place, *options = mount.replace(" ", r"\040").split(":")
    return f"{outside}:{place}:none:{','.join(['x-create=auto', 'rbind', *options])}"
