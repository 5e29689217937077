"""`check` and `stage`, against a hub on loopback."""

import resource
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import constants

from sweep.store.results import Results
from tests.serve.hub import TOKEN, toy_checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SOUND = ["+exp=quickstart", "hardware=cpu", "runtime=host", f"server.command={sys.executable} serve.py"]


@pytest.fixture(autouse=True)
def model(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return hub.push(MODEL, toy_checkpoint())


def folder_of(tmp_path, files):
    (tmp_path / "weights").mkdir()
    for name, content in files.items():
        (tmp_path / "weights" / name).write_bytes(content)
    return f"+weights.{MODEL}={tmp_path / 'weights'}"


def test_a_sound_experiment_passes_and_nothing_is_downloaded_or_written(cli, hub, tmp_path):
    status, out, _ = cli("check", *SOUND)
    assert status == 0
    assert "Found no problem." in out
    assert f"Still to download:\n- {MODEL}" in out
    assert "Not checked:\n- The flags" in out
    assert not hub.downloads
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ([f"+weights.{MODEL}=/nope"], "There is no folder /nope"),
        (["tokenizer=org/nope"], "the tokenizer of org/nope: the hub has no such repository"),
        (["+server.args.revision=nope"], "no longer has that revision"),
        (["server.command=no-such-engine serve"], "sglang is not installed here"),
        (["runtime=enroot", "server.image=/nope.sqsh"], "/nope.sqsh"),
        (["hardware=b200"], "needs GPUs that are not here: 1 x b200"),
        (["results_dir=/dev/null/results"], "/dev/null/results cannot be written"),
        (["cache_dir=/dev/null/cache"], "Set cache_dir"),
        (["cluster=ray", "cluster.address=127.0.0.1:1"], "Cannot reach a Ray cluster"),
    ],
)
def test_a_problem_is_named(cli, overrides, named):
    status, out, _ = cli("check", *SOUND, *overrides)
    assert status == 2
    assert named in out.partition("Problems:")[2].partition("\n\n")[0]


def test_a_missing_container_tool_is_named(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    status, out, _ = cli("check", *SOUND, "runtime=container", "server.image=localhost/engine")
    assert status == 2
    assert "podman" in out.lower()
    assert "installed" in out


def test_every_problem_is_listed_at_once_with_its_remedy(cli, hub, monkeypatch):
    hub.gated.add(MODEL)
    monkeypatch.setattr("sweep.evals.gsm8k.SOURCE", "http://127.0.0.1:1")
    status, out, _ = cli("check", *SOUND, "hardware=b200", "eval=gsm8k_sglang")
    assert status == 2
    assert "Found 3 problems." in out
    for remedy in ("set HF_TOKEN", "hardware=NAME", "eval.gsm8k_sglang.data"):
        assert remedy in out


def test_a_token_opens_a_gated_repository_and_is_not_shown(cli, hub):
    hub.gated.add(MODEL)
    status, out, err = cli("check", *SOUND, f"+server.env.HF_TOKEN={TOKEN}")
    assert status == 0
    assert TOKEN not in out + err


@pytest.mark.parametrize(
    ("lacking", "named"),
    [
        ("tokenizer.json", "tokenizer=NAME_OR_DIR"),
        ("model-00002-of-00002.safetensors", "lacks 1 of its files"),
    ],
)
def test_a_weights_folder_that_is_not_whole_is_named(cli, tmp_path, lacking, named):
    files = {name: content for name, content in toy_checkpoint().items() if name != lacking}
    status, out, _ = cli("check", *SOUND, folder_of(tmp_path, files))
    assert status == 2
    assert named in out


@pytest.mark.parametrize("command", ["check", "stage"])
def test_too_little_disk_is_found_before_any_download(cli, hub, tmp_path, command):
    hub.claimed_sizes["model-00001-of-00002.safetensors"] = 2 * shutil.disk_usage(tmp_path).total
    status, out, err = cli(command, *SOUND)
    assert status == 2
    assert "too little" in out + err
    assert not hub.downloads


def test_a_low_file_limit_is_named():
    check = subprocess.run(
        [sys.executable, "-m", "sweep", "check", *SOUND, "concurrency=512"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
        capture_output=True,
        text=True,
    )
    assert check.returncode == 2
    assert "ulimit -Hn) of 256" in check.stdout


def test_on_a_login_node_the_gpus_are_said_to_be_unchecked(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    status, out, _ = cli("check", *SOUND, "hardware=b200", "cluster=ray")
    assert status == 0
    assert "GPUs and file limits were not checked" in out


def test_after_stage_a_check_passes_with_no_hub(cli, model, monkeypatch, tmp_path):
    status, out, _ = cli("stage", *SOUND, "hardware=b200", f"cache_dir={tmp_path / 'shared'}")
    assert status == 0
    assert f"{MODEL} is at revision {model} in {tmp_path / 'shared/hub'}" in out
    monkeypatch.setattr(constants, "ENDPOINT", "http://127.0.0.1:1")
    assert cli("check", *SOUND, f"cache_dir={tmp_path / 'shared'}")[0] == 0
    assert cli("check", *SOUND, f"cache_dir={tmp_path / 'empty'}")[0] == 2


def test_stage_goes_on_past_a_download_that_fails(cli, hub):
    status, _, err = cli("stage", *SOUND, "server.command=no-such-engine serve", "tokenizer=org/nope")
    assert status == 2
    assert "org/nope" in err
    assert (MODEL, "config.json") in hub.downloads


def test_a_run_downloads_no_weights_for_a_server_that_cannot_start(hub, tmp_path):
    run = [sys.executable, "-m", "sweep", *SOUND, "tokenizer=/nope"]
    assert subprocess.run(run, capture_output=True).returncode == 1
    rows = Results.open(tmp_path / "results/quickstart").points
    assert {(row["status"], "/nope" in row["error"]) for row in rows} == {("setup_failed", True)}
    assert not hub.downloads
