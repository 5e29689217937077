"""The docs' commands run, and their references are whole."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sweep.plan.config import Config
from sweep.plan.schema import LoadSettings
from sweep.store.results import Results
from sweep.store.schema import POINTS, REQUESTS

ROOT = Path(__file__).parents[2]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


def paste(block, folder, **variables):
    shutil.copytree(ROOT / "results/example", folder / "results/example", dirs_exist_ok=True)
    env = os.environ | variables | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    run = subprocess.run(["bash", "-euc", block], cwd=folder, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


@pytest.mark.parametrize("block", blocks("recipes", "sh"), ids=lambda block: block.split()[-1])
def test_a_recipe_runs(block, stand_in, tmp_path):
    url, tokenizer = stand_in
    assert paste(block, tmp_path, URL=url, TOKENIZER=str(tokenizer))
    for folder in re.findall(r"results_dir=(\S+)", block):
        assert {row["status"] for row in Results.open(tmp_path / folder).points} == {"ok"}


def test_the_example_files_plan(tmp_path):
    for block in blocks("experiments", "yaml"):
        if name := re.match(r"# (my_conf/\S+)", block):
            (tmp_path / name[1]).parent.mkdir(parents=True)
            (tmp_path / name[1]).write_text(block)
    command = blocks("experiments", "sh")[0].strip()
    assert "31 points on 5 servers" in paste(command, tmp_path)
    assert "Qwen/Qwen3-8B" in paste(f"{command} model=qwen3_8b hardware=l40s runtime=host", tmp_path)


def test_the_python_example_reads_the_example(tmp_path):
    (tmp_path / "example.py").write_text(blocks("results", "python")[0])
    assert "output_throughput" in paste("python example.py", tmp_path)


def test_every_column_and_key_is_documented():
    spreads = re.compile(r"(mean|median|std|p9[09.]+)_(ttft|tpot|itl|e2el)_ms|.*_throughput_per_gpu")
    columns = [name for name in (*POINTS.names, *REQUESTS.names) if not spreads.fullmatch(name)]
    assert [name for name in columns if f"`{name}`" not in page("results")] == []
    manual = page("experiments") + page("load") + page("recipes")
    keys = {*Config.model_fields, *LoadSettings.model_fields} - {"experiment"}
    assert [key for key in keys if not re.search(rf"\b{key}\b", manual)] == []


def test_every_failure_status_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "sweep").rglob("*.py"))
    statuses = set(re.findall(r'Fail(?:ure|ed)\(\s*"(\w+)"', source))
    assert len(statuses) > 10
    assert [status for status in statuses if f"`{status}`" not in page("failures")] == []
