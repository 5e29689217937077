"""The questions of a simulated run, and the stand-in server's answers. Imports only the standard library."""

import re
from typing import Any

from sweep.evals import pictures
from sweep.evals.short_questions import SHORT_QUESTIONS

_PROBLEM = "A rack holds {} nodes with {} GPUs each. How many GPUs does it hold?"
# The worked examples look the same, so only a problem with an open answer counts.
_OPEN_PROBLEM = re.compile(
    re.escape(_PROBLEM).replace(r"\{\}", r"(\d{1,9})") + r"\n(?:.*\n)?Answer:\Z",
)


def problems() -> list[tuple[str, str]]:
    """Questions and worked solutions in the style of GSM8K."""
    racks = [(nodes, gpus) for nodes in (3, 5, 9, 18) for gpus in (4, 8)]
    return [(_PROBLEM.format(*rack), _solve(*rack)) for rack in racks]


def answer(request: dict[str, Any]) -> str | None:
    """The right reply to a completions or chat request, or None if it asks none of these questions."""
    text, picture = _asked(request)
    if picture is not None:
        return pictures.recognise(picture)
    if problem := _OPEN_PROBLEM.search(text):
        return _solve(int(problem[1]), int(problem[2]))
    return SHORT_QUESTIONS.get(text)


def _solve(nodes: int, gpus: int) -> str:
    return f"It holds {nodes} * {gpus} = {nodes * gpus} GPUs.\n#### {nodes * gpus}"


def _asked(request: dict[str, Any]) -> tuple[str, str | None]:
    match request:
        case {"prompt": str(text)} | {"messages": [*_, {"content": str(text)}]}:
            return text, None
        case {"messages": [*_, {"content": [{"image_url": {"url": str(picture)}}, {"text": str(text)}]}]}:
            return text, picture
    return "", None
