"""Drift between arms, runs and nights, and in the tuner, from the stored tables alone."""

import json
from dataclasses import replace
from functools import cache

import pyarrow as pa
import pytest

from sweep.cli.run import closing_lines
from sweep.columns.schema import ANSWERS
from sweep.plan.plan import make_plan
from sweep.store.files import write_table
from tests.evals.logprobs import Model, small_drift
from tests.report.histories import night
from tests.report.runs import point, save, server
from tests.serve.booting import quickstart, schedule
from tests.tuning.simulation import Simulation

graded = cache(Model.graded)
SOUND, LOSSY = Model(), Model(everywhere=0.3)


def run_of(folder, number=0, edit=lambda answer: answer, **models):
    """Saves a run with one arm for each model. `edit` changes the answers of the last."""
    rows = [
        server(arm) | small_drift().columns() | graded(model).columns | {"row_id": arm, "cell_id": "c"}
        for arm, model in models.items()
    ]
    points = night(number, [point(arm=arm) for arm in models])
    save(folder, points, [row | {"correctness": ()} for row in rows])
    for arm, model in models.items():
        answers = map(edit if arm == list(models)[-1] else dict, graded(model).answers)
        write_table(folder / f"answers/{arm}.parquet", pa.Table.from_pylist(list(answers), ANSWERS))
    return folder


def gate(cli, *argv):
    status, out, _ = cli(*argv, "--json", "--fail-on-regression")
    answer = json.loads(out)
    assert status == bool(answer["findings"])
    return answer


def paths_that_drifted(answer):
    [found] = answer["drift"]
    return {path for path, each in found["paths"].items() if each["divergence"] > found["limit"]}


DECODE = {"decode, alone", "decode, in a batch"}
BATCH = {"prefill, in a batch", "decode, in a batch"}


@pytest.mark.parametrize(
    ("baseline", "candidate", "paths"),
    [
        (SOUND, SOUND, set()),
        (SOUND, Model(everywhere=0.02), set()),  # other rounding, beside an exactly steady baseline
        (SOUND, Model(in_decode=0.3), DECODE),
        (SOUND, Model(in_a_batch=0.3), BATCH),  # its own variation is no excuse
        (Model(in_a_batch=0.3), Model(in_a_batch=0.3, seed=1), set()),
        (Model(in_a_batch=0.3), Model(everywhere=2), DECODE | BATCH | {"prefill, alone"}),
    ],
)
def test_each_path_is_held_to_the_baselines_own_variation(cli, tmp_path, baseline, candidate, paths):
    answer = gate(cli, "compare", run_of(tmp_path, baseline=baseline, other=candidate))
    assert paths_that_drifted(answer) == paths and not answer["accuracy"]
    assert [one["kind"] for one in answer["findings"]] == (["diverges"] if paths else [])


def test_two_runs_are_compared_and_a_lossy_change_is_allowed_without_measuring_again(cli, tmp_path):
    a, b = run_of(tmp_path / "a", baseline=SOUND), run_of(tmp_path / "b", baseline=LOSSY)
    [found] = gate(cli, "compare", a, b)["drift"]
    assert found["verdict"] == "drifted" and found["worst"][0]["divergence"] > found["divergence"]
    markdown = cli("compare", a, b)[1]
    assert "Where it drifted most" in markdown and found["worst"][0]["after"].split()[-1] in markdown
    assert not gate(cli, "compare", a, b, "--max-drift", "0.1")["findings"]


def test_other_tokens_are_named_and_other_text_clears_nobody(cli, tmp_path):
    split = run_of(tmp_path / "a", edit=lambda one: one | {"prompt_tokens": 999}, baseline=SOUND, other=LOSSY)
    assert "different tokens" in gate(cli, "compare", split)["findings"][0]["reason"]
    other = run_of(tmp_path / "b", edit=lambda one: one | {"text": "?"}, baseline=SOUND, other=SOUND)
    assert [one["kind"] for one in gate(cli, "compare", other)["findings"]] == ["missing"]


def test_a_baseline_that_differs_from_itself_clears_nobody(cli, tmp_path):
    folder = run_of(tmp_path, baseline=Model(in_a_batch=2), other=LOSSY)
    assert [one["kind"] for one in gate(cli, "compare", folder)["findings"]] == ["missing"]


def test_a_night_that_drifted_is_named_until_it_is_repaired(cli, tmp_path):
    reasons = []
    for number, model in enumerate([SOUND, SOUND, LOSSY, LOSSY, SOUND]):
        run_of(tmp_path / f"night{number}", number, baseline=model)
        reasons.append(
            [one["reason"].rpartition(". ")[2] for one in gate(cli, "trend", tmp_path)["findings"]]
        )
    assert reasons == [[], [], ["It began in night2."], ["It began in night2."], []]


def tuned(limit, start=SOUND):
    """The higher x is, the faster the server. At 3 it is lossy."""
    models = {1: start, 2: SOUND, 3: LOSSY}
    axis = ("+server.args.x=1", "+axes.args.x=[1,2,3]", "tune.boots=8", f"verdict.max_drift={limit}")
    plan = make_plan(["+exp=quickstart", "hardware=h100", "concurrency=2", "eval=drift", *axis])

    def measure(item):
        x = int(dict(item.server.axes)["args.x"])
        if hasattr(item, "eval"):
            return graded(models[x]).columns | {"x": x}
        return {"output_throughput": 100.0 * x}

    simulation = Simulation(plan, measure)
    known = replace(
        simulation.strategy.circumstances,
        answers=lambda row: graded(models[row["x"]]).answers,
    )
    simulation.strategy = replace(simulation.strategy, circumstances=known)
    return simulation.run()


@pytest.mark.parametrize(("limit", "winner"), [(0.003, "2"), (0.1, "3")])
def test_the_tuner_lets_no_candidate_win_that_drifted_from_the_starting_recipe(limit, winner):
    outcome = tuned(limit)
    assert outcome["winner"]["settings"] == {"args.x": winner}
    assert sum(outcome["drifted"].values()) == (winner == "2")


def test_a_starting_recipe_that_differs_from_itself_clears_no_candidate():
    assert tuned(0.003, start=Model(in_a_batch=2))["drifted"] == {}


@pytest.mark.parametrize("eval", ["drift", "gsm8k_sglang"])
def test_a_faster_arm_with_worse_answers_is_not_the_best(eval, tmp_path):
    arms = {"baseline": "token_ms=5", "fast": "token_ms=1,wrong_answers=1"}
    words = [f"+arms.{name}.env.SWEEP_STAND_IN={behaviour}" for name, behaviour in arms.items()]
    words += [f"eval={eval}", f"eval.{eval}.questions=8", "concurrency=2", "demand.request_rate=5"]
    results = schedule(quickstart(tmp_path, *words, fault=None))
    baseline, fast = sorted(results.points, key=lambda row: row["arm"])
    assert {row["status"] for row in results.evals} == {"ok"}
    assert baseline["checks_passed"] is not False and fast["checks_passed"] is False
    answers = [line for line in closing_lines(results) if line.startswith(("Best for", "To serve"))]
    assert len(answers) == 2 and all("baseline" in line for line in answers)
