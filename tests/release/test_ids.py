"""An id depends on what is measured, not on how the classes that describe it are declared."""

from dataclasses import dataclass, replace

from pydantic import create_model

from sweep.plan.plan import make_plan
from sweep.workloads.files import digest_of
from sweep.workloads.prompts import PromptFile
from sweep.workloads.trace import Trace
from tests.load.loads import read_file
from tests.release.cases import INPUTS


def with_a_new_field(value):
    @dataclass(frozen=True)
    class Later(type(value)):
        added: int = 0

    return Later(**{name: getattr(value, name) for name in value.__dataclass_fields__})


def test_a_new_field_of_a_prompt_changes_no_files_digest():
    for name, kind in (("messages.jsonl", PromptFile), ("trace.jsonl", Trace)):
        file = read_file(kind, INPUTS / name)
        assert digest_of(map(with_a_new_field, file.records)) == file.digest


def test_a_new_field_changes_no_id_until_it_is_set():
    plan = make_plan(["+exp=own", "eval=eos", "runtime=venv"], INPUTS / "conf")
    point, check = plan.points[0], plan.evals[0]
    server = with_a_new_field(replace(point.server, runtime=with_a_new_field(point.server.runtime)))
    later = with_a_new_field(replace(point, server=server, load=with_a_new_field(point.load)))
    assert (later.id, later.cell_id) == (point.id, point.cell_id)
    later_kind = create_model(
        "Later", __base__=type(check.eval), __module__=check.eval.__module__, added=(int, 0)
    )
    later_eval = later_kind(**check.eval.given())
    assert replace(check, server=server, eval=later_eval).id == check.id
    assert replace(check, eval=later_eval.model_copy(update={"added": 1})).id != check.id
    assert replace(later, load=replace(later.load, added=1)).id != point.id


def test_a_new_field_of_a_prompt_changes_the_digest_once_it_is_set():
    file = read_file(PromptFile, INPUTS / "prompts.jsonl")
    later = [replace(with_a_new_field(prompt), added=1) for prompt in file.records]
    assert digest_of(later) != file.digest
