"""Python packages that are laid over a runtime of any kind, as Dynamo is over an engine's image."""

import shutil
import sys
from collections.abc import Generator, Mapping
from pathlib import Path

from sweep.core.paths import cache_dir
from sweep.core.redact import hide_argv
from sweep.model import Runtime, digest
from sweep.runtimes.base import Installed, Overlay, alone_with, own_architecture, run_to_end


def packages_folder(runtime: Runtime, environ: Mapping[str, str], architecture: str) -> Path:
    return cache_dir(environ) / "packages" / digest(runtime.packages, sys.version_info[:2], architecture)


def lacks_packages(runtime: Runtime, environ: Mapping[str, str], architecture: str) -> bool:
    return bool(runtime.packages) and not packages_folder(runtime, environ, architecture).exists()


def download_packages(
    runtime: Runtime, environ: Mapping[str, str], architecture: str
) -> Generator[str, None, None]:
    if not lacks_packages(runtime, environ, architecture):
        return
    from uv import find_uv_bin

    folder, names = packages_folder(runtime, environ, architecture), " ".join(hide_argv(runtime.packages))
    with alone_with(folder):
        if folder.exists():
            return
        yield f"Installing {names} into {folder}. This is done once."
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        install = [find_uv_bin(), "pip", "install", "--no-deps", "--python", sys.executable]
        if architecture != own_architecture():
            install.append(f"--python-platform={architecture}-manylinux_2_35")
        list(run_to_end([*install, f"--target={partial}", *runtime.packages], environ, f"Installing {names}"))
        partial.rename(folder)


def with_packages(installed: Installed, runtime: Runtime, environ: Mapping[str, str]) -> Installed:
    """The packages must have been downloaded."""
    if not runtime.packages:
        return installed
    folder = packages_folder(runtime, environ, own_architecture())
    versions = " ".join(sorted(path.stem for path in folder.glob("*.dist-info")))
    return Overlay.on(installed, folder, versions)
