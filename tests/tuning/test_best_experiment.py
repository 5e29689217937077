"""best.yaml gives the winner's very points, with nothing of the user's config or command line."""

import pytest

from sweep.plan.best_experiment import best_experiment
from sweep.plan.plan import make_plan

OWN = {
    "model__own": "{checkpoint: me/own, precision: bf16, weights_gb: 1}",
    "exp__own": """
model: own
hardware: h100
engine: [vllm, sglang]
defaults: [{override /eval: eos}]
eval: {eos: {when: {row: tp1}}}
recipe:
  graphs: {when: {engine: sglang}, args: {cuda-graph-max-bs: $(concurrency)}}
  narrow: {when: {row: tp1}, env: {NARROW: 1.10}}
grid:
  tp1: {isl: 64, osl: 8, concurrency: [1, 2]}
  tp2: {tp: 2, isl: 64, osl: 8, concurrency: [4, 8]}
axes:
  args: {size: [$(isl * 2), null]}
""",
}
SPECULATIVE = "+axes.args.speculative-config.num_speculative_tokens=[1,3]"


def ids(works):
    return [item.id for work in works for item in (*work.points, *work.evals)]


def replanned(plan, work, folder):
    (folder / "exp").mkdir(parents=True, exist_ok=True)
    (folder / "exp/best.yaml").write_text(best_experiment(plan, work.server.recipe_id))
    return make_plan(["+exp=best"], folder)


@pytest.mark.parametrize(
    "overrides",
    [
        ("+exp=own", "+axes.env.TEXT=['a: ${b}','010']", "runtime=docker", "+server.image=x:1"),
        ("+exp=minimax_m3_mtp", "hardware=b200", "+only.isl=1024", "eval=null", SPECULATIVE),
        ("+exp=quickstart", "hardware=cpu", "cluster=rehearsal", "+axes.args.context-length=[1024,4096]"),
    ],
    ids=lambda overrides: overrides[0],
)
def test_it_plans_the_same_points_and_evals(overrides, conf, tmp_path):
    plan = make_plan([*overrides, "tune.boots=5", "results_dir=elsewhere"], conf(**OWN))
    for work in (plan.works[0], plan.works[-1]):
        best = replanned(plan, work, tmp_path / "best")
        assert ids(best.works) == ids([work])
        assert (best.results_dir.name, best.config.tune.boots) == (f"{plan.experiment}_best", None)
        assert (best.config.cluster, best.config.runtime) == (plan.config.cluster, plan.config.runtime)


def test_a_secret_is_read_from_the_environment(tmp_path, monkeypatch):
    secret = "+server.env.HF_TOKEN=hf_very_secret"
    plan = make_plan(["+exp=quickstart", "hardware=cpu", "tune.boots=5", "+axes.args.a=[1,2]", secret])
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    assert replanned(plan, plan.works[1], tmp_path).works[0].server.env["HF_TOKEN"] == "hf_another"
    assert "hf_very" not in (tmp_path / "exp/best.yaml").read_text()
