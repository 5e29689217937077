"""A new engine is one module, and the code around it needs no edit. This file is that module."""

import sys

import sweep.engines
from sweep.engines.base import Engine
from sweep.plan.plan import make_plan
from tests.serve.booting import schedule
from tests.serve.hub import toy_checkpoint


class Toy(Engine):
    name = "toy"
    command = (sys.executable, "-m", "sweep.rehearsal.server", "--weights")
    runner_flags = frozenset({"weights", "host", "port"})
    layout_flag_names = frozenset({"shards"})
    context_flag, tokenizer_flag, cache_reset_path = "window", "vocabulary", "/flush_cache"
    counters = compile_caches = {}  # noqa: RUF012

    def layout_flags(self, layout):
        return {"shards": layout.tp}

    def has_prefix_cache(self, flags):
        return not flags.get("forgetful")

    def version(self, fetch):
        return fetch("/version")["version"]

    def private_env(self, address, scratch):
        return {}

    def nothing(self, *arguments):
        """It has no speculation, no client and no NUMA binding, and it runs on one node."""

    speculation = fixed_acceptance = client_command = nothing
    binds_cpus_itself = rank_flags = layout_difference = nothing


ENGINE = Toy()


def test_a_toy_engine_is_planned_booted_and_measured(hub, conf, tmp_path, monkeypatch):
    (tmp_path / "toy.py").symlink_to(__file__)
    monkeypatch.setattr(sweep.engines, "__path__", [*sweep.engines.__path__, str(tmp_path)])
    hub.push("HuggingFaceTB/SmolLM2-135M-Instruct", toy_checkpoint())
    folder = conf(engine__toy="recipe: {small: {args: {window: 512}}}")
    overrides = ["engine=toy", "hardware=cpu", "runtime=host", "concurrency=1", "osl=4"]
    plan = make_plan(["+exp=quickstart", *overrides, f"results_dir={tmp_path / 'results'}"], folder)

    [row] = schedule(plan).points

    assert (row["status"], row["engine"], row["engine_version"]) == ("ok", "toy", "stand-in")
    assert (row["argv"][-4:], row["cache_reset"]) == (["--shards", "1", "--window", "512"], "ok")
