"""What an earlier release stored in clear, or counted wrongly, is put right as its folder is opened."""

import json

import pyarrow.parquet as pq
import pytest

import sweep
from sweep.store.directory import ResultsDirectory
from sweep.store.results import RunInfo
from tests.report.runs import COMMAND, point, save

SECRET = "made-up-value"
HEADER = f"load.headers.Helicone-Auth=Bearer {SECRET}"


@pytest.fixture
def folder(tmp_path):
    env, argv = {"PGPASSWORD": SECRET}, ["vllm", "serve", "m", "--extra", f"{{apiToken: {SECRET}}}"]
    clear = {
        "argv": argv,
        "env": env,
        "workers": [{"role": "aggregated", "gpus": 4, "tp": 4, "ep": 1, "argv": argv, "env": env}],
        "server_command": ["env", f"PGPASSWORD={SECRET}", *argv],
        "deployment_commands": [argv, ["router", "--admin-creds", SECRET]],
        "axes": {"env.PGPASSWORD": SECRET},
        "load": json.dumps({"headers": {"Helicone-Auth": f"Bearer {SECRET}", "Accept": "*/*"}}),
        "load_command": [*COMMAND, HEADER],
        "warnings": [f"One request failed: there is no key {SECRET}."],
    }
    failed = point(1, status="probe_failed", error="There is no key only-in-the-command.", **clear)
    command = [*COMMAND, "+load={headers:{X-Api-Key:only-in-the-command}}", f"+{HEADER}"]
    save(tmp_path / "old", [point(**clear), failed], command=command)
    return tmp_path / "old"


def test_reports_exports_and_read_results_hide_by_todays_rules(folder, tmp_path, cli):
    shown = [*cli("report", folder), *cli("status", folder), sweep.read_results(folder).to_pylist()]
    for kind in ("csv", "arrow", "inferencex"):
        assert cli("export", folder, "--format", kind, "--out", tmp_path / kind)[0] == 0
        shown.append((tmp_path / kind).read_bytes())
    shown += [(folder / name).read_text() for name in ("report.md", "report.html")]
    assert SECRET not in str(shown) and "only-in-the-command" not in str(shown)
    [load, _] = sweep.read_results(folder)["load"].to_pylist()
    assert json.loads(load) == {"headers": {"Helicone-Auth": "<hidden>", "Accept": "*/*"}}


def test_a_run_in_the_folder_rewrites_its_tables_without_them(folder):
    for _ in range(2):  # the first run replaces the stored command, which alone named one secret
        with ResultsDirectory(folder) as directory:
            current, _ = directory.rows["points"].values()
            directory.publish(RunInfo("demo", COMMAND, ["baseline"]), [current], [], simulated=False)
        for name in ("points.parquet", "superseded/points.parquet"):
            [row] = pq.read_table(folder / name).to_pylist()
            assert SECRET not in str(row) and "only-in-the-command" not in str(row)


def test_an_old_vllm_rows_hit_rate_gains_its_offloaded_kv(tmp_path):
    rates = {"prefix_cache_hit_rate": 0.3, "gpu_cache_hit_rate": 0.3, "cpu_cache_hit_rate": 0.6}
    old = point(server_input_tokens=1000, prefix_cache_hit_tokens=300, **rates) | {"valid": None}
    [row] = save(tmp_path, [old]).points
    assert (row["prefix_cache_hit_rate"], row["prefix_cache_hit_tokens"]) == (pytest.approx(0.9), 900)
