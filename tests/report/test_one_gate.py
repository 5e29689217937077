"""`trend` and `compare` put a night to the same gate."""

import json
import math
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sweep
from sweep.core.errors import UsageError
from sweep.store.files import append_to_journal
from tests.report.histories import night, noisy_points
from tests.report.runs import START, gsm8k, point, save

LIMITS = {"p99_ttft_ms": 100}


def curve(number, speed=1.0, **columns):
    rows = noisy_points(number, concurrencies=(1, 2, 4), **{"completed": 100} | columns)
    return [row | {"output_throughput": row["output_throughput"] * speed} for row in rows]


def search(holds):
    steps = (8, holds, holds + 1)
    columns = {"search": True, "completed": 1000, "measure": "steady", "isl": 8192}
    return [point(c, p99_ttft_ms=50 if c <= holds else 500, **columns) for c in steps]


def a_night(number, **changes):
    usual = {"points": curve(number), "evals": [gsm8k([True] * 40)], "holds": 60}
    made = usual | changes
    points = night(number, made.pop("points") + search(made.pop("holds")))
    return {"points": points, "limits": LIMITS} | made


def save_history(folder, *changes):
    """Each item of `changes` gives, for a night's number, what is unusual about that night."""
    folders = [folder / f"night-{number:02}" for number in range(len(changes))]
    for number, (directory, change) in enumerate(zip(folders, changes, strict=True)):
        save(directory, **a_night(number, **change(number)))
    return folders


def usual(number):
    return {}


def trend(cli, folder):
    status, out, _ = cli("trend", folder, "--json", "--fail-on-regression")
    found = json.loads(out)
    assert found["regressed"] == bool(status)
    return status, found


BAD_NIGHTS = {
    "cut off": (lambda n: {"points": curve(n)[:1], "unfinished_points": 2}, "unfinished"),
    "drops 4%": (lambda n: {"points": curve(n, completed=96, failed=4)}, "drops_requests"),
    "half speed, slow client": (lambda n: {"points": curve(n, 0.5, client_saturated=True)}, "invalid"),
    "twice the speed, invalid": (lambda n: {"points": curve(n, 2, valid=False)}, "invalid"),
    "never settled": (lambda n: {"points": curve(n, settled=False)}, "invalid"),
    "accuracy of 0": (lambda n: {"evals": [gsm8k([False] * 40)]}, "less_accurate"),
    "drops 5% of an eval": (
        lambda n: {"evals": [gsm8k([True] * 38 + [None] * 2, questions=38, failed=2, score=1.0)]},
        "drops_requests",
    ),
    "holds fewer users": (lambda n: {"holds": 40}, "lower_capacity"),
    "a fifth slower": (lambda n: {"points": curve(n, 0.8)}, "slower"),
    "server dies": (lambda n: {"points": curve(n, status="server_died")}, "fails"),
    "node lost": (lambda n: {"points": curve(n, status="node_lost")}, "invalid"),
}
CHANGED_NIGHTS = {
    "lacks a point": (lambda n: {"points": curve(n)[1:]}, "missing"),
    "lacks its eval": (lambda n: {"evals": []}, "missing"),
    "has a lighter load": (lambda n: {"points": curve(n, load='{"output_tokens": [8, 8]}')}, "other_work"),
}


@pytest.mark.parametrize("name", BAD_NIGHTS | CHANGED_NIGHTS)
def test_both_commands_fail_a_bad_night(cli, tmp_path, name):
    bad, kind = (BAD_NIGHTS | CHANGED_NIGHTS)[name]
    *_, yesterday, today = save_history(tmp_path, usual, usual, bad)
    status, found = trend(cli, tmp_path)
    assert (status, cli("compare", yesterday, today, "--fail-on-regression")[0]) == (1, 1)
    assert kind in [finding["kind"] for finding in found["findings"]]
    assert today.name in found["answer"] and "No lasting change" not in found["answer"]


@pytest.mark.parametrize("name", BAD_NIGHTS)
def test_a_bad_night_does_not_become_the_standard_and_a_mended_one_passes(cli, tmp_path, name):
    bad, kind = BAD_NIGHTS[name]
    save_history(tmp_path, *[usual] * 6, bad, bad, bad)
    status, found = trend(cli, tmp_path)
    assert status == 1 and kind in [finding["kind"] for finding in found["findings"]]
    save(tmp_path / "night-09", **a_night(9))
    assert trend(cli, tmp_path)[0] == 0


@pytest.mark.parametrize("name", CHANGED_NIGHTS)
def test_a_changed_experiment_passes_from_its_second_night(cli, tmp_path, name):
    changed, _ = CHANGED_NIGHTS[name]
    save_history(tmp_path, usual, usual, changed, changed)
    assert trend(cli, tmp_path)[0] == 0


def test_a_night_that_was_cut_off_does_not_excuse_the_next_from_its_points(cli, tmp_path):
    save_history(tmp_path, usual, BAD_NIGHTS["cut off"][0], lambda n: {"points": curve(n)[:1]})
    assert [finding["kind"] for finding in trend(cli, tmp_path)[1]["findings"]] == ["missing"] * 2


def test_the_nights_of_two_gpu_types_may_share_a_folder(cli, tmp_path):
    for number in range(4):
        save(tmp_path / str(number), night(number, curve(number, hardware=f"gpu-{number % 2}")))
    assert trend(cli, tmp_path)[0] == 0


