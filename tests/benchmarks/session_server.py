"""A server with a known clock, for the benchmarks of sessions. It spends almost nothing on a long prompt.

    python -m tests.benchmarks.session_server FIRST_TOKEN_S TOKEN_S [TOKENIZER_DIR]

It prints its port. `GET /truth` lists the requests since it was last asked. Its replies count a prompt's
spaces as its tokens. With a tokenizer, it keeps the prompts, and `/truth` has their real lengths.
"""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import httpx

from sweep.core.tokenizer import Tokenizer
from tests.benchmarks.metronome import ROOT, SERVER_CORE, Metronome, Run
from tests.load.server import STREAM_HEAD, event, framed

TOKENS_PER_CHUNK = 20  # as with vLLM's --stream-interval 20
MAX_TOKENS = re.compile(rb'"max_(?:completion_)?tokens": ?(\d+)')
MARKER = re.compile(r"^\[rid:\w+\]\n\n")


class SessionServer:
    def __init__(self, first_s, token_s, tokenizer=None):
        self.first_s, self.token_s, self.served = float(first_s), float(token_s), []
        self.tokenizer = tokenizer and Tokenizer.from_folder(Path(tokenizer))

    async def listen(self):
        server = await asyncio.start_server(self.serve, "127.0.0.1", 0, limit=2**22, backlog=1024)
        print(server.sockets[0].getsockname()[1], flush=True)
        await server.serve_forever()

    async def serve(self, reader, writer):
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
                length = head.partition("content-length:")[2].partition("\r")[0]
                path, body = head.split()[1], await reader.readexactly(int(length or 0))
                if path.endswith("/completions"):
                    await self.stream(body, writer)
                else:
                    reply = json.dumps(self.truth() if path == "/truth" else {"data": [{"id": "model"}]})
                    writer.write(f"HTTP/1.1 200 OK\r\ncontent-length: {len(reply)}\r\n\r\n{reply}".encode())
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async def stream(self, body, writer):
        began, spaces = time.monotonic(), body.count(b" ")
        asked = int((MAX_TOKENS.search(body, len(body) - 300) or MAX_TOKENS.search(body))[1])
        writer.write(STREAM_HEAD)
        counts = sorted({*range(1, asked, TOKENS_PER_CHUNK), asked})
        for before, count in zip([0, *counts], counts, strict=False):
            await asyncio.sleep(began + self.first_s + self.token_s * (count - 1) - time.monotonic())
            choice = {"index": 0, "delta": {"content": " the" * (count - before)}}
            choice["finish_reason"] = "length" if count == asked else None
            usage = {"prompt_tokens": spaces, "completion_tokens": count, "total_tokens": spaces + count}
            chunk = {"object": "chat.completion.chunk", "choices": [choice], "usage": usage}
            writer.write(framed(event(chunk)))
        self.served.append(({"start": began, "end": time.monotonic(), "out": asked}, self.tokenizer and body))
        writer.write(framed(b"data: [DONE]\n\n") + framed(b""))

    def truth(self):
        """A prompt's length leaves out the chat template, and the marker of its play."""
        served, self.served = self.served, []
        length = cache(lambda text: len(self.tokenizer.encode(MARKER.sub("", text))))
        for request, body in served:
            if body:
                request["in"] = sum(length(message["content"]) for message in json.loads(body)["messages"])
        return [request for request, _ in served]


class RunningServer(Metronome):
    def truth(self):
        return httpx.get(f"{self.url}/truth", trust_env=False, timeout=120).json()

    def sweep(self, tokenizer, *overrides):
        """Counting spaces suits the words of a session, but not the test request's random text."""
        return super().sweep(tokenizer, *overrides, "load.max_prompt_error=0.5")

    def harness(self, program, tokenizer, traces, *flags):
        """Runs agentx-harness, and returns its records. It asks for no other address, and no download."""
        output = Path(tempfile.mkdtemp(dir=self._folder))
        argv = [
            # When it is told to stay offline, it takes the tokenizer's folder for a name on the hub.
            *("env", "--unset=HF_HUB_OFFLINE", f"AIPERF_DATASET_MMAP_CACHE_DIR={output}", program, "profile"),
            *(f"--url={self.url}", "--model=model", f"--tokenizer={tokenizer}", "--endpoint-type=chat"),
            *(f"--input-file={traces}", "--custom-dataset-type=weka_trace", f"--artifact-dir={output}"),
            *("--no-gpu-telemetry", "--no-server-metrics", "--ui=none", "--use-server-token-count"),
            # Its scenario refuses local files and short runs unless the result is marked as unofficial.
            *("--scenario=inferencex-agentx-mvp", "--unsafe-override", "--streaming", "--random-seed=42"),
            *("--trace-idle-gap-cap-seconds=300", *flags),
        ]
        # Sessions that are played once end before its timed window does, which it reports as an error.
        cost = self._run(argv, expected_error="ProfileMetricCoverageError")
        records = list(map(json.loads, (output / "profile_export.jsonl").read_text().splitlines()))
        return Run({"records": records}, self.truth(), *cost)


@contextmanager
def session_server(*settings):
    argv = ["taskset", "-c", SERVER_CORE, sys.executable, "-m", __name__, *settings]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(map(str, argv), cwd=ROOT, stdout=subprocess.PIPE) as process,
    ):
        try:
            yield RunningServer(int(process.stdout.readline()), folder)
        finally:
            process.kill()


if __name__ == "__main__":
    asyncio.run(SessionServer(*sys.argv[1:]).listen())
