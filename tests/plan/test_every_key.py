"""Changes each key in turn, at each level where it can be set. The plan must change, or a message name it.

The keys come from the schema, so a new one is tested as soon as it exists.
"""

import json
import re
from contextlib import suppress
from copy import deepcopy
from functools import cache, reduce
from random import Random

import pytest
from pydantic import ValidationError

from sweep.config.compose import Library
from sweep.config.run import Config
from sweep.core.errors import UsageError
from sweep.plan import plan as planning
from tests.plan.every_key import keys_of, values_for

SEED = 11
CHANGES_NO_POINT = {
    r"experiment|results_dir|cache_dir": "says where things are kept",
    r"timeouts\..*|exclusive|retry_failed|refresh_(images|refs)|cluster\..*": "says how the plan is run",
    r"(verdict|limits|gpu_hour_price|demand)\..*": "is for the report, unless there is a search",
    r".*\.name": "is set from the file's name",
    r"rules\..*|.*\.allow_raw_speculation|.*\.(weights_gb|memory_gb)": "only decides what is refused",
    r"hardware\.\w+\.(gpus_per_node|reported_as)": "describes the nodes, for placing servers",
    r"hardware\.\w+\.(generation|vendor)": "is there for conditions to test",
    r"hardware\.\w+\.peaks(\..*)?": "is for the shares of the peaks",
    r"model\.\w+\.inferencex_recipes\..*": "is for import-inferencex",
    r"published\..*": "is for export --format vllm-recipe",
    r"eval\.\w+\.(at|min_concurrency)": "chooses among points, and may choose the same ones",
}
SERVERS = "model=smollm2_135m hardware=h100 eval=gsm8k_inferencex +grid.row.concurrency=8"
RUNS = {
    "host": SERVERS,
    "container": f"{SERVERS} runtime=docker +recipe.base.image=base:1 load.chat_template=true"
    " +recipe.base.args.speculative-config.method=ngram",
    "endpoint": "+exp=endpoint url=http://127.0.0.1:8000",
    "disaggregated": SERVERS,
}
IN_A_ROLE = re.compile(r"grid\.\w+\.(prefill|decode)\..*")  # neither block is valid without the other


def base_of(run):
    """A config in which every layer sets a variable of its own, so that its conditions matter."""
    data = Library().compose(RUNS[run].split())
    for row in data["grid"].values():
        # With tp=2, ep can be changed.
        row |= {"prefill": {"tp": 2}, "decode": {"tp": 2}} if run == "disaggregated" else {"tp": 2}
    data["router"]["recipe"] = {"block": {"env": {"router": "1"}}}
    if run == "endpoint":
        return data | {"recipe": {"block": {}}}
    for group in ("model", "hardware", "engine"):
        for option in data[group].values():
            option["recipe"] = {"block": {"env": {group: "1"}}}
    data["engine"]["vllm"]["recipe"] |= data["recipe"]
    data["recipe"] = {"block": {"env": {"recipe": "1"}}}
    data["grid"]["other"] = {"tp": 2, "concurrency": 4}
    data["arms"] = {"first": {"env": {"arm": "1"}}, "other": {}}
    data["server"]["env"] = {"server": "1"}
    return data


def changes_of(base, path, kind, random):
    """Each valid new value for this key, with the config that has it."""
    before = value_at(Config.model_validate(base), path)
    for value in values_for(path[-1], kind, random):
        data = deepcopy(base)
        reduce(lambda block, name: block.setdefault(name, {}), path[:-1], data)[path[-1]] = value
        with suppress(ValidationError, UsageError):
            if value_at(Config.model_validate(data), path) != before:
                yield data, value


def value_at(config, path):
    def inside(block, name):
        return block.get(name) if isinstance(block, dict) else getattr(block, name, None)

    return reduce(inside, path, config)


def is_silent(base_plan, data, path, value):
    key = ".".join(path)
    try:
        plan = planning.plan_of(data, [f"{key}={json.dumps(value)}"], Library())
    except UsageError:
        return False
    names = [key, ".".join(path[-2:])] if "load" in path else [key]
    new_notes = set(plan.notes) - set(base_plan.notes)
    is_named = path == ("notes",) or any(name in note for name in names for note in new_notes)
    return plan.works == base_plan.works and not is_named


@pytest.mark.parametrize("run", RUNS)
def test_each_key_changes_the_plan_or_is_named(run, monkeypatch):
    monkeypatch.setattr(planning, "as_yaml", str)  # these two take most of a small plan's time
    monkeypatch.setattr(Library, "options", cache(Library.options))
    base, random = base_of(run), Random(SEED)
    base_plan = planning.plan_of(base, [], Library())
    silent = []
    for path, kind in keys_of(Config, base):
        is_excused = any(re.fullmatch(pattern, ".".join(path)) for pattern in CHANGES_NO_POINT)
        is_for_this_run = bool(IN_A_ROLE.fullmatch(".".join(path))) == (run == "disaggregated")
        if is_for_this_run and not is_excused and (run == "host" or "when" not in path):
            # One value may be what a lower level already gives, or a condition that holds everywhere.
            changes = changes_of(base, path, kind, random)
            if all(is_silent(base_plan, data, path, value) for data, value in changes):
                silent.append(".".join(path))
    assert not silent, f"These do nothing, or every_key.py has no valid value for them: {' '.join(silent)}"


def test_every_section_is_reached_and_every_excuse_is_needed():
    keys = [".".join(path) for path, _ in keys_of(Config, base_of("host"))]
    assert {key.partition(".")[0] for key in keys} == set(Config.model_fields)
    for pattern in CHANGES_NO_POINT:
        assert any(re.fullmatch(pattern, key) for key in keys), pattern
