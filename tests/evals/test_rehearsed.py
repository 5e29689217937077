import asyncio

import pytest

from sweep.core.target import Target
from sweep.evals import get_eval
from sweep.evals.client import EvalClient
from sweep.rehearsal.server import Behaviour, StandInServer


async def rehearse(eval, behaviour):
    async with await asyncio.start_server(StandInServer("model", behaviour).serve, "127.0.0.1") as server:
        target = Target(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", "model")
        grade = await asyncio.to_thread(eval.grade, eval.prepare(), EvalClient(target, None, 30))
    return grade.columns


@pytest.mark.parametrize("kind", ["tool_calls", "long_context", "own_questions"])
def test_the_stand_in_passes_unless_it_is_told_to_answer_wrongly(tmp_path, kind):
    (tmp_path / "mine.csv").write_text("question,answer\nPeru?,Lima")
    settings = {"data": str(tmp_path / "mine.csv"), "floor": 1} if kind == "own_questions" else {}
    eval = get_eval(kind)(name=kind, concurrency=2, **settings).rehearsed()
    assert asyncio.run(rehearse(eval, Behaviour()))["score"] == 1
    assert asyncio.run(rehearse(eval, Behaviour(wrong_answers=1)))["status"] == "check_failed"
