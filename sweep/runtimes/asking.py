"""Runs a short Python program inside a server's runtime, to learn what is installed there."""

import json
import re
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sweep.core.errors import Failure
from sweep.core.status import Status
from sweep.model import Server
from sweep.node.process import Process
from sweep.runtimes.base import Installed, Launch

_MAX_WAIT_S = 300  # importing an engine from a cold network disk takes minutes
_OFFLINE = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "VLLM_NO_USAGE_STATS": "1"}

# Files carry the question and the answer, because engines log to their output as they are imported.
_FRAME = """
import json, pathlib, sys
folder = pathlib.Path(sys.argv[1])
del sys.argv[1:]
question = json.loads((folder / "question.json").read_text())
{program}
(folder / "answer.json").write_text(json.dumps(answer))
"""


def ask_runtime(
    program: str, question: Any, server: Server, installed: Installed, environ: Mapping[str, str]
) -> Any:
    """Runs Python source in the server's runtime. The source reads `question` and sets `answer`."""
    is_python = server.program and re.fullmatch(r"python[\d.]*", Path(server.program[0]).name)
    with tempfile.TemporaryDirectory(prefix="sweep-", ignore_cleanup_errors=True) as folder:
        Path(folder, "question.json").write_text(json.dumps(question))
        Path(folder, "ask.py").write_text(_FRAME.format(program=program))
        argv = [server.program[0] if is_python else "python3", f"{folder}/ask.py", folder]
        name = f"sweep-ask-{uuid.uuid4().hex[:8]}"
        launch = Launch(name, server.runtime, argv, server.env, _OFFLINE, scratch=folder)
        with Process(installed.command(launch, environ), stop_s=2) as process:
            if process.exit_status(wait_s=_MAX_WAIT_S) is None:
                raise Failure(Status.SETUP_FAILED, f"It gave no answer in {_MAX_WAIT_S} s.")
            if not (answer := Path(folder, "answer.json")).exists():
                raise Failure(Status.SETUP_FAILED, process.cause())
            return json.loads(answer.read_text())
