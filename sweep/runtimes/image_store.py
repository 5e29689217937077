"""Which image a name stands for in this run. The rules are the same for every container tool."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

from sweep.core.files import cache_dir, write_text
from sweep.core.words import counted
from sweep.model import digest
from sweep.runtimes.base import (
    CommandFailed,
    Download,
    Finding,
    Installed,
    RuntimeUnavailable,
    Unchecked,
    run_to_end,
)
from sweep.runtimes.registry import DOCKER_HUB, ImageName, Offer, Reason, RegistryError

MAX_LOOKUP_S = 8
MAX_UNCACHED_LOOKUP_S = 45  # With no image to fall back on, a slow registry is worth the wait.
_STAGED_FOR_HOURS = 24  # for so long, `stage` answers for a moving tag on nodes that cannot ask its registry


class Tool(NamedTuple):
    name: str
    version: tuple[int, ...] = ()


@dataclass(frozen=True)
class Image:
    """An image that is here: in the tool's own store, or as a file."""

    location: str  # the id in the store, or the file's path
    digest: str | None = None
    built_at: float | None = None
    current_at: float | None = None  # when its registry last gave it for the tag
    config_digest: str | None = None
    in_registry: bool = True
    staged_at: float | None = None  # when `stage` last found it current, unless it has failed to since

    @property
    def pin(self) -> str | None:
        return self.digest if self.in_registry else None

    @property
    def age(self) -> str:
        times = {"was built": self.built_at, "was last known to be current": self.current_at}
        return " and ".join(
            f"{event} {_ago(moment)}" for event, moment in times.items() if moment is not None
        )


class ImageUnavailable(RuntimeUnavailable):
    """Neither the registry nor the cache gives the image."""


