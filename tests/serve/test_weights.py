"""Weights come from a hub on loopback, through the real huggingface_hub."""

import os
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants, snapshot_download

from sweep.core.errors import Failure
from sweep.plan.plan import make_plan
from sweep.runtimes.staging import Pins, stage
from sweep.runtimes.weights import mounts_for_links
from tests.serve.booting import finish
from tests.serve.hub import TOKEN, toy_checkpoint

MODEL, DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct", "org/draft"
SHARD = "model-00001-of-00002.safetensors"


def staged(*overrides, pins=None):
    common = ["+exp=quickstart", "engine=vllm", "runtime=host", f"server.command={sys.executable} serve.py"]
    return finish(stage(make_plan([*common, *overrides]).works[0].server, os.environ, pins or Pins()))


def engine_reads(ready, name=MODEL):
    """A shard, found as an offline engine finds it."""
    folder = snapshot_download(name, cache_dir=ready.env["HF_HUB_CACHE"], local_files_only=True)
    return Path(folder, SHARD).read_bytes()


def test_the_revisions_of_the_checkpoint_and_its_draft_model_are_recorded(hub):
    commits = {name: hub.push(name, toy_checkpoint()) for name in (MODEL, DRAFT)}
    draft = [f"+server.args.speculative-config.model={DRAFT}", "+load.chat_template=true"]
    assert staged(*draft).revisions == commits


def test_a_pinned_run_keeps_its_revision_after_a_newer_run_has_moved_the_cache(hub):
    old = hub.push(MODEL, toy_checkpoint(b"old"))
    first = staged()
    new = hub.push(MODEL, toy_checkpoint(b"new"))
    second, resumed = staged(), staged(pins=Pins(revisions=first.revisions))
    assert [ready.revisions[MODEL] for ready in (first, second, resumed)] == [old, new, old]
    assert [engine_reads(ready)[:3] for ready in (first, second, resumed)] == [b"old", b"new", b"old"]


def test_a_fresh_node_downloads_the_pinned_revision_and_not_the_latest(hub):
    old = hub.push(MODEL, toy_checkpoint(b"old"))
    hub.push(MODEL, toy_checkpoint(b"new"))
    assert engine_reads(staged(pins=Pins(revisions={MODEL: old}))).startswith(b"old")


def test_a_mirror_that_makes_up_a_commit_still_gives_the_files_and_their_real_commit(hub):
    commit = hub.push(MODEL, toy_checkpoint())
    hub.made_up_commit = "7" * 40
    assert staged().revisions == {MODEL: commit}


def test_other_formats_are_left_on_the_hub_and_nothing_is_downloaded_twice(hub):
    hub.push(MODEL, toy_checkpoint() | {"pytorch_model.bin": b"1", "onnx/model.onnx": b"2"})
    staged(), staged()
    assert sorted(file for _, file in hub.downloads) == sorted(toy_checkpoint())


def test_an_offline_engine_does_not_miss_the_files_that_were_left_on_the_hub(hub):
    hub.push(MODEL, toy_checkpoint() | {"original/params.json": b"{}"})
    view = staged().env["HF_HUB_CACHE"]
    folder = snapshot_download(MODEL, cache_dir=view, local_files_only=True, allow_patterns="*.json")
    assert Path(folder, "config.json").exists()


def test_with_no_hub_a_whole_copy_is_used_and_half_a_copy_is_not(hub, monkeypatch):
    commit = hub.push(MODEL, toy_checkpoint())
    folder = staged().tokenizer
    monkeypatch.setattr(constants, "ENDPOINT", "http://127.0.0.1:1")
    assert staged().revisions == {MODEL: commit}
    (folder / SHARD).resolve().unlink()
    with pytest.raises(Failure, match=r"no whole copy.*python -m sweep stage"):
        staged()


def test_a_gated_repository_needs_a_token(hub):
    hub.push(MODEL, toy_checkpoint())
    hub.gated.add(MODEL)
    with pytest.raises(Failure, match=r"gated.*HF_TOKEN"):
        staged()
    assert engine_reads(staged(f"+server.env.HF_TOKEN={TOKEN}"))


def test_a_snapshot_given_as_a_folder_brings_its_blobs_and_its_revision(hub):
    commit = hub.push(MODEL, toy_checkpoint())
    snapshot = staged().tokenizer
    ready, blobs = staged(f"+weights.{MODEL}={snapshot}"), snapshot.parents[1] / "blobs"
    assert ready.mounts == (f"{blobs}:{blobs}",)
    assert ready.revisions == {str(snapshot): commit}


def test_links_are_followed_as_a_container_would_read_them(tmp_path):
    real = tmp_path / "hub/repo/snapshots/abc"
    for folder in (real, tmp_path / "hub/repo/blobs", tmp_path / "disk", tmp_path / "a/b"):
        folder.mkdir(parents=True)
    (tmp_path / "disk/shard").touch()
    (tmp_path / "hub/repo/blobs/1").symlink_to(tmp_path / "disk/shard")
    (real / SHARD).symlink_to("../../blobs/1")
    (tmp_path / "a/b/model").symlink_to(real)
    assert mounts_for_links(tmp_path / "a/b/model") == [
        f"{tmp_path}/disk:{tmp_path}/disk",
        f"{tmp_path}/hub/repo/blobs:{tmp_path}/a/blobs",
    ]


def test_the_compile_cache_outlives_a_boot_and_belongs_to_one_build(hub, tmp_path):
    hub.push(MODEL, toy_checkpoint())
    (tmp_path / "source/vllm").mkdir(parents=True)
    (tmp_path / "source/vllm/__init__.py").touch()
    first, again, other = staged(), staged(), staged(f"server.source={tmp_path / 'source'}")
    assert first.compile_cache == again.compile_cache != other.compile_cache
    assert first.compile_cache in first.folders
    assert Path(first.compile_cache).is_relative_to(tmp_path / "cache")


def test_pods_on_one_named_node_share_a_compile_cache(hub, monkeypatch):
    def cache_of(pod, node):
        monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", pod, "6", "1", "x86_64")))
        monkeypatch.setenv("SWEEP_NODE_NAME", node)
        return staged().compile_cache

    hub.push(MODEL, toy_checkpoint())
    assert cache_of("gpus-x7k2p", "a") == cache_of("gpus-9qd4m", "a") != cache_of("gpus-9qd4m", "b")
