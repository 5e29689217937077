"""Different servers never share a name. The servers are planned ones, and the metrics are made up."""

import json
import re
from functools import cache

import pytest

from sweep.analysis.names import Names
from sweep.cli.plan_text import describe
from sweep.cli.run import closing_lines
from sweep.cluster.recorder import log_name
from sweep.plan.best_experiment import best_experiment
from sweep.plan.plan import make_plan
from sweep.report.charts.curves import Curves
from sweep.report.overlay import overlay_section, read_published
from tests.report.runs import gsm8k, line_with, point, report, save
from tests.tuning.simulation import Simulation

MIXED = (
    *("+exp=quickstart", "hardware=b200", "engine=vllm", "eval=null", "concurrency=8"),
    "+grid.split={prefill:{tp:1},decode:{tp:2},isl:64,osl:16}",
    "+axes.prefill.replicas=[1,3]",
)


@cache
def planned(*overrides):
    return make_plan(list(overrides))


def measured(plan):
    points = [point(each.load.concurrency) | each.columns() | {"row_id": each.id} for each in plan.points]
    return points, [gsm8k() | each.columns() | {"row_id": each.id} for each in plan.evals]


@pytest.mark.parametrize("experiment", ["minimax_m3_agentic", "minimax_m3_disagg", "minimax_m3_mtp"])
def test_each_server_has_its_own_name_in_the_plan_its_log_and_its_results(experiment, tmp_path):
    plan = planned(f"+exp={experiment}")
    titles = [re.match(r"# \d+\. (.*)  \(server", line) for line in describe(plan, explain=False)]
    in_the_plan = [title[1] for title in titles if title]
    assert len(set(in_the_plan)) == len(plan.works)
    assert len({log_name(work, plan.names, "id-0") for work in plan.works}) == len(plan.works)
    terminal = "\n".join(closing_lines(save(tmp_path, *measured(plan))))
    assert all(f"\n{name}  " in terminal for name in in_the_plan)


def test_a_server_that_offloads_its_kv_is_not_on_the_curve_of_one_that_does_not(tmp_path):
    points, _ = measured(planned("+exp=minimax_m3_agentic", "hardware=b300"))
    text = report(tmp_path, points, limits={"median_tpot_ms": 1e6})
    ranking = text.partition("## Within the limits")[2].partition("\n## ")[0]
    assert "| TP4 · tp4 | c=20 |" in ranking and "| TP4 · b300_tp4_dram | c=30 |" in ranking
    results = save(tmp_path, points)
    [chart] = Curves(results, Names(results.points)).throughput()
    lines = {trace["name"]: len(trace["x"]) for trace in chart.traces}
    assert (lines["TP4 · tp4"], lines["TP4 · b300_tp4_dram"]) == (5, 1)


def test_an_eval_names_the_one_server_that_had_it(tmp_path):
    text = report(tmp_path, *measured(planned("+exp=minimax_m3_disagg")))
    accuracy, _, speed = text.partition("## Accuracy")[2].partition("## Speed")
    checked, other = (f"| 3P2D TP2+EP2+DPA/TP4 · decode.max-num-seqs={seqs} |" for seqs in (128, 256))
    assert checked in accuracy and other not in accuracy
    assert "c=256" in line_with(speed, checked) and "c=512" in line_with(speed, other)


def test_servers_that_differ_in_nothing_short_are_named_by_their_ids():
    rows = [point(c, recipe_id=name, argv=["vllm", "--x", name * 99]) for c, name in ((1, "a"), (2, "b"))]
    assert [Names(rows).server([row]) for row in rows] == ["TP4 · recipe a", "TP4 · recipe b"]


def test_a_server_that_replaces_another_in_a_later_run_keeps_its_name():
    rows = [point(), point(recipe_id="new", argv=["vllm", "--x", "1"])]
    assert {Names(rows).server([row]) for row in rows} == {"TP4"}


def test_an_aggregated_baseline_has_no_prefill_axes():
    plan = planned(*MIXED)
    names = [plan.names.boot(work.first.columns()) for work in plan.works]
    assert names == ["TP1", "1P1D TP1/TP2 · prefill.replicas=1", "3P1D TP1/TP2 · prefill.replicas=3"]
    assert plan.points[0].columns()["axes"] == {} and not plan.notes


def test_a_stored_aggregated_baseline_loses_its_prefill_axes(tmp_path):
    text = report(tmp_path, [point(axes={"prefill.replicas": "1", "args.a": "2"})])
    assert "| TP4 · a=2 |" in text and "prefill" not in text


def test_choosing_a_value_of_a_roles_axis_keeps_the_baseline():
    assert [work.server.gpus for work in planned(*MIXED, "+only.axes.prefill.replicas=3").works] == [1, 5]


def test_an_aggregated_candidate_is_tuned_beside_disaggregated_ones_and_can_be_run_again(tmp_path):
    plan = planned(*MIXED, "+grid.wide={tp:4,isl:64,osl:16}", "+only.isl=64", "tune.boots=8")
    outcome = Simulation(
        plan, lambda item: {"output_throughput": 900 if item.server.gpus == 4 else 100}, 8
    ).run()
    (tmp_path / "exp").mkdir()
    (tmp_path / "exp/best.yaml").write_text(best_experiment(plan, outcome["winner"]["recipe_id"]))
    [work] = make_plan(["+exp=best"], tmp_path).works
    assert (work.server.recipe_id, work.server.gpus) == (outcome["winner"]["recipe_id"], 4)


def test_published_results_of_different_servers_have_different_names(tmp_path):
    result = {"hw": "b200", "model": "m", "framework": "vllm", "conc": 8, "isl": 1, "osl": 1, "tp": 4}
    result |= {"output_tput_per_gpu": 1, "median_intvty": 1, "image": "a:1"}
    split = {"num_prefill_gpu": 4, "num_decode_gpu": 4, "decode_num_workers": 1, "decode_tp": 4}
    changes = [
        {},
        {"image": "a:2"},
        {"kv_offloading": "dram"},
        split | {"prefill_num_workers": 2, "prefill_tp": 2},
        split | {"prefill_num_workers": 1, "prefill_tp": 4, "prefill_dp_attention": "true"},
        {"num_prefill_gpu": 8, "num_decode_gpu": 0, "prefill_num_workers": 2, "prefill_tp": 4},
    ]
    (tmp_path / "theirs.json").write_text(json.dumps([result | change for change in changes]))
    [table] = overlay_section(read_published(tmp_path / "theirs.json")).tables
    assert [row[0].removeprefix("InferenceX: b200 · vllm · ") for row in table.rows] == [
        "TP4 · a:1",
        "TP4 · a:2",
        "TP4 · KV offload to dram",
        "2P1D TP2/TP4",
        "1P1D TP4+DPA/TP4",
        "2xTP4",
    ]
