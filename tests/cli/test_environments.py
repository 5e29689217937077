"""An unusual but harmless environment works, and a harmful one gets a sentence."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from sweep.cluster.ray_settings import private_folder
from sweep.core.errors import UsageError
from sweep.store.results import Results

SWEEP = (sys.executable, "-m", "sweep")


def test_a_run_needs_no_standard_stream(stand_in, tmp_path):
    url, tokenizer = stand_in
    small = ("isl=8", "osl=2", "concurrency=1", f"results_dir={tmp_path}")
    command = (*SWEEP, "+exp=endpoint", f"url={url}", f"tokenizer={tokenizer}", *small)
    assert subprocess.run(["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *command]).returncode == 0
    assert [row["status"] for row in Results.open(tmp_path).points] == ["ok"]


def test_output_to_a_full_disk_is_a_sentence():
    with Path("/dev/full").open("w") as full:
        run = subprocess.run([*SWEEP, "--help"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (run.returncode, run.stderr) == (1, "error: [Errno 28] No space left on device\n")


@pytest.mark.parametrize(("length", "is_used"), [(24, True), (36, False)])
def test_rays_sockets_fit_whatever_ray_tmpdir_is(monkeypatch, capsys, length, is_used):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        monkeypatch.setenv("RAY_TMPDIR", wanted := f"{short}/".ljust(length, "x"))
        with socket.socket(socket.AF_UNIX) as listener:
            folder = Path(private_folder())
            sockets = folder / "session_2026-01-01_00-00-00_000000_4194303/sockets"
            sockets.mkdir(parents=True)
            listener.bind(str(sockets / "plasma_store"))
        shutil.rmtree(folder)
    assert folder.is_relative_to(wanted) == is_used == ("RAY_TMPDIR" not in capsys.readouterr().err)


def test_a_ray_tmpdir_that_cannot_be_written_is_named(monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", os.devnull)
    with pytest.raises(UsageError, match="RAY_TMPDIR"):
        private_folder()
