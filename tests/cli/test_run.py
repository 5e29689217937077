"""The whole command, as a user runs it."""

import os
import pty
import resource
import subprocess
import sys
from collections import Counter

import pyarrow.parquet as pq
import pytest

from sweep.store.files import read_table
from sweep.store.results import Results

SWEEP = (sys.executable, "-m", "sweep")


def sweep(*argv, **options):
    return subprocess.run([*SWEEP, *map(str, argv)], capture_output=True, text=True, **options)


@pytest.mark.slow
def test_the_mtp_grid_is_rehearsed_whole_and_then_boots_nothing(tmp_path):
    command = (
        "+exp=minimax_m3_mtp",
        "cluster=rehearsal",
        f"results_dir={tmp_path}",
        "+server.env.HF_TOKEN=hf_abcdefg",
    )
    first = sweep(*command)
    assert first.returncode == 0, first.stdout + first.stderr
    results = Results.open(tmp_path)
    assert Counter((row["status"], row["simulated"]) for row in results.points) == {("ok", True): 122}
    assert Counter(row["status"] for row in results.evals) == {"ok": 18}
    assert len(results.boots) == len(list((tmp_path / "logs").iterdir())) == 24
    assert all(row["max_concurrent_requests"] <= row["concurrency"] for row in results.points)
    assert {",".join(row["gpu_ids"]) for row in results.points} == {"0,1,2,3", "4,5,6,7", "0,1,2,3,4,5,6,7"}
    assert len(pq.read_table(tmp_path / "requests")) == sum(row["num_requests"] for row in results.points)
    assert "simulated" in (tmp_path / "report.md").read_text().splitlines()[0].lower()
    assert all(row["log"].startswith(f"logs/{row['hardware']}_vllm_tp{row['tp']}") for row in results.boots)
    assert "\x1b" not in first.stdout and str(tmp_path / "points.parquet") in first.stdout
    for path in (path for path in tmp_path.rglob("*") if path.is_file()):
        content = str(pq.read_table(path).to_pylist()) if path.suffix == ".parquet" else path.read_text()
        assert "hf_abcdefg" not in content, path

    again = sweep(*command)
    assert again.returncode == 0 and "Booting" not in again.stdout
    assert Results.open(tmp_path).points == results.points


@pytest.mark.slow
def test_an_arm_that_answers_wrongly_keeps_its_rows_marked_and_fails_the_run(tmp_path):
    run = sweep(
        "+exp=minimax_m3_prefill_graph",
        "cluster=rehearsal",
        f"results_dir={tmp_path}",
        "repeats=2",
        "+only.dp_attention=false",
        "+arms.breakable.env.SWEEP_STAND_IN=wrong_answers",
    )
    results = Results.open(tmp_path)
    assert run.returncode == 1 and "check_failed" in run.stdout
    assert Counter((row["arm"], row["status"], row["checks_passed"]) for row in results.points) == {
        ("baseline", "ok", True): 6,
        ("breakable", "ok", False): 6,
    }
    assert [boot["arm"] for boot in results.boots] == ["baseline", "breakable", "breakable", "baseline"]
    assert len({(row["node"], *row["gpu_ids"]) for row in results.points}) == 1
    (tmp_path / "report.md").unlink()
    assert sweep("report", tmp_path).returncode == 0
    assert "--cuda-graph-backend-prefill breakable" in (tmp_path / "report.md").read_text()


@pytest.mark.slow
def test_a_rehearsals_printed_commands_need_no_file_and_share_no_folder(tmp_path, conf, cli):
    folder = conf(eval__mine="kind: canary\nprotocol: inferencex\nquestions: 4\n")
    overrides = ("+exp=endpoint", "cluster=rehearsal", "concurrency=2", "eval=mine", "+arms.b.args.x=1")
    run = sweep("--config-dir", folder, *overrides, f"results_dir={tmp_path}/r")
    assert run.returncode == 0 and "mine · inferencex-2 protocol · c=2" in run.stdout
    results = Results.open(tmp_path / "r")
    folders = {word for row in results.points for word in row["load_command"] if "results_dir=" in word}
    assert len(folders) == 2
    for row in results.evals:
        assert "canary at c=2" in cli("plan", *row["eval_command"][3:])[1]


@pytest.fixture
def endpoint(stand_in, tmp_path):
    url, tokenizer = stand_in
    return "+exp=endpoint", f"url={url}", f"tokenizer={tokenizer}", "isl=8", f"results_dir={tmp_path}/r"


def test_a_full_disk_is_a_clear_error_and_the_run_resumes(endpoint, tmp_path):
    def fill_at_20_kb():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    assert sweep(*endpoint, "osl=2", "concurrency=1").returncode == 0
    [saved] = Results.open(tmp_path / "r").points
    full = sweep(*endpoint, "osl=2", "concurrency=[1,2,3]", preexec_fn=fill_at_20_kb)
    assert (
        full.returncode == 1 and "Earlier rows are intact" in full.stderr and "Traceback" not in full.stderr
    )
    assert Results.open(tmp_path / "r").points == [saved]
    assert sweep(*endpoint, "osl=2", "concurrency=[1,2,3]").returncode == 0
    points = Results.open(tmp_path / "r").points
    assert [row["concurrency"] for row in points] == [1, 2, 3]
    earlier = read_table(tmp_path / "r/superseded/points.parquet")  # an endpoint is measured again
    assert saved["row_id"] in earlier["row_id"].to_pylist()


def test_a_terminal_gets_a_live_panel(endpoint):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([*SWEEP, *endpoint, "osl=2"], stdout=theirs, env=env) as run:
        os.close(theirs)
        screen = b""
        with (
            pytest.raises(OSError),
            os.fdopen(ours, "rb", buffering=0) as terminal,
        ):  # a closed terminal raises
            while True:
                screen += terminal.read(4096)
    assert run.returncode == 0
    assert b"2/3 points" in screen and b" left" in screen and b"output tok/s" in screen


def test_a_command_is_printed_whole_in_any_locale(tmp_path):
    (tmp_path / "exp").mkdir()
    (tmp_path / "exp/mine.yaml").write_text(
        "defaults: [minimax_m3_mtp]\nrecipe: {name: {args: {served-model-name: Zoë}}}", encoding="utf-8"
    )
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}
    plan = sweep("plan", "--config-dir", tmp_path, "+exp=mine", env=ascii_only, encoding="utf-8")
    assert "--served-model-name 'Zoë'" in plan.stdout, plan.stderr
