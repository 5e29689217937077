"""Enroot's images: .sqsh files in the cache folder, and the roots that are unpacked from them."""

import hashlib
import re
import shutil
import socket
import subprocess
import uuid
from collections.abc import Generator, Mapping
from contextlib import suppress
from pathlib import Path

from sweep.core.errors import Failure
from sweep.core.status import Status
from sweep.model import digest
from sweep.runtimes.base import Installed, Unready, alone_with, ask, last_lines, run_to_end
from sweep.runtimes.enroot import Enroot
from sweep.runtimes.enroot_settings import (
    default_folders,
    import_folders,
    login_for,
    login_hosts,
    uses_http,
)
from sweep.runtimes.image_name import architecture_of
from sweep.runtimes.image_store import Image, ImageStore
from sweep.runtimes.registry import Offer, RegistryClient, RegistryError

_WRONG_ARCHITECTURE = re.compile(r"architecture doesn't match the requested one: (\w+)")
_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}


class EnrootStore(ImageStore):
    def __init__(self, tool: str, image: str, environ: Mapping[str, str], architecture: str) -> None:
        super().__init__(tool, image, environ, architecture)
        self._folders = default_folders(environ, self.folder)
        self.environ = {**environ, **self._folders}

    def install(self, image: Image) -> Generator[str, None, Installed]:
        build = image.digest or self._checksum(Path(image.location))
        root = yield from self._unpack(image.location, build)
        return Enroot(build, root, self._folders, pin=build if image.in_registry else None)

    def share(self, image: Image) -> Generator[str, None, None]:
        yield f"{self.image} is ready as {image.location}."

    def _own(self) -> Image | None:
        if not self.image.lower().endswith(".sqsh"):
            return None
        if not Path(self.image).is_file():
            raise Unready(f"There is no image file {self.image}.", "Correct server.image.")
        with Path(self.image).open("rb") as file:
            if file.read(4) != b"hsqs":
                raise Unready(f"{self.image} is not a squashfs image.", "Make it again with `enroot import`.")
        self._require_architecture(self._architectures_in(self.image))
        return Image(self.image, in_registry=False)

    def _find(self, pin: str) -> Image | None:
        if pin.startswith("sqsh:"):
            older = self._imported_by_name()
            return older if older and self._checksum(Path(older.location)) == pin else None
        if (file := self._file(pin, ".sqsh")).exists():
            return Image(str(file), pin)
        return self._imported_by_name() if pin == self.name.digest else None

    def _last_known(self) -> Image | None:
        return self._remembered() or self._imported_by_name()

    def _imported_by_name(self) -> Image | None:
        """Earlier versions kept one file for each name, and recorded its checksum as the build."""
        file = self.folder / f"{digest(self.image)}.sqsh"
        if file.exists() and self._architectures_in(str(file)) in ([], [self.architecture]):
            return Image(str(file), current_at=file.stat().st_mtime)
        return None

    def _describe(self, pin: str | None) -> Offer:
        wait_s = self._lookup_s()
        scheme = "http" if uses_http(self.environ) else "https"
        client = RegistryClient(self.name, login_for(self.name, self.environ), scheme, wait_s)
        answer = ask(["enroot", "digest", *self._address(pin)], self.environ, wait_s)
        if "Usage:" in answer.stdout + answer.stderr:  # The command came with enroot 4.
            return client.describe(self.name.reference(pin), self.architecture)
        if answer.returncode:
            said = last_lines(answer.stderr)
            raise RegistryError.read(said) or Unready(
                f"enroot cannot look up {self.image} ({said}).",
                "Check server.image, and that `enroot list` works for this user.",
            )
        found = answer.stdout.strip()
        if not self._holds(Offer(found)):
            with suppress(RegistryError):  # Enroot may have a proxy or a certificate that we lack.
                return client.describe(self.name.reference(pin), self.architecture)
        return Offer(found)

    def _fetch(self, pin: str | None) -> Generator[str, None, Image]:
        offer = self._describe(pin)
        self._require_architecture(offer.architectures)
        wanted = pin or self.name.digest or str(offer.digest)
        file = self._file(wanted, ".sqsh")
        with alone_with(file):
            if not file.exists():
                yield f"Importing {self.name.for_docker(wanted)} into {file}."
                yield from self._import(wanted, file)
        return Image(str(file), wanted)

    def _holds(self, offer: Offer) -> bool:
        return bool(offer.digest and self._find(offer.digest))

    def _how_to_log_in(self) -> str:
        hosts = " and ".join(login_hosts(self.name))
        return f"add `machine HOST login USER password KEY` for {hosts} to enroot's .credentials"

    def _address(self, pin: str | None) -> list[str]:
        return ["--arch", self.architecture, self.name.for_enroot(pin)]

    def _import(self, pin: str, file: Path) -> Generator[str, None, None]:
        partial = file.with_suffix(".partial")
        partial.unlink(missing_ok=True)
        with import_folders(self.environ, file) as folders:
            settings = [f"{name}={value}" for name, value in folders.items()]
            command = ["env", *settings, "enroot", "import", "--output", str(partial), *self._address(pin)]
            for line in self._download(command, f"Importing {self.image}"):
                if wrong := _WRONG_ARCHITECTURE.search(line):  # Enroot only warns.
                    self._require_architecture([architecture_of(wrong[1])])
                if not line.startswith("\t"):  # the statistics of mksquashfs
                    yield line
        partial.replace(file)

    def _unpack(self, file: str, build: str) -> Generator[str, None, str]:
        """Enroot also lists a root that it left half unpacked, so we mark each one that is whole."""
        self._roots()  # This makes enroot create the folder in which it keeps them.
        in_cache = Path(self._folders["XDG_DATA_HOME"], "enroot").exists()
        owner = digest(build, self.architecture, str(self.folder), None if in_cache else socket.gethostname())
        with alone_with(self.folder / f"sweep-{owner}"):
            for root in self._roots():
                if root.startswith(f"sweep-{owner}"):
                    if (self.folder / f"{root}.whole").exists():
                        return root
                    ask(["enroot", "remove", "--force", root], self.environ)
            root = f"sweep-{owner}-{uuid.uuid4().hex[:6]}"  # A site may wipe its roots, and not our marks.
            yield f"Unpacking {self.image}."
            create = ["enroot", "create", "--name", root, file]
            yield from run_to_end(create, self.environ, f"Unpacking {self.image}", reassure=True)
            (self.folder / f"{root}.whole").touch()
        return root

    def _roots(self) -> list[str]:
        answer = ask(["enroot", "list"], self.environ)
        if answer.returncode:
            raise Failure(Status.SETUP_FAILED, f"enroot list failed: {last_lines(answer.stderr)}")
        return answer.stdout.split()

    def _checksum(self, file: Path) -> str:
        note = self.folder / f"{digest(self.image, file.stat().st_mtime_ns)}.sha256"
        with alone_with(note):
            if not (note.exists() and note.stat().st_size):
                with file.open("rb") as content:
                    note.write_text(hashlib.file_digest(content, "sha256").hexdigest())
            return f"sqsh:{note.read_text()}"

    def _architectures_in(self, file: str) -> list[str]:
        """A .sqsh file does not state its architecture, but its programs do. Empty if unknown."""
        if not (unsquashfs := shutil.which("unsquashfs", path=self.environ.get("PATH"))):
            return []
        program = subprocess.run([unsquashfs, "-cat", file, "usr/bin/env"], capture_output=True).stdout
        machine = program.startswith(b"\x7fELF") and _ELF_MACHINES.get(
            int.from_bytes(program[18:20], "little")
        )
        return [machine] if machine else []
