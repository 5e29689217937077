"""The project works when it is installed away from its checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from sweep.store.results import Results

ROOT = Path(__file__).parents[2]


@pytest.mark.packaging
@pytest.mark.timeout(900)
@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_plans_and_rehearses(origin, tmp_path):
    def run(*argv):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.run(
            argv, cwd=tmp_path, env=env, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    uv, python = find_uv_bin(), tmp_path / "env/bin/python"
    requirement = f"inference-sweep @ git+{ROOT.as_uri()}"
    if origin == "wheel":
        run(uv, "build", "--out-dir", tmp_path, ROOT)  # the wheel is built from the source distribution
        [requirement] = tmp_path.glob("*.whl")
    run(uv, "venv", "--python", sys.executable, "env")
    run(uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", python, requirement)
    assert str(tmp_path) in run(python, "-c", "import sweep; print(sweep.__file__)")
    assert len(run(python, "-m", "sweep", "plan", "+exp=minimax_m3_mtp", "--json").splitlines()) == 122
    run(python, "-m", "sweep", "+exp=quickstart", "cluster=rehearsal")
    assert [row["status"] for row in Results.open(tmp_path / "results/quickstart").points] == ["ok"] * 3
    assert (tmp_path / "results/quickstart/report.html").exists()
