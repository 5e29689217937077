"""The docs' commands run, and their references are whole."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sweep.columns.schema import ANSWERS, BOOTS, EVALS, POINTS, REQUESTS, SAMPLES
from sweep.config.run import Config
from sweep.config.schema import LoadSettings
from sweep.core.status import Status
from sweep.store.results import Results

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


def test_the_notebook_example_reads_many_runs(tmp_path):
    pytest.importorskip("duckdb")
    (tmp_path / "example.py").write_text(blocks("history", "python")[0])
    assert paste("python example.py", tmp_path).count("example") == 2


def documented_columns(*headings):
    """The lines of the tables under these headings of the results page."""
    sections = dict(re.findall(r"^#+ (.*)\n((?:(?!#).*\n)*)", page("results"), re.MULTILINE))
    return [line for heading in headings for line in sections[heading].splitlines() if line.startswith("| `")]


def line_for(field):
    notes = [field.metadata.get(key, b"").decode() for key in (b"unit", b"better", b"description")]
    kind = re.sub(r"item: |\[.*", "", re.sub(r"struct<.*>>", "struct>", str(field.type)))
    return f"| `{field.name}` | `{kind}` | {' | '.join(notes)} |"


SHARED = ("The server", "The outcome", "Where and when it ran")
POINT_SECTIONS = (
    "The point",
    "Requests and tokens",
    "Metrics",
    "The steady window",
    "Sessions",
    "The load generator",
    "Telemetry",
)


@pytest.mark.parametrize(
    ("schema", "headings"),
    [
        pytest.param(POINTS, (*SHARED, *POINT_SECTIONS), id="points"),
        pytest.param(EVALS, (*SHARED, "Columns of `evals.parquet`"), id="evals"),
        pytest.param(BOOTS, (*SHARED, "Columns of `boots.parquet`"), id="boots"),
        pytest.param(REQUESTS, ("Columns of `requests/`",), id="requests"),
        pytest.param(SAMPLES, ("Columns of `samples/`",), id="samples"),
        pytest.param(ANSWERS, ("Columns of `answers/`",), id="answers"),
    ],
)
def test_the_manual_describes_each_column_as_it_is_defined(schema, headings):
    assert set(documented_columns(*headings)) == set(map(line_for, schema))


def test_every_key_is_documented():
    manual = page("experiments") + page("load") + page("recipes") + page("sessions")
    keys = {*Config.model_fields, *LoadSettings.model_fields} - {"experiment"}
    assert [key for key in keys if not re.search(rf"\b{key}\b", manual)] == []


def test_every_status_is_documented():
    assert [status for status in Status if f"`{status}`" not in page("failures")] == []
