import csv
import json

import pyarrow as pa
import pytest

from sweep.core.errors import UsageError
from sweep.inferencex.export import inferencex_result, model_prefix
from sweep.report.export import export
from sweep.store.files import read_table
from tests.report.runs import KINDS_OF_RUN, LAYOUTS, START, open_loop, point, save


def test_arrow_is_the_points_table(tmp_path):
    line = export(
        save(tmp_path, [point(simulated=True, valid=True)]), "arrow", tmp_path / "new" / "points.arrow"
    )
    table = pa.ipc.open_file(tmp_path / "new" / "points.arrow").read_all()
    stored = read_table(tmp_path / "points.parquet")
    assert table.equals(stored) and table.schema.metadata == stored.schema.metadata
    assert line.endswith("1 point (simulated).")


def test_arrow_has_the_validity_of_a_row_that_was_stored_without_it(tmp_path):
    line = export(save(tmp_path, [point(1), point(8, client_saturated=True)]), "arrow", tmp_path / "a.arrow")
    assert pa.ipc.open_file(tmp_path / "a.arrow").read_all()["valid"].to_pylist() == [True, False]
    assert line.endswith("2 points, of which 1 not valid.")


def test_inferencex_gets_no_row_that_would_need_a_mark(tmp_path):
    points = [
        point(1),
        point(2, client_saturated=True),
        point(4, checks_passed=False),
        point(8, arm="other"),
        point(16, **open_loop(200, served=66)),
        point(32, **open_loop(2, served=2)),
        point(64, image="vllm/vllm-openai:v0.36.0", engine_commit="a" * 40),
    ]
    results, out = save(tmp_path, points), tmp_path / "out.json"
    line = export(results, "inferencex", out)
    assert [result["conc"] for result in json.loads(out.read_text())] == [1]
    reasons = [
        "not valid",
        "from a server that failed an eval",
        "of an overloaded open loop",
        "of an open loop",
        "of a commit, which would pass for its image's own engine,",
    ]
    assert all(f"1 {reason} and left out" in line for reason in reasons)
    assert "1 from an arm other than baseline" in line

    export(results, "inferencex", out, arm="other")
    assert [result["conc"] for result in json.loads(out.read_text())] == [8]
    with pytest.raises(UsageError, match="no arm 'othr'"):
        export(results, "inferencex", out, arm="othr")


@pytest.mark.parametrize("formula", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t1", '=A1,"é"\n2'])
def test_csv_keeps_formulas_as_text(tmp_path, formula):
    row = point(error=formula, send_delay_p99_ms=-1.5, started_at=START)
    export(save(tmp_path, [row]), "csv", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        [read] = csv.DictReader(file)
    assert read["error"] == f"'{formula}"
    assert (read["send_delay_p99_ms"], read["energy_j"]) == ("-1.5", "")
    assert (json.loads(read["argv"]), json.loads(read["env"])) == (row["argv"], row["env"])
    assert read["started_at"] == "2026-01-01T00:00:00+00:00"


def test_an_inferencex_result_has_their_names_and_units(tmp_path):
    statistics = {"mean": 20, "median": 10, "std": 5, "p90": 25, "p99": 40, "p99.9": 50}
    scales = {"ttft": 100, "tpot": 1, "itl": 2, "e2el": 1000}
    latencies = {
        f"{s}_{name}_ms": ms * scale for s, ms in statistics.items() for name, scale in scales.items()
    }
    throughputs = {"input_throughput": 16000, "output_throughput": 2000, "total_token_throughput": 18000}
    row = point(64, layout=LAYOUTS[5], isl=8192, speculative=True, **latencies, **throughputs)
    line = export(save(tmp_path, [row, point(status="stalled")]), "inferencex", tmp_path / "out.json")

    [result] = json.loads((tmp_path / "out.json").read_text())
    assert len(result.pop("recipe_fingerprint")) == 64
    assert result == {
        "hw": "gpu-a",
        "conc": 64,
        "image": "acme/vllm:1",
        "model": "acme/Demo-1-MXFP8",
        "infmax_model_prefix": "demo1",
        "framework": "vllm",
        "precision": "fp8",
        "spec_decoding": "mtp",
        "disagg": False,
        "isl": 8192,
        "osl": 1024,
        "is_multinode": False,
        "tp": 8,
        "pp": 1,
        "dcp_size": 1,
        "pcp_size": 1,
        "ep": 8,
        "dp_attention": "true",
        "tput_per_gpu": 2250,
        "output_tput_per_gpu": 250,
        "input_tput_per_gpu": 2000,
        **{name.removesuffix("_ms"): ms / 1000 for name, ms in latencies.items()},
        **{f"{s}_intvty": rate for s, rate in zip(statistics, [50, 100, 200, 40, 25, 20], strict=True)},
    }
    assert "1 result; 1 failed and left out" in line


def test_inferencex_gets_context_parallel_sizes_and_one_fingerprint_for_each_recipe():
    argv = ["vllm", "serve", "m", "--decode-context-parallel-size", "4"]
    rows = [point(1), point(8), point(8, argv=argv, recipe_id="other", recipe_family_id="other")]
    light, heavy, other = map(inferencex_result, rows)
    assert light["recipe_fingerprint"] == heavy["recipe_fingerprint"] != other["recipe_fingerprint"]
    assert (heavy["dcp_size"], other["dcp_size"], other["pcp_size"]) == (1, 4, 1)


def test_inferencex_has_no_throughput_for_each_gpu_without_gpus(tmp_path):
    export(save(tmp_path, KINDS_OF_RUN["cpu"][0]), "inferencex", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text())[0]["output_tput_per_gpu"] is None


@pytest.mark.parametrize(
    ("checkpoint", "prefix"),
    [
        ("MiniMaxAI/MiniMax-M3-MXFP8", "minimaxm3"),
        ("nvidia/DeepSeek-R1-0528-FP4-V2", "dsr1"),
        ("deepseek-ai/DeepSeek-V4-Pro", "dsv4"),
        ("Qwen/Qwen3.5-397B-A17B-FP8", "qwen3.5"),
        ("zai-org/GLM-5.2-FP8", "glm5.2"),
        ("moonshotai/Kimi-K3", "kimik3"),
        ("openai/gpt-oss-120b", "gptoss"),
    ],
)
def test_the_model_prefix_is_derived_from_the_checkpoint(checkpoint, prefix):
    assert model_prefix(checkpoint) == prefix


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (point(simulated=True), "simulated"),
        (point(status="stalled"), "no point"),
        (point(client_saturated=True), "1 not valid"),
    ],
)
def test_inferencex_takes_only_measurements(tmp_path, row, message):
    with pytest.raises(UsageError, match=message):
        export(save(tmp_path, [row]), "inferencex", tmp_path / "out.json")
    assert not (tmp_path / "out.json").exists()


@pytest.mark.parametrize(
    "out", ["points.parquet", "x/../evals.parquet", "requests/a", "link", ".", "boots.parquet/a"]
)
def test_a_bad_destination_is_refused_and_harms_nothing(tmp_path, out):
    results = save(tmp_path, [point()])
    (tmp_path / "link").symlink_to("points.parquet")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(UsageError):
        export(results, "csv", tmp_path / out)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
