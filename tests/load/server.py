"""A real HTTP server whose every reply is scripted by the test."""

import asyncio
import json
import socket
from contextlib import suppress
from threading import Thread

STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def framed(body):
    return b"%x\r\n%b\r\n" % (len(body), body)


def event(content):
    return b"data: %b\n\n" % json.dumps(content, ensure_ascii=False).encode()


def piece(text=" the", finish=None, **rest):
    return event({"choices": [{"text": text, "finish_reason": finish}], **rest})


class Call:
    """One request, and the means to answer it."""

    def __init__(self, server, head, body, writer, reused):
        self.server, self.head, self.writer, self.reused = server, head, writer, reused
        self.path, self.request = head.split()[1], json.loads(body or "{}")
        self.number = len(server.calls)  # the test request's is 0
        self._streaming = False

    async def raw(self, data):
        self.writer.write(data)
        await self.writer.drain()

    async def reply(self, status, content):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        await self.raw(b"HTTP/1.1 %d -\r\ncontent-length: %d\r\n\r\n%b" % (status, len(body), body))

    async def send(self, *events, after_s=0):
        await asyncio.sleep(after_s)
        head, self._streaming = b"" if self._streaming else STREAM_HEAD, True
        await self.raw(head + b"".join(map(framed, events)))

    async def end(self, tokens=None, prompt_tokens=None):
        usage = {
            "prompt_tokens": prompt_tokens or self.server.count(self.request),
            "completion_tokens": tokens,
        }
        await self.send(*([] if tokens is None else [event({"choices": [], "usage": usage})]))
        await self.raw(framed(b"data: [DONE]\n\n") + framed(b""))

    def hang_up(self):
        self.writer.close()


async def healthy(call, first_s=0, gap_s=0):
    tokens = call.request.get("max_completion_tokens") or call.request["max_tokens"]
    for count in range(1, tokens + 1):
        choice = {"delta": {"content": " the"}} if "messages" in call.request else {"text": " the"}
        choice["finish_reason"] = "length" if count == tokens else None
        await call.send(event({"choices": [choice]}), after_s=first_s if count == 1 else gap_s)
    await call.end(tokens)


async def frozen(call):
    await asyncio.Event().wait()


class Server:
    """`script` answers every completion but the first, which is the test request."""

    def __init__(self, count, script=healthy, first=healthy, tls=None, model=None, port=0):
        self.count, self.script, self.first = count, script, first
        self.models = (200, {"data": [{"id": "model", **(model or {})}]})
        self.calls, self.heads, self.in_flight, self.peak = [], [], 0, 0
        self._socket = socket.create_server(("127.0.0.1", port), backlog=2048)
        self.port = self._socket.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self._loop, self._dead = asyncio.new_event_loop(), asyncio.Event()
        self._thread = Thread(target=self._run, args=(tls,), daemon=True)
        self._thread.start()

    @property
    def prompts(self):
        """In order of arrival, without the test request's."""
        return [call.request.get("prompt") or call.request["messages"] for call in self.calls[1:]]

    def die(self):
        """For a script to call."""
        self._listener.close()
        self._dead.set()

    def stop(self):
        with suppress(RuntimeError):  # it has died already
            self._loop.call_soon_threadsafe(self._dead.set)
        self._thread.join()

    def _run(self, tls):
        async def listen():
            self._listener = await asyncio.start_server(self._serve, sock=self._socket, ssl=tls, backlog=2048)
            await self._dead.wait()
            self._listener.close()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(listen())

    async def _serve(self, reader, writer):
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        reused = False
        with suppress(asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
            while not writer.is_closing():
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                self.heads.append(head)
                length = int(head.lower().partition("content-length:")[2].partition("\r")[0] or 0)
                await self.route(head, length, reader, writer, reused)
                reused = True
        writer.close()

    async def route(self, head, length, reader, writer, reused):
        call = Call(self, head, await reader.readexactly(length), writer, reused)
        if not call.path.endswith("/completions"):
            return await call.reply(*(self.models if call.path.endswith("/models") else (404, {})))
        self.calls.append(call)
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            return await (self.script if call.number else self.first)(call)
        finally:
            self.in_flight -= 1
