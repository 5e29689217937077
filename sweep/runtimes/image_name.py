"""The parts of an image's name, such as vllm/vllm-openai:nightly."""

import re
from dataclasses import dataclass
from typing import Self

DOCKER_HUB = "docker.io"
# A version, a date or a commit, as in v0.27.0, nightly-dev-20261230 and nightly-5e35a6f4.
_NAMES_ONE_BUILD = re.compile(r"^v?\d+\.\d+\.\d+|\d{4}-\d\d-\d\d|^\d\d\.\d\d\b|(?=[a-f]*\d)[\da-f]{7}")
_PLATFORMS = {"x86_64": "amd64", "aarch64": "arm64"}


@dataclass(frozen=True)
class ImageName:
    registry: str
    repository: str
    tag: str
    digest: str | None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Also reads enroot's spelling, docker://REGISTRY#NAME:TAG."""
        name, _, digest = text.removeprefix("docker://").replace("#", "/").partition("@")
        registry, slash, rest = name.partition("/")
        if not (slash and ("." in registry or ":" in registry or registry == "localhost")):
            registry, rest = DOCKER_HUB, name
        repository, _, tag = rest.partition(":")
        if registry == DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        return cls(registry, repository, tag or "latest", digest or None)

    @property
    def moves(self) -> bool:
        """Whether the name is expected to stand for another image tomorrow, as `latest` and `nightly` are."""
        return not (self.digest or _NAMES_ONE_BUILD.search(self.tag))

    def reference(self, pin: str | None = None) -> str:
        """What to ask the registry for: a digest if there is one, or else the tag."""
        return pin or self.digest or self.tag

    def for_docker(self, pin: str | None = None) -> str:
        """With its registry, as Podman assumes none."""
        separator = "@" if pin or self.digest else ":"
        return f"{self.registry}/{self.repository}{separator}{self.reference(pin)}"

    def for_enroot(self, pin: str | None = None) -> str:
        """A digest stands in the tag's place, which every version of enroot accepts."""
        registry = "" if self.registry == DOCKER_HUB else f"{self.registry}#"
        return f"docker://{registry}{self.repository}:{self.reference(pin)}"


def platform_of(architecture: str) -> str:
    """A registry's word for what `uname -m` prints."""
    return _PLATFORMS.get(architecture, architecture)


def architecture_of(platform: str) -> str:
    return next((name for name, known in _PLATFORMS.items() if known == platform), platform)
