"""What a registry says about an image, and why it may say nothing."""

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

from sweep.runtimes.image_name import DOCKER_HUB, ImageName, architecture_of, platform_of

_ACCEPT = (
    "application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.oci.image.index.v1+json, "
    "application/vnd.docker.distribution.manifest.v2+json, application/vnd.oci.image.manifest.v1+json"
)


class Reason(Enum):
    """Each value matches what Docker, Podman, enroot and Python print in that case."""

    NO_ROUTE = (
        r"dial tcp|timed out|timeout|deadline exceeded|no such host|connection (refused|reset)|x509"
        r"|curl: \(\d+\)|urlopen error|toomanyrequests|pinging container registry"
        r"|(code|status|HTTP Error):? (429|5\d\d)"
    )
    NO_LOGIN = (
        r"unauthorized|access denied|(?<!permission )denied: |is denied|forbidden|no basic auth credentials"
        r"|invalid username/password|Authenticating with user: \S+$"
    )
    NO_IMAGE = (
        r"manifest unknown|name unknown|no such manifest|404:? Not Found"
        r"|(manifest for|reference) .* not found"
    )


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
        except (OSError, HTTPException, ValueError, KeyError) as error:
            raise RegistryError.read(str(error)) or RegistryError(Reason.NO_ROUTE, str(error)) from None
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
