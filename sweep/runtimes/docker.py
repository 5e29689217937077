"""Docker and Podman: the command that starts a container, their images, and archives of those."""

import json
import re
import resource
import tempfile
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from sweep.core.errors import Failure, Status
from sweep.core.files import replacing
from sweep.core.redact import hide_argv
from sweep.node.facts import has_amd_gpus
from sweep.node.process import Command
from sweep.runtimes import inside
from sweep.runtimes.base import (
    Finding,
    Installed,
    Launch,
    Unchecked,
    build_lock,
    last_lines,
    run_briefly,
    run_to_end,
)
from sweep.runtimes.image_store import Image, ImageStore, ImageUnavailable
from sweep.runtimes.registry import (
    Offer,
    Reason,
    RegistryError,
    architecture_of,
    platform_of,
    read_index,
    size_of,
)

# An archive loses the registry's digest but keeps its tags, so the digest travels in a tag.
_CARRIER = "localhost/inference-sweep"
_MAX_FILES = 524_288  # the hard limit that systemd gives Docker's daemon


@dataclass(frozen=True)
class Container(Installed):
    """Its `kind` is also the name of the program that runs it: docker or podman."""

    image: str  # an id, so that a tag that moves during a sweep changes nothing
    user: str = ""  # the one that the image asks for

    def command(self, launch: Launch, environ: Mapping[str, str]) -> Command:
        def run(image: str, own: list[str], env: Mapping[str, str]) -> list[str]:
            return [
                *(self.kind, "run", "--rm", "--network=host", "--ipc=host", *own),
                *(["--pid=host"] if launch.peer_gpu_ids else []),  # CUDA IPC names its peer by process id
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
        pid = run_briefly([self.kind, "inspect", "--format={{.State.Pid}}", name], environ).stdout.strip()
        return int(pid) if pid else None

    def _permissions(self) -> list[str]:
        # RDMA locks memory, and binding memory to a NUMA node is refused without SYS_NICE.
        options = ["--cap-add=IPC_LOCK", "--cap-add=SYS_NICE"]
        if self.kind == "docker" or _may_lock_all_memory():
            options.append("--ulimit=memlock=-1")
        if self.kind == "docker":  # containerd 2 gives a soft limit of 1,024, and every stream takes a file
            options.append(
                f"--ulimit=nofile={min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], _MAX_FILES)}"
            )
        if self.kind == "podman":
            # Eight workers outgrow its limit of 2,048 threads, and SELinux would refuse the mounts.
            options += ["--pids-limit=-1", "--security-opt=label=disable"]
        if self.user.partition(":")[0] not in ("", "0", "root"):
            options.append("--user=0")  # Another user could not write to the folders that we mount.
        return options

    def _gpu_options(self, launch: Launch) -> list[str]:
        if not launch.gpu_ids:
            return []
        if has_amd_gpus():
            return [
                "--device=/dev/kfd",
                "--device=/dev/dri",
                "--group-add=video",
                f"--env=ROCR_VISIBLE_DEVICES={inside.gpus(launch.gpu_ids)}",
            ]
        ids = inside.gpus(inside.nvidia_gpus(launch))
        choice = [f"--env={word}" for word in inside.assignments(inside.cuda_choice(launch))]
        if self.kind == "docker":
            return [f'--gpus="device={ids}"', *choice]  # Docker reads this as CSV, so the quotes are its own
        return [*(f"--device=nvidia.com/gpu={gpu_id}" for gpu_id in ids.split(",")), *choice]


def _may_lock_all_memory() -> bool:
    """Podman has no daemon, so it fails if asked for more than our own hard limit."""
    return resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] == resource.RLIM_INFINITY