@pytest.mark.parametrize(
    ("columns", "opening"),
    [({"client_saturated": True}, "does not show that it is as good"), ({"hardware": "gpu-b"}, "no trend")],
)
def test_a_report_of_many_runs_opens_with_the_gate_unless_they_are_unrelated(cli, tmp_path, columns, opening):
    save(tmp_path / "runs/a", night(0, curve(0)))
    save(tmp_path / "runs/b", night(1, curve(1, **columns)))
    cli("report", tmp_path / "runs", "--out", tmp_path)
    assert opening in (tmp_path / "report.md").read_text().splitlines()[2]


def test_each_arm_is_judged_against_its_own_history(cli, tmp_path):
    for number, dropped in enumerate((0, 0, 4)):
        other = curve(number, 0.5, arm="other", completed=100 - dropped, failed=dropped)
        save(tmp_path / str(number), night(number, curve(number) + other))
    findings = trend(cli, tmp_path)[1]["findings"]
    assert [(finding["kind"], finding["arm"]) for finding in findings] == [("drops_requests", "other")] * 3


@pytest.mark.parametrize(("nights", "total", "noise"), [(30, 0.15, 0.01), (30, 0.1, 0), (5, 0.15, 0.002)])
def test_a_slow_drift_is_one_change_with_its_total(cli, tmp_path, nights, total, noise):
    offsets = np.random.default_rng(0).normal(0, noise, nights)
    for number, log in enumerate(np.linspace(0, math.log1p(-total), nights) + offsets):
        save(tmp_path / f"night-{number:02}", night(number, [point(output_throughput=100 * math.exp(log))]))
    status, found = trend(cli, tmp_path)
    [change] = found["changes"]
    assert (status, change["change"]) == (1, pytest.approx(-total, abs=0.015))
    assert (change["kind"], [finding["kind"] for finding in found["findings"]]) == ("drift", ["drift"])
    assert f"fell by {-change['change']:.1%} in all" in found["answer"]


def test_accuracy_that_sinks_a_question_a_night_fails(cli, tmp_path):
    save_history(tmp_path, *[lambda n: {"evals": [gsm8k([False] * n + [True] * (100 - n))]}] * 12)
    [finding] = trend(cli, tmp_path)[1]["findings"]
    assert (finding["kind"], finding["change"]) == ("less_accurate", pytest.approx(-0.11))


def truncate(file):
    file.write_bytes(file.read_bytes()[:100])


def break_its_description(folder):
    table = pq.read_table(folder / "points.parquet")
    pq.write_table(
        table.replace_schema_metadata({"format_version": "1", "run": "{"}), folder / "points.parquet"
    )


def never_save_a_table(folder):
    started = pq.read_table(folder / "points.parquet")["started_at"][0].as_py()
    shutil.rmtree(folder)
    folder.mkdir()
    append_to_journal(folder / "journal.jsonl", "boots", [{"started_at": started}])


DAMAGE = {
    "points": lambda folder: truncate(folder / "points.parquet"),
    "evals": lambda folder: truncate(folder / "evals.parquet"),
    "description": break_its_description,
    "no table": never_save_a_table,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("damaged", "status"), [(1, 0), (3, 1)], ids=["earlier", "newest"])
def test_a_damaged_run_is_named_and_fails_the_gate_only_if_it_is_the_newest(
    cli, tmp_path, damage, damaged, status
):
    folders = save_history(tmp_path / "runs", *[usual] * 4)
    for number, folder in enumerate(folders):
        for file in folder.iterdir():
            os.utime(file, (START.timestamp() + number,) * 2)
    DAMAGE[damage](folders[damaged])
    exited, found = trend(cli, tmp_path / "runs")
    name = folders[damaged].name
    assert (exited, len(found["runs"]), [run["run"] for run in found["damaged"]]) == (status, 3, [name])
    assert [finding["kind"] for finding in found["findings"]] == ["damaged"] * status
    assert cli("report", tmp_path / "runs", "--out", tmp_path / "out")[0] == 0
    assert f"The run {name} was left out" in (tmp_path / "out/report.md").read_text()


@pytest.mark.parametrize(("damaged", "status"), [(1, 0), (2, 1)], ids=["earlier", "newest"])
def test_damaged_answers_do_not_stop_a_history(cli, tmp_path, damaged, status):
    truncate(save_history(tmp_path, *[usual] * 3)[damaged] / "answers/check-baseline.parquet")
    exited, found = trend(cli, tmp_path)
    assert exited == status and f"An eval of night-0{damaged} was left out" in found["notes"][0]


def test_read_results_names_a_damaged_run_and_reads_the_others(tmp_path):
    truncate(save_history(tmp_path, *[usual] * 3)[1] / "points.parquet")
    with pytest.warns(UserWarning, match="The run night-01 was left out. Cannot read"):
        assert set(sweep.read_results(tmp_path)["run"].to_pylist()) == {"night-00", "night-02"}
    with pytest.raises(UsageError, match="Cannot read"):
        sweep.read_results(tmp_path / "night-01")


def test_read_results_says_which_older_rows_are_valid(tmp_path):
    save(tmp_path, [point(1), point(2, client_saturated=True), point(4, status="stalled")])
    stored = pq.read_table(tmp_path / "points.parquet")
    pq.write_table(stored.drop_columns(["valid", "invalid_reason"]), tmp_path / "points.parquet")
    table = sweep.read_results(tmp_path)
    assert table["valid"] == pa.chunked_array([[True, False, False]])
    assert "could not keep up" in table["invalid_reason"][1].as_py()
