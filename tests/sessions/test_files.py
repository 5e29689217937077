"""Reading sessions: the forms that they come in, and what is refused."""

import gzip
import json
import os
import subprocess
import sys

import pytest

from sweep.core.errors import UsageError
from sweep.plan.plan import make_plan
from sweep.workloads.sessions import files
from tests.serve.hub import Hub
from tests.sessions.traces import call, plan_for, subagent, trace, write

GOOD = trace(call(0, 2), call(2, 3), id="good")


def test_a_folder_a_list_and_json_lines_give_the_same_point(tmp_path):
    records, folder = [GOOD, GOOD | {"id": "other"}], tmp_path / "folder"
    (folder / ".cache").mkdir(parents=True)
    (folder / ".cache/notes.json").write_text("{}")
    (folder / "LICENSE").write_text("Not a session.")
    (folder / "a.json").write_text("\ufeff" + json.dumps(records[0], indent=1), newline="\r\n")
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(json.dumps(records[1]).encode()))
    (tmp_path / "list.json").write_text(json.dumps(records))
    points = [
        plan_for(path).points[0] for path in (folder, tmp_path / "list.json", write(tmp_path, *records))
    ]
    assert len({point.id for point in points}) == 1 and points[0].load.num_requests == 4
    assert plan_for(write(tmp_path, GOOD, GOOD | {"system_tokens": 9})).points[0].id != points[0].id


@pytest.mark.parametrize(
    ("record", "why"),
    [
        (
            trace(call(0, 1), call(1, 2) | {"in": 3}),
            r"requests\[1\]: 2 hash_ids of 16 tokens each are too many",
        ),
        (trace(call(0, 1), call(-1, 2)), r"requests\[1\]: t should be a number >= 0"),
        (trace(call(float("nan"), 1)), r"requests\[0\]: t should be"),
        (trace(call(0, 1) | {"in": 10**9}), r"requests\[0\]: in should be a whole number <= 16000000"),
        (trace(call(0, 1), subagent("a", 1, {"t": 0})), r"requests\[1\].requests\[0\]: it lacks the key in"),
        (trace(call(0, 1), subagent("a", 1, subagent("b", 1))), "cannot have sub-agents of its own"),
        (trace(), "its main agent makes no call"),
        (trace(call(0, 1), hash_id_scope="global"), "hash_id_scope should be 'local'"),
        ({"input_length": 5}, "it needs 'requests'"),
        ({"messages": [{"content": "hi"}]}, r"messages\[0\] needs a 'role'"),
        ({"messages": [{"role": "user", "content": "\ud83d"}]}, "half of a Unicode character"),
        (5, "should be a mapping"),
    ],
)
def test_a_bad_session_is_refused_with_its_file_and_call(tmp_path, record, why):
    with pytest.raises(UsageError, match=rf"sessions.jsonl, line 2: .*{why}"):
        plan_for(write(tmp_path, GOOD, record))


@pytest.mark.parametrize(
    ("overrides", "why"),
    [
        ("request_rate=2", "no request_rate"),
        ("load.measure=steady", "no steady state"),
        ("load.api=completions", "need load.api=chat"),
        ("load.start_within=[0.1,0.2]", "needs load.duration_s"),
        ("load.session_headers=content-length", "cannot have a header"),
        ("search=true concurrency=1..4 limits.p99_ttft_ms=9", "cannot reach a concurrency of 4"),
        ("load.file=hf://datasets/../..", "should look like"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, overrides, why):
    with pytest.raises(UsageError, match=why):
        plan_for(write(tmp_path, GOOD), *overrides.split())


def test_a_large_set_is_read_only_once(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_SLOW_BYTES", 0)
    first = files.read_sessions(str(path := write(tmp_path, GOOD)), tmp_path)
    files._session_file.cache_clear()
    monkeypatch.setattr(files, "read_records", None)
    assert files.read_sessions(str(path), tmp_path).records == first.records


def test_a_hub_data_set_is_planned_without_the_network_and_downloaded_by_the_run(tmp_path, serve, command):
    overrides = ["workload=sessions", "load.file=hf://datasets/org/traces", f"cache_dir={tmp_path}"]
    assert any("not downloaded yet" in note for note in plan_for("", *overrides).notes)
    path = write(tmp_path, GOOD)
    with Hub() as hub:
        hub.push("org/traces", {"traces.jsonl": path.read_bytes(), "stats.json": b"{}", "README.md": b"#"})
        argv = [sys.executable, "-m", "sweep", *command(serve().url, *overrides, "load.pace=closed")]
        environ = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
        run = subprocess.run(argv, env=environ, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert hub.downloads == [("org/traces", "traces.jsonl")]
    assert plan_for("", *overrides).points[0].id == plan_for(path).points[0].id


def test_the_shipped_experiment_has_inferencexs_points():
    points = make_plan(["+exp=minimax_m3_agentic"]).points

    def offloaded_gib(server):
        config = server.flags.get("kv-transfer-config")
        return config and config["kv_connector_extra_config"]["cpu_bytes_to_use"] / 2**30

    grid = {}
    for point in points:
        place = (point.server.hardware, point.server.gpus, offloaded_gib(point.server))
        grid.setdefault(place, []).append(point.load.concurrency)
    assert grid == {
        **{(gpu, 8, None): [1] for gpu in ("b200", "b300")},
        **{(gpu, 4, None): [1, 5, 10, 15, 20] for gpu in ("b200", "b300")},
        ("b200", 4, 1499): [15, 20, 25, 30, 32, 34, 36, 38, 40],
        ("b300", 4, 1024): [30],
        ("b300", 2, 749): [24],
    }
    assert {(p.load.settings.duration_s, p.server.fixed_acceptance_length) for p in points} == {(3600, 2.78)}