class ImageStore(ABC):
    """One tool's copies of one image, for one architecture."""

    def __init__(self, tool: Tool, image: str, environ: Mapping[str, str], architecture: str) -> None:
        self.tool, self.version = tool
        self.image, self.environ, self.architecture = image, environ, architecture
        self.name = ImageName.parse(image)
        self.folder = cache_dir(environ) / "images"

    def obtain(self, pin: str | None) -> Generator[str, None, Image]:
        """The pinned image or else the tag's current one, downloaded if it is not here."""
        if image := self._settled(pin):
            return image
        try:
            image = yield from self._fetch(pin)
        except RegistryError as error:
            image = self._fall_back(error, pin)
            yield self._falling_back(error, image)
            return image
        if not pin:
            known = self._remembered()
            staged_at = known.staged_at if known and known.digest == image.digest else None
            image = replace(image, current_at=time.time(), staged_at=staged_at)
            self._remember(image)
        return image

    def obtain_for_later(self, pin: str | None) -> Generator[str, None, Image]:
        """For `stage`. Its answer about a moving tag replaces the last one, even if it is a failure."""
        if not self.name.moves or self._settled(pin):
            return (yield from self.obtain(pin))
        if known := self._remembered():
            self._remember(replace(known, staged_at=None))
        image = yield from self.obtain(pin)
        if image.current_at:
            self._remember(replace(image, staged_at=image.current_at))
            yield (
                f"For {_STAGED_FOR_HOURS} hours, nodes that cannot reach {self.name.registry} take this "
                f"image for {self.image}. After that, name it as server.image={self.image}@{image.digest}."
            )
        return image

    def cached(self, pin: str | None) -> Image | None:
        return self._settled(pin) or (None if pin else self._last_known())

    def check(self, pin: str | None) -> Iterator[Finding]:
        if self._settled(pin):
            return
        try:
            yield from self._check_offer(self._describe(pin))
        except RegistryError as error:
            yield Unchecked(self._falling_back(error, self._fall_back(error, pin)))

    @abstractmethod
    def install(self, image: Image) -> Generator[str, None, Installed]:
        """Makes the image ready to start on this node."""

    @abstractmethod
    def share(self, image: Image) -> Generator[str, None, None]:
        """Makes sure that the cache folder holds the image."""

    @abstractmethod
    def _own(self) -> Image | None:
        """The image, if the user made it: no registry is asked about it, and no pin applies."""

    @abstractmethod
    def _find(self, pin: str) -> Image | None: ...

    @abstractmethod
    def _describe(self, pin: str | None) -> Offer: ...

    @abstractmethod
    def _fetch(self, pin: str | None) -> Generator[str, None, Image]: ...

    @abstractmethod
    def _holds(self, offer: Offer) -> bool: ...

    @abstractmethod
    def _how_to_log_in(self) -> str: ...

    def _last_known(self) -> Image | None:
        """What the tag stood for when it was last fetched."""
        return self._remembered()

    def _settled(self, pin: str | None) -> Image | None:
        """The image, if it is known without asking a registry."""
        wanted = pin or self.name.digest
        return self._own() or (self._find(wanted) if wanted else None)

    def _lookup_s(self) -> float:
        return MAX_LOOKUP_S if self._last_known() else MAX_UNCACHED_LOOKUP_S

    def _check_offer(self, offer: Offer) -> Iterator[Finding]:
        self._require_architecture(offer.architectures)
        if self._holds(offer):
            return
        yield Download(self.image, str(self.folder), offer.size_bytes)
        if not offer.architectures and self.architecture != "x86_64":
            yield Unchecked(f"Whether {self.image} is built for {self.architecture} shows once it is staged.")

    def _fall_back(self, error: RegistryError, pin: str | None) -> Image:
        """The cached image that takes the place of one that the registry did not give."""
        if not self.name.digest and (image := self._last_known()):
            # An image that no registry ever gave us was built here. Docker Hub refuses names that it lacks.
            unheard_of = error.reason == Reason.NO_LOGIN and self.name.registry == DOCKER_HUB
            if image.current_at is None and (unheard_of or (error.reason == Reason.NO_IMAGE and not pin)):
                return replace(image, in_registry=False)
            if not pin:
                self._require_current(error, image)
                return image
        remedy = {
            Reason.NO_ROUTE: "Run `python -m sweep stage` with this cache folder where there is one.",
            Reason.NO_LOGIN: f"Check the name, and log in: {self._how_to_log_in()}.",
            Reason.NO_IMAGE: "Check server.image.",
        }[error.reason]
        if pin:
            remedy += " To use the tag's current image instead of this run's, add refresh_images=true."
        said = error.said.rstrip(".")
        raise ImageUnavailable(f"{self._trouble(error, pin)}, and the image is not cached ({said}).", remedy)

    def _require_current(self, error: RegistryError, image: Image) -> None:
        """A nightly that measured yesterday's image would report that nothing has changed."""
        if self.name.moves and time.time() - (image.staged_at or 0) > _STAGED_FOR_HOURS * 3600:
            raise ImageUnavailable(
                f"{self._trouble(error, None)}, and that tag may have moved. The cached image {image.age}.",
                "Run `python -m sweep stage` with this cache folder where the registry gives the image, or "
                f"choose the cached one with server.image={self.image}@{image.digest}.",
            )

    def _falling_back(self, error: RegistryError, image: Image) -> str:
        return f"{self._trouble(error, None)}, so the cached image is used. It {image.age}."

    def _trouble(self, error: RegistryError, pin: str | None) -> str:
        registry, image = self.name.registry, self.name.for_docker(pin) if pin else self.image
        return {
            Reason.NO_ROUTE: f"There is no route to {registry} for {image}",
            Reason.NO_LOGIN: f"The registry {registry} refuses access to {image}",
            Reason.NO_IMAGE: f"The registry {registry} has no image {image}",
        }[error.reason]

    def _require_architecture(self, offered: Sequence[str]) -> None:
        if offered and self.architecture not in offered:
            raise RuntimeUnavailable(
                f"The image {self.image} is built for {' and '.join(offered)}, "
                f"and the nodes' architecture is {self.architecture}.",
                f"Set server.image to an image for {self.architecture}.",
            )

    def _download(self, argv: Sequence[str], doing: str) -> Generator[str, None, None]:
        try:
            yield from run_to_end(argv, self.environ, doing, report_silence=True)
        except CommandFailed as failure:
            raise RegistryError.read(failure.output) or failure from None

    def _file(self, image_digest: str, suffix: str) -> Path:
        label = self.name.repository.rpartition("/")[2]
        return self.folder / f"{label}-{image_digest.rpartition(':')[2][:32]}-{self.architecture}{suffix}"

    def _tag_file(self) -> Path:
        return self._file(digest(self.name.for_docker(), self.tool == "enroot"), ".json")

    def _remember(self, image: Image) -> None:
        write_text(self._tag_file(), json.dumps(asdict(image)), concurrent=True)

    def _remembered(self) -> Image | None:
        """The tag's image as any machine that shares the cache folder last saw it, if it is still here."""
        if not self._tag_file().exists():
            return None
        noted = Image(**json.loads(self._tag_file().read_text()))
        found = self._find(str(noted.digest))
        return found and replace(noted, location=found.location)


def _ago(moment: float) -> str:
    minutes = max(0, int(time.time() - moment) // 60)
    if minutes < 120:
        return f"{counted(minutes, 'minute')} ago"
    return f"{minutes // 60} hours ago" if minutes < 48 * 60 else f"{minutes // (24 * 60):,} days ago"