class DockerStore(ImageStore):
    def check(self, pin: str | None) -> Iterator[Finding]:
        try:
            yield from super().check(pin)
        except ImageUnavailable as error:
            if self.tool != "docker":
                raise
            # The client asks without the daemon's proxy and mirrors, and older ones overlook OCI images.
            yield Unchecked(
                f"{error.problem.what} Docker's daemon may get it anyway. If not: {error.problem.remedy}"
            )

    def install(self, image: Image) -> Generator[str, None, Installed]:
        location = image.location
        if location.endswith(".tar"):
            yield f"Loading {self.image} from {location}."
            load = [self.tool, "load", "--input", location]
            yield from run_to_end(load, self.environ, f"Loading {self.image}", report_silence=True)
            location = self._carrier(str(image.digest))
        details = self._require(location)
        user = (details.get("Config") or {}).get("User") or ""
        return Container(str(image.digest), self.tool, details["Id"], user, pin=image.pin)

    def share(self, image: Image) -> Generator[str, None, None]:
        archive, carrier = self._file(str(image.digest), ".tar"), self._carrier(str(image.digest))
        with build_lock(archive):
            if not archive.exists():
                yield f"Saving {self.image} as {archive}."
                doing = f"Saving {self.image}"
                yield from run_to_end([self.tool, "tag", image.location, carrier], self.environ, doing)
                with replacing(archive) as partial:
                    save = [self.tool, "save", "--output", str(partial), carrier]
                    yield from run_to_end(save, self.environ, doing, report_silence=True)
                    partial.chmod(0o644)  # Docker writes it for its owner alone.
        if not image.in_registry:
            self._remember(image)

    def _settled(self, pin: str | None) -> Image | None:
        """An image built here under a registry's name has a digest too. A rebuild ends its pin."""
        tagged = self._stored(self.image) if pin and not self._tag_file().exists() else None
        if self.tool == "podman" and tagged and tagged.digest != pin:
            try:
                self._describe(None)
            except RegistryError as error:
                if error.reason == Reason.NO_IMAGE:
                    return replace(tagged, in_registry=False)
        return super()._settled(pin)

    def _own(self) -> Image | None:
        if not (details := self._inspect(self.image)):
            return None
        # Docker gives such an image no digest, and Podman files it under localhost.
        bare = self.image.removeprefix("localhost/")
        local_tags = {f"localhost/{bare}", f"localhost/{bare}:latest"} & set(details.get("RepoTags") or ())
        if details.get("RepoDigests") and not local_tags:
            return None
        self._require_architecture([architecture_of(details["Architecture"])])
        return replace(_image_of(details), in_registry=False)

    def _find(self, pin: str) -> Image | None:
        for name in (self.name.for_docker(pin), self._carrier(pin)):
            if image := self._stored(name):
                # A name with a digest is recorded like any other, by the digests that the store lists.
                return image if pin == self.name.digest else replace(image, digest=pin)
        if (archive := self._file(pin, ".tar")).exists():
            return Image(str(archive), pin)
        return None

    def _last_known(self) -> Image | None:
        """The user may have pulled or loaded a newer image than the one that we noted."""
        known = filter(None, (self._remembered(), self._stored(self.image)))
        return max(known, key=lambda image: image.built_at or 0, default=None)

    def _describe(self, pin: str | None) -> Offer:
        manifest, architectures = self._manifest(pin), tuple[str, ...]()
        if "manifests" in manifest:
            if not (offer := read_index(manifest, self.architecture)).digest:
                return offer
            manifest, architectures = self._manifest(offer.digest), offer.architectures
        return Offer(None, manifest.get("config", {}).get("digest"), size_of(manifest), architectures)

    def _fetch(self, pin: str | None) -> Generator[str, None, Image]:
        name = self.name.for_docker(pin)
        if self.tool == "podman" and not pin and (known := self._last_known()):
            # With no route, Podman's pull would wait for minutes. Docker's gives up within seconds.
            offer = self._describe(None)
            if offer.config_digest and offer.config_digest == known.config_digest and known.current_at:
                return known
        yield f"Pulling {name}."
        platform = f"--platform=linux/{platform_of(self.architecture)}"
        yield from self._download([self.tool, "pull", platform, name], f"Pulling {self.image}")
        details = self._require(name)
        self._require_architecture([architecture_of(details["Architecture"])])
        image = _image_of(details)
        return replace(image, digest=pin) if pin else image

    def _holds(self, offer: Offer) -> bool:
        known = self._last_known()
        return bool(known and offer.config_digest in (None, known.config_digest))

    def _how_to_log_in(self) -> str:
        return f"`{self.tool} login {self.name.registry}`"

    def _manifest(self, pin: str | None) -> dict[str, Any]:
        """Empty if the registry has the image but the tool cannot show it."""
        inspect = [self.tool, "manifest", "inspect", self.name.for_docker(pin)]
        if self.tool == "docker" and self.name.registry.startswith(("127.", "localhost:")):
            inspect.append("--insecure")  # The daemon allows plain HTTP on loopback, and the client does not.
        with self._login_environ() as environ:
            answer = run_briefly(inspect, environ, self._lookup_s())
        if not answer.returncode:
            return dict(json.loads(answer.stdout))
        # Podman shows only lists of OCI images. It refuses a single one, and quotes its manifest.
        if quoted := re.search(r'manifest blob (".*") as a "', answer.stderr):
            return dict(json.loads(json.loads(quoted[1])))
        if error := RegistryError.read(last_lines(answer.stderr)):
            raise error
        return {}

    @contextmanager
    def _login_environ(self) -> Iterator[dict[str, str]]:
        """Podman 4's `manifest inspect` overlooks REGISTRY_AUTH_FILE, but reads Docker's logins."""
        if self.tool != "podman" or not (logins := self.environ.get("REGISTRY_AUTH_FILE")):
            yield dict(self.environ)
            return
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").symlink_to(Path(logins).absolute())
            yield {**self.environ, "DOCKER_CONFIG": folder}

    def _carrier(self, pin: str) -> str:
        return f"{_CARRIER}:{pin.rpartition(':')[2]}-{self.architecture}"

    def _stored(self, name: str) -> Image | None:
        details = self._inspect(name)
        suits = details and details["Architecture"] == platform_of(self.architecture)
        return _image_of(details) if details and suits else None

    def _require(self, name: str) -> dict[str, Any]:
        if not (details := self._inspect(name)):
            raise Failure(
                Status.SETUP_FAILED, f"{self.tool} fetched {self.image}, but does not know it as {name}."
            )
        return details

    def _inspect(self, name: str) -> dict[str, Any] | None:
        answer = run_briefly([self.tool, "image", "inspect", name], self.environ)
        return None if answer.returncode else dict(json.loads(answer.stdout)[0])


def _image_of(details: dict[str, Any]) -> Image:
    tags = [tag.partition(":")[2] for tag in details.get("RepoTags") or () if tag.startswith(f"{_CARRIER}:")]
    carried = [f"sha256:{tag.partition('-')[0]}" for tag in tags]
    # An image for several architectures has two digests. Stored results hold the lesser.
    digests = carried or [name.partition("@")[2] for name in details.get("RepoDigests") or ()]
    built_at = datetime.fromisoformat(details["Created"]).timestamp() if details.get("Created") else 0
    config_digest = f"sha256:{details['Id'].removeprefix('sha256:')}"
    return Image(details["Id"], min(digests, default=details["Id"]), built_at, config_digest=config_digest)
