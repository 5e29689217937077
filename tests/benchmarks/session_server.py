"""A server with a known clock, for the benchmarks of sessions. It spends almost nothing on a long prompt.

    python -m tests.benchmarks.session_server PORT FIRST_TOKEN_S TOKEN_S [LOG]

It counts a prompt's words as its tokens. LOG gets a JSON line for each request.
"""

import asyncio
import json
import re
import sys
import time

from tests.load.server import STREAM_HEAD, event, framed

TOKENS_PER_CHUNK = 20  # as with vLLM's --stream-interval 20
MAX_TOKENS = re.compile(rb'"max_(?:completion_)?tokens": ?(\d+)')


async def stream(head, body, writer, first_s, token_s, log):
    began = time.monotonic()
    asked = int((MAX_TOKENS.search(body, len(body) - 300) or MAX_TOKENS.search(body))[1])
    words = body.count(b" ")
    if log:  # which can take its time
        words = sum(len(message["content"].split()) for message in json.loads(body)["messages"])
    writer.write(STREAM_HEAD)
    counts = sorted({*range(1, asked, TOKENS_PER_CHUNK), asked})
    for before, count in zip([0, *counts], counts, strict=False):
        await asyncio.sleep(began + first_s + token_s * (count - 1) - time.monotonic())
        choice = {"index": 0, "delta": {"content": " the" * (count - before)}}
        choice["finish_reason"] = "length" if count == asked else None
        usage = {"prompt_tokens": words, "completion_tokens": count, "total_tokens": words + count}
        writer.write(framed(event({"object": "chat.completion.chunk", "choices": [choice], "usage": usage})))
    ended = time.monotonic()
    writer.write(framed(b"data: [DONE]\n\n") + framed(b""))
    if log:
        stream_id = re.search(r"x-correlation-id: (\S+)", head)
        line = {"start": began, "end": ended, "in": words, "out": asked, "stream": stream_id and stream_id[1]}
        print(json.dumps(line), file=log, flush=True)


async def listen(port, *settings):
    async def serve(reader, writer):
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
                body = await reader.readexactly(int(head.partition("content-length:")[2].partition("\r")[0] or 0))
                if head.split()[1].endswith("/completions"):
                    await stream(head, body, writer, *settings)
                else:
                    reply = b'{"data": [{"id": "model"}]}'
                    writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(reply), reply))
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", port, limit=2**22, backlog=1024)
    print("ready", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    log = open(sys.argv[4], "a") if sys.argv[4:] else None  # noqa: PTH123, SIM115
    asyncio.run(listen(int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]), log))
