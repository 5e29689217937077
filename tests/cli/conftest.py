import json
import socket
import subprocess
import sys

import pytest

from sweep.core.tokenizer import Tokenizer
from sweep.serve.claim import Claim
from tests.serve.booting import eventually, new_slot


@pytest.fixture
def stand_in(tmp_path_factory):
    """The URL of a running stand-in server, and its tokenizer's folder."""
    folder, toy = tmp_path_factory.mktemp("tokenizer"), Tokenizer.toy()
    toy.backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(toy.config))
    with Claim(new_slot(), 0) as claim:
        server = subprocess.Popen([sys.executable, "-m", "sweep.rehearsal.server", "--port", str(claim.port)])

        def listens():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", claim.port)) == 0

        eventually(listens)
        yield f"http://127.0.0.1:{claim.port}", folder
        server.kill()
        server.wait()
