"""An image's name, what a registry says about that image, and why it may say nothing."""

import base64
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from http.client import HTTPException
from typing import Any, Self
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

DOCKER_HUB = "docker.io"
# A version, a date or a commit, as in v0.27.0, nightly-dev-20261230 and nightly-5e35a6f4.
_NAMES_ONE_BUILD = re.compile(r"^v?\d+\.\d+\.\d+|\d{4}-\d\d-\d\d|^\d\d\.\d\d\b|(?=[a-f]*\d)[\da-f]{7}")
_PLATFORMS = {"x86_64": "amd64", "aarch64": "arm64"}
_ACCEPT = (
    "application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.oci.image.index.v1+json, "
    "application/vnd.docker.distribution.manifest.v2+json, application/vnd.oci.image.manifest.v1+json"
)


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


def expiry_warning(image: str) -> str | None:
    """Says so if the image is one night's build. The tag `nightly` itself moves on, and so never expires."""
    name = ImageName.parse(image)
    if "nightly" not in name.tag or name.moves:
        return None
    return (
        f"{image} is one night's build, which its registry may delete. vLLM's are kept for about 14 days. "
        "Pin a release, or keep a copy with `python -m sweep stage`."
    )


def platform_of(architecture: str) -> str:
    """A registry's word for what `uname -m` prints."""
    return _PLATFORMS.get(architecture, architecture)


def architecture_of(platform: str) -> str:
    return next((name for name, known in _PLATFORMS.items() if known == platform), platform)


class Reason(Enum):
    """Each value matches what Docker, Podman and enroot print, since their exit statuses do not tell."""

    NO_ROUTE = (
        r"dial tcp|timed out|timeout|deadline exceeded|no such host|connection (refused|reset)|x509"
        r"|curl: \(\d+\)|toomanyrequests|pinging container registry"
        r"|(code|status):? (429|5\d\d)"
    )
    NO_LOGIN = (
        r"unauthorized|access denied|(?<!permission )denied: |is denied|forbidden|no basic auth credentials"
        r"|invalid username/password|Authenticating with user: \S+$"
    )
    NO_IMAGE = (
        r"manifest unknown|name unknown|no such manifest|404:? Not Found"
        r"|(manifest for|reference) .* not found"
    )


_HTTP_REASONS = {401: Reason.NO_LOGIN, 403: Reason.NO_LOGIN, 404: Reason.NO_IMAGE}


class RegistryError(Exception):
    def __init__(self, reason: Reason, said: str) -> None:
        super().__init__(reason, said)
        self.reason, self.said = reason, said

    @classmethod
    def read(cls, said: str) -> Self | None:
        """None if the tool failed for another reason, such as a full disk."""
        reason = next((reason for reason in Reason if re.search(reason.value, said, re.IGNORECASE)), None)
        return cls(reason, said) if reason else None


@dataclass(frozen=True)
class Offer:
    """An image in a registry. A tool does not always tell every part."""

    digest: str | None = None
    config_digest: str | None = None
    size_bytes: int | None = None  # compressed
    architectures: tuple[str, ...] = ()


def read_index(index: Mapping[str, Any], architecture: str) -> Offer:
    """An index lists one image for each architecture. The digest is None if ours is not among them."""
    digests = {entry.get("platform", {}).get("architecture"): entry["digest"] for entry in index["manifests"]}
    offered = tuple(architecture_of(name) for name in digests if name not in (None, "unknown"))
    return Offer(digests.get(platform_of(architecture)), architectures=offered)


def size_of(manifest: Mapping[str, Any]) -> int | None:
    return sum(layer["size"] for layer in manifest.get("layers") or ()) or None


class RegistryClient:
    """Asks what enroot cannot: an image's size and architecture and, before version 4, its digest."""

    def __init__(self, name: ImageName, login: tuple[str, str] | None, scheme: str, wait_s: float) -> None:
        host = "registry-1.docker.io" if name.registry == DOCKER_HUB else name.registry
        self._url, self._wait_s = f"{scheme}://{host}/v2/{name.repository}", wait_s
        self._basic = login and f"Basic {base64.b64encode(':'.join(login).encode()).decode()}"
        self._authorization: str | None = None

    def describe(self, reference: str, architecture: str) -> Offer:
        try:
            content = self._get(f"manifests/{reference}")
            if "manifests" in (index := json.loads(content)):
                if not (offer := read_index(index, architecture)).digest:
                    return offer
                content = self._get(f"manifests/{offer.digest}")
            manifest = json.loads(content)
            config_digest = manifest["config"]["digest"]
            platform = json.loads(self._get(f"blobs/{config_digest}"))["architecture"]
        except HTTPError as error:
            raise RegistryError(_HTTP_REASONS.get(error.code, Reason.NO_ROUTE), str(error)) from None
        except (OSError, HTTPException, ValueError, KeyError) as error:
            raise RegistryError(Reason.NO_ROUTE, str(error)) from None
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        return Offer(digest, config_digest, size_of(manifest), (architecture_of(platform),))

    def _get(self, path: str) -> bytes:
        try:
            return self._open(f"{self._url}/{path}", self._authorization)
        except HTTPError as error:
            if error.code != 401 or self._authorization:
                raise
            self._authorization = self._answer(error.headers.get("WWW-Authenticate", ""))
        return self._open(f"{self._url}/{path}", self._authorization)

    def _answer(self, challenge: str) -> str | None:
        if not challenge.startswith("Bearer"):
            return self._basic
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        realm = fields.pop("realm")
        if not realm.startswith(("https://", self._url.partition("//")[0])):
            raise ValueError(f"The registry asks for a login at {realm}, which is not secure.")
        grant = json.loads(self._open(f"{realm}?{urlencode(fields)}", self._basic))
        return f"Bearer {grant.get('token') or grant['access_token']}"

    def _open(self, url: str, authorization: str | None) -> bytes:
        request = Request(url, headers={"Accept": _ACCEPT})
        if authorization:  # Blobs are redirected to a storage service, which must not get the login.
            request.add_unredirected_header("Authorization", authorization)
        with urlopen(request, timeout=self._wait_s) as reply:
            return bytes(reply.read())
