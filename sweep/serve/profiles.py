"""Where a worker's profiler writes its trace, and how the trace is collected."""

import time
from pathlib import Path

from sweep.engines.base import Site

_QUIET_S = 2
_TRACES = ("*.json", "*.json.gz", "*.nsys-rep")


def nsys_command(site: Site) -> tuple[str, ...]:
    """Goes before a worker's command. It records only between the engine's own start and stop."""
    return (
        *("nsys", "profile", f"--output={site.profile_folder}/trace", "--trace-fork-before-exec=true"),
        *("--cuda-graph-trace=node", "--capture-range=cudaProfilerApi", "--capture-range-end=stop"),
    )


def finished_files(site: Site, wait_s: float) -> dict[str, bytes]:
    """The files by name. A profiler may still be writing when the engine says that it has stopped."""
    folder, deadline, sizes = Path(site.profile_folder), time.monotonic() + wait_s, dict[Path, int]()
    while time.monotonic() < deadline:
        before, sizes = sizes, {file: file.stat().st_size for file in folder.iterdir() if file.is_file()}
        if sizes == before and any(file.match(pattern) for file in sizes for pattern in _TRACES):
            break
        time.sleep(_QUIET_S)
    return {file.name: file.read_bytes() for file in sizes}
