"""A user's own kinds, on a real Ray cluster whose nodes with GPUs cannot read the user's folder."""

import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.cluster.network import Cluster
from tests.cluster.sweeps import Drill

pytestmark = pytest.mark.multinode

OWN = Path(__file__).parents[1] / "data/own_kinds"
ARM = "+arms.broken.env.SWEEP_STAND_IN=wrong_answers"


def test_they_run_on_a_node_that_shares_no_disk(network, tmp_path):
    folder = shutil.copytree(OWN, tmp_path / "my_conf")
    # This package is the driver's and the head's, and the last node lacks it.
    (packages := tmp_path / "packages").mkdir()
    (packages / "rare_package.py").touch()
    code = folder / "eval/capitals.py"
    code.write_text(f"import sys; sys.path.append('{packages}')\nimport rare_package\n{code.read_text()}")

    def hiding(*folders):
        mounts = "".join(f"mount -t tmpfs none {each}; " for each in folders)
        enter = ("unshare", "--mount", "sh", "-ec", f'{mounts}exec "$@"', "sh")
        assert subprocess.run([*enter, "test", "-e", code]).returncode == 1
        return SimpleNamespace(start=lambda *argv, **options: network.start(*enter, *argv, **options))

    cluster = Cluster(network, head_options=("--num-gpus=1", "--labels=ray.io/accelerator-type=H100"))
    cluster.add(network=hiding(folder))
    cluster.add(network=hiding(folder, packages))
    run = Drill(tmp_path / "run")
    run.words = [
        *("--config-dir", str(folder), "+exp=quickstart", "hardware=b200", "engine=vllm", "concurrency=2"),
        *("workload=tickets", "load.long_share=1", "load.client_processes=2"),
        *("simulate=true", "eval=capitals", ARM, "cluster.nodes=3", f"results_dir={run.results_dir}"),
    ]
    cluster.sweep(run).finish(1)

    assert {(row["arm"], row["status"], row["score"]) for row in run.results.evals} == {
        ("baseline", "ok", 1),
        ("broken", "check_failed", 0),
    }
    points = [row for row in run.results.points if row["arm"] == "baseline"]
    assert {(row["workload"], row["status"], row["total_output_tokens"]) for row in points} == {
        ("tickets", "ok", 8 * 64)
    }
    assert "is left out. " in run.output and "line 2: ModuleNotFoundError" in run.output
    [verdict] = [
        line
        for line in (run.results_dir / "report.md").read_text().splitlines()
        if "worse" in line and "capitals" in line
    ]
    assert "| 8 |" in verdict
