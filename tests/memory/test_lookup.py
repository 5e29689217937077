import json
import os
import socket
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from huggingface_hub import constants

from sweep.core.files import cache_dir, hub_cache
from sweep.memory.checkpoint import Checkpoint
from sweep.memory.lookup import Checkpoints
from tests.memory.checkpoints import CONFIGS, QWEN_235B, write_checkpoint
from tests.serve.hub import TOKEN

NAME = "org/model"
SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
FILES = {"config.json": json.dumps(CONFIGS["llama"]).encode(), **dict.fromkeys(SHARDS, b"0" * 5000)}


@pytest.fixture(autouse=True)
def _from_the_hub(monkeypatch):
    monkeypatch.delenv("SWEEP_PLAN_FROM_HUB")


def test_the_hub_is_asked_once_and_sends_no_weights(hub):
    hub.push(NAME, FILES)
    for _ in range(2):
        found = Checkpoints().find(NAME)
        assert (found.config, found.file_bytes) == (CONFIGS["llama"], 10_000)
    assert hub.downloads == [(NAME, "config.json")]
    assert not hub_cache(os.environ).exists()


def test_an_old_answer_is_renewed_and_is_kept_if_the_hub_is_gone(hub):
    def layers_a_week_later():
        for path in (cache_dir() / "checkpoints").iterdir():
            os.utime(path, (0, time.time() - 7 * 86400))
        return len(Checkpoints().find(NAME).shape.layers)

    hub.push(NAME, FILES)
    Checkpoints().find(NAME)
    hub.push(NAME, FILES | {"config.json": json.dumps(CONFIGS["llama"] | {"num_hidden_layers": 9}).encode()})
    assert layers_a_week_later() == 9
    hub.commits.clear()
    assert layers_a_week_later() == 9


def test_a_whole_copy_in_the_hubs_cache_is_read_at_its_revision(hub):
    repository = hub_cache(os.environ) / "models--org--model"
    (write_checkpoint(repository / "snapshots/abc", CONFIGS["phi3"]) / "model.safetensors").write_bytes(
        bytes(2000)
    )
    (repository / "refs").mkdir()
    (repository / "refs/v1").write_text("abc")
    hub.push(NAME, FILES)
    assert Checkpoints().find(NAME, "v1").shape.architecture == "phi3" and not hub.downloads
    assert Checkpoints().find(NAME).shape.architecture == "llama"


def test_a_gated_checkpoint_is_read_as_soon_as_there_is_a_token(hub):
    hub.push(NAME, FILES)
    hub.gated.add(NAME)
    assert "gated" in Checkpoints().find(NAME).unread
    assert Checkpoints().find(NAME, token=TOKEN).unread is None
    assert not any(TOKEN in path.read_text() for path in (cache_dir() / "checkpoints").iterdir())


def test_a_silent_hub_is_waited_for_once(hub, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert "did not answer" in Checkpoints(wait_s=0.1).find(NAME).unread
        monkeypatch.setattr("sweep.memory.lookup._ask", lambda *_: Checkpoint(NAME, unread="it was asked"))
        assert "did not answer" in Checkpoints().find("org/other").unread
        assert Checkpoints(wait_s=30).find(NAME).unread == "it was asked"


def test_a_hub_that_had_only_the_rest_of_the_time_is_asked_by_the_next_plan(hub, monkeypatch):
    clock = iter([0, 4, 4, 5, 5, 6])
    monkeypatch.setattr("sweep.memory.lookup.time", SimpleNamespace(monotonic=clock.__next__, time=time.time))
    answers = [Checkpoint(NAME), TimeoutError(), Checkpoint("org/other")]
    monkeypatch.setattr("sweep.memory.lookup._within", Mock(side_effect=answers))
    checkpoints = Checkpoints()
    assert not checkpoints.find(NAME).unread and checkpoints.find("org/other").unread
    assert not Checkpoints().find("org/other").unread


def test_a_hub_that_is_down_is_not_tried_again(hub, monkeypatch, capfd):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert "did not give its config" in Checkpoints().find(NAME).unread
    assert capfd.readouterr().err == ""


def test_the_hub_is_left_alone_when_it_is_turned_off(hub, monkeypatch):
    hub.push(NAME, FILES)
    assert Checkpoints(asks_hub=False).find(NAME).unread
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Checkpoints().find(NAME).unread and not hub.downloads


def test_files_count_before_the_index_and_the_index_before_a_typed_size(tmp_path):
    def weights():
        return Checkpoints().find(str(tmp_path), weights_gb=3).shape.weights.total

    write_checkpoint(tmp_path, CONFIGS["llama"])
    assert weights() == pytest.approx(3e9)
    write_checkpoint(tmp_path, CONFIGS["llama"], weights_gb=2)
    (tmp_path / "absent.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert weights() == pytest.approx(2e9)
    (tmp_path / "absent.safetensors").write_bytes(bytes(5000))
    (tmp_path / "consolidated.safetensors").write_bytes(bytes(5000))
    assert weights() == pytest.approx(5000)


def test_an_index_that_gives_the_size_before_quantisation_is_not_believed(tmp_path):
    write_checkpoint(tmp_path, QWEN_235B, weights_gb=471)
    assert Checkpoints().find(str(tmp_path)).shape.weights.total == pytest.approx(236e9, rel=0.01)


@pytest.mark.parametrize("text", ["", "{", "[]", "{}", "\xff"])
def test_a_damaged_config_is_unread_and_a_damaged_index_is_passed_over(tmp_path, text):
    (write_checkpoint(tmp_path, CONFIGS["llama"]) / "model.safetensors.index.json").write_text(
        text, "latin-1"
    )
    assert Checkpoints().find(str(tmp_path)).shape.architecture == "llama"
    (tmp_path / "config.json").write_text(text, "latin-1")
    assert "config.json" in Checkpoints().find(str(tmp_path)).unread
