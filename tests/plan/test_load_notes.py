"""Each load setting takes effect, or a note names it."""

import pytest

from sweep.plan.plan import make_plan

ENDPOINT = ["+exp=endpoint", "url=http://127.0.0.1:1"]


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.jsonl").write_text('{"prompt": "Why?"}')
    (tmp_path / "t.jsonl").write_text(
        '{"timestamp": 0, "input_length": 9, "output_length": 2, "hash_ids": [0]}'
    )
    return lambda overrides: make_plan([*ENDPOINT, *overrides.split()])


@pytest.mark.parametrize(
    ("overrides", "note"),
    [
        ("load.isl=64", "load.isl does nothing where isl is also given"),
        ("load.num_requests=5 +grid.fixed.num_requests=9", "load.num_requests does nothing where"),
        ("load.warmups_per_user=2 warmup_requests=1", "load.warmups_per_user does nothing where"),
        ("load.requests_per_user=2 request_rate=1", "load.requests_per_user does nothing, because an open"),
        ("load.speed=2", "load.speed does nothing, because workload=fixed has no such setting"),
        (
            "workload=trace load.file=t.jsonl load.pace=closed concurrency=1 load.speed=2",
            "load.speed does nothing, because no trace",
        ),
        ("workload=prompts load.file=p.jsonl concurrency=1 isl=8", "isl does nothing, because the file"),
        ("workload=prompts load.file=p.jsonl concurrency=1 num_requests=8", "num_requests is lowered to 1"),
        ("workload=trace load.file=t.jsonl osl=8", "osl does nothing, because the trace"),
    ],
)
def test_a_setting_that_does_nothing_is_named(plan, overrides, note):
    [found] = plan(overrides).notes
    assert found.startswith(note)


def test_a_setting_that_one_workload_uses_gets_no_note(plan):
    assert plan("workload=[fixed,shared_prefix] load.shared_prefixes=2").notes == []


def test_a_count_per_user_replaces_the_workloads_exact_count(plan):
    points = plan("workload=sglang load.warmups_per_user=2").points
    assert [point.load.warmup_requests for point in points] == [2, 16, 64]


def test_workloads_that_share_a_point_each_have_a_whole_curve(plan):
    both, alone = plan("workload=[fixed,sglang]").points, plan("workload=fixed").points
    assert [(point.workload, point.load.concurrency) for point in both] == [
        (workload, concurrency) for workload in ("fixed", "sglang") for concurrency in (1, 8, 32)
    ]
    assert [point.id for point in both[:3]] == [point.id for point in alone]
    assert [point.load.settings.seed for point in both[3:]] == [1, 0, 0]
    assert "load.seed=1" in both[3].load_overrides


def test_searches_of_two_workloads_share_no_step(plan):
    search = "search=true limits.p99_ttft_ms=100 concurrency=1..8 load.measure=count"
    fixed, sglang = plan(f"{search} workload=[fixed,sglang]").points
    [alone] = plan(f"{search} workload=sglang").points
    assert fixed.at_level(1).id == alone.at_level(1).id != sglang.at_level(1).id
    assert sglang.at_level(2).id == alone.at_level(2).id


def test_rows_that_differ_only_in_a_secret_are_both_measured(plan):
    keys = "+grid.fixed.load.headers.X-Key=one +grid.b.load.headers.X-Key=two"
    points = plan(f"{keys} +grid.b.osl=256 concurrency=1").points
    assert [point.load.settings.sent_headers for point in points] == [
        (("X-Key", "one"),),
        (("X-Key", "two"),),
    ]


@pytest.mark.parametrize("open_ended", ["load.measure=steady", "load.duration_s=5"])
def test_a_point_that_no_count_ends_shows_no_count_until_it_is_measured(plan, open_ended):
    assert plan(open_ended).points[0].columns()["num_requests"] is None
    assert plan(f"{open_ended} num_requests=99").points[0].columns()["num_requests"] == 99


@pytest.mark.parametrize("start", ["+exp=quickstart hardware=cpu", "+exp=endpoint url=http://127.0.0.1:1"])
def test_a_row_that_is_typed_whole_gets_no_note_on_keys_that_it_lacks(start):
    notes = make_plan([*start.split(), "+grid.more={concurrency:3}"]).notes
    assert not [note for note in notes if "grid.more" in note]
