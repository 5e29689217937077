"""Reports and exports of deployments. The layouts are planned ones, and the metrics are made up."""

import csv
import json
from functools import cache

import pytest

from sweep.analysis.best import dots_of, frontier, frontier_axes
from sweep.analysis.names import Names, axis_values, layout_name
from sweep.inferencex.export import inferencex_result
from sweep.plan.plan import make_plan
from sweep.report.export import export
from sweep.report.sections.changes import differences
from tests.report.runs import point, save

SPLIT = "prefill.replicas=3 prefill.tp=2 prefill.ep=2 prefill.dp_attention=true decode.replicas=2 decode.tp=4"
THROUGHPUTS = {"input_throughput": 12600, "output_throughput": 1400, "total_token_throughput": 14000}


@cache
def planned(sizes, *overrides):
    row = (f"+grid.small.{size}" for size in sizes.split())
    return make_plan(
        ["+exp=quickstart", "hardware=b200", "engine=vllm", "concurrency=8", *row, *overrides]
    ).points[0]


def measured(sizes, *overrides, **columns):
    own = planned(sizes, *overrides)
    ids = {
        "series_id": own.series_id,
        "boot_id": own.id,
        "row_id": own.id,
        "point_id": own.id,
        "cell_id": own.id,
    }
    return point(**THROUGHPUTS | own.server.columns() | ids | {"server_command": None} | columns)


@pytest.mark.parametrize(
    ("sizes", "name"), [(SPLIT, "3P2D TP2+EP2+DPA/TP4"), ("tp=2 pp=2 dp=2 replicas=3", "3xTP2+PP2+DP2")]
)
def test_a_layout_is_named_by_its_workers(sizes, name):
    assert layout_name(measured(sizes)) == name


def test_the_axes_of_two_roles_keep_their_own_names():
    axes = {"prefill.replicas": "3", "decode.replicas": "2", "decode.args.a.b": "1", "env.A": "0"}
    assert list(axis_values(point(axes=axes))) == ["prefill.replicas", "decode.replicas", "decode.a.b", "A"]


def test_aggregated_and_disaggregated_layouts_share_a_frontier(tmp_path):
    rows = [
        measured("tp=4", output_throughput_per_user=90, output_throughput_per_gpu=50),
        measured(SPLIT, "router=dynamo", output_throughput_per_user=40, output_throughput_per_gpu=100),
        measured(SPLIT, output_throughput_per_user=30, output_throughput_per_gpu=90),
    ]
    points = save(tmp_path, rows).points
    best = frontier(dots_of(points, *frontier_axes(points)))
    names = [Names(points).series(dot.rows) for dot in best]
    assert names == ["TP4", "3P2D TP2+EP2+DPA/TP4 · dynamo"]


def test_a_difference_in_one_role_is_named_with_it(tmp_path):
    more = ("+recipe.a.when.role=router", "+recipe.a.args.policy=random")
    rows = [measured(SPLIT), measured(f"{SPLIT} prefill.env.A=1 prefill.args.seed=7", *more)]
    before, after = sorted(save(tmp_path, rows).points, key=lambda row: "random" in row["router_argv"])
    assert differences([before], [after]) == [
        ("router --policy", "round_robin", "random"),
        ("prefill --seed", "not set", "7"),
        ("prefill env A", "not set", "1"),
    ]


def test_inferencex_divides_input_by_prefill_gpus_and_output_by_decode_gpus(tmp_path):
    results = save(tmp_path, [measured(SPLIT, "router=dynamo")])
    export(results, "inferencex", tmp_path / "out.json")
    [result] = json.loads((tmp_path / "out.json").read_text())
    sizes = {"tp": (2, 4), "ep": (2, 1), "dp_attention": ("true", "false"), "num_workers": (3, 2)}
    sizes |= dict.fromkeys(("pp", "dcp_size", "pcp_size"), (1, 1))
    assert {name: (result[f"prefill_{name}"], result[f"decode_{name}"]) for name in sizes} == sizes
    assert (result["num_prefill_gpu"], result["num_decode_gpu"]) == (6, 8)
    assert [result[f"{kind}tput_per_gpu"] for kind in ("", "input_", "output_")] == [1000, 2100, 175]
    assert (result["framework"], result["kv_p2p_transfer"]) == ("dynamo-vllm", "nixl")
    assert result["disagg"] and result["is_multinode"] and "tp" not in result

    export(results, "csv", tmp_path / "out.csv")
    [read] = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert json.loads(read["workers"]) == measured(SPLIT, "router=dynamo")["workers"]


def test_inferencex_counts_aggregated_workers_as_prefill_workers():
    result = inferencex_result(measured("tp=2 replicas=2"))
    counts = [
        result[name] for name in ("prefill_num_workers", "num_prefill_gpu", "decode_tp", "num_decode_gpu")
    ]
    assert counts == [2, 4, 0, 0] and not result["disagg"]
    assert (result["input_tput_per_gpu"], result["output_tput_per_gpu"]) == (3150, 350)


def test_inferencex_sizes_multiply_to_the_gpus_with_dp():
    vllm, sglang = (inferencex_result(measured("tp=2 dp=2", f"engine={name}")) for name in ("vllm", "sglang"))
    assert (vllm["tp"], vllm["dp_attention"], vllm["is_multinode"]) == (4, "true", False)
    assert (sglang["prefill_tp"], sglang["prefill_num_workers"], sglang["num_prefill_gpu"]) == (2, 2, 4)
