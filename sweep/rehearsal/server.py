"""A small server that stands in for an engine in rehearsals. It takes the engine's own command line.

SWEEP_STAND_IN rehearses faults, as in `die_at=8,boot_s=2`: see `Behaviour`.
"""

import argparse
import asyncio
import json
import os
import signal
import sys
import time
from dataclasses import dataclass
from typing import Any

USUAL_REPLY = "Yes."  # an eval that is rehearsed sends the right reply with each question
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


@dataclass(frozen=True)
class Behaviour:
    boot_s: float = 0
    token_ms: float = 5  # for one stream; each further stream adds a hundredth of it
    die_at_boot: float = 0  # the exit status
    die_at: float = float("inf")  # this many streams at once
    freeze_at: float = float("inf")
    refuse_resets: float = 0  # so many times
    stubborn_child: float = 0  # leaves a process, in a session of its own, that ignores SIGTERM
    report_tp: float = 0
    wrong_answers: float = 0


class StandInServer:
    def __init__(self, model: str, behaviour: Behaviour) -> None:
        self._model, self._behaviour = model, behaviour
        self._streams = self._resets = 0

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
                length = head.partition("content-length:")[2].partition("\r")[0]
                body = await reader.readexactly(int(length or 0))
                await self._route(head.split()[1].partition("?")[0], json.loads(body or "{}"), writer)
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async def _route(self, path: str, request: dict[str, Any], writer: asyncio.StreamWriter) -> None:
        if request.get("stream") and "rehearsed_reply" in request:
            return self._stream_whole(request, writer)
        if request.get("stream"):
            return await self._stream(request, writer)
        status, content = 200, dict[str, Any]()
        if path == "/v1/completions" and request.get("logprobs"):
            content = {"choices": [self._with_logprobs(request["max_tokens"])]}
        elif path.endswith("/completions"):
            message, finish = self._reply(request)
            content = {"choices": [{"text": message["content"], "message": message, "finish_reason": finish}]}
        elif path == "/v1/models":
            content = {"data": [{"id": self._model}]}
        elif path in ("/version", "/server_info"):
            tp = self._behaviour.report_tp
            content = {"version": "stand-in"} | ({"tp_size": int(tp)} if tp else {})
        elif path in ("/flush_cache", "/reset_prefix_cache", "/engine/flush_cache"):
            self._resets += 1
            status = 400 if self._resets <= self._behaviour.refuse_resets else 200
        elif path != "/health":
            status = 404
        body = json.dumps(content).encode()
        return writer.write(b"HTTP/1.1 %d -\r\ncontent-length: %d\r\n\r\n%b" % (status, len(body), body))

    def _reply(self, request: dict[str, Any]) -> tuple[dict[str, Any], str]:
        """The message and its finish_reason. A rehearsed reply is a text, or a list of tool calls."""
        reply = request.get("rehearsed_reply", USUAL_REPLY)
        if self._behaviour.wrong_answers:
            reply = "I do not know."
        if isinstance(reply, list):
            return {"content": None, "tool_calls": reply}, "tool_calls"
        return {"content": reply}, "stop"

    def _stream_whole(self, request: dict[str, Any], writer: asyncio.StreamWriter) -> None:
        message, finish = self._reply(request)
        writer.write(_STREAM_HEAD)
        _send_event(writer, json.dumps({"choices": [{"delta": message, "finish_reason": finish}]}))
        _send_event(writer, "[DONE]")
        writer.write(b"0\r\n\r\n")

    def _with_logprobs(self, count: int) -> dict[str, Any]:
        top = {" a": -0.7, " the": -1.6} if self._behaviour.wrong_answers else {" the": -0.7, " a": -1.6}
        token = next(iter(top))
        steps = {"tokens": token, "token_logprobs": top[token], "top_logprobs": top}
        logprobs = {name: [step] * count for name, step in steps.items()}
        return {"text": token * count, "logprobs": logprobs, "finish_reason": "length"}

    async def _stream(self, request: dict[str, Any], writer: asyncio.StreamWriter) -> None:
        behaviour, total = self._behaviour, request.get("max_completion_tokens") or request["max_tokens"]
        self._streams += 1
        try:
            if self._streams >= behaviour.die_at:
                print("torch.OutOfMemoryError: CUDA out of memory (rehearsed)", flush=True)
                os._exit(1)
            if self._streams >= behaviour.freeze_at:
                await asyncio.Event().wait()
            writer.write(_STREAM_HEAD)
            usage = {"prompt_tokens": _prompt_tokens(request)}
            for count in range(1, total + 1):
                await asyncio.sleep(behaviour.token_ms / 1000 * (1 + self._streams / 100))
                choice = {"delta": {"content": " the"}} if "messages" in request else {"text": " the"}
                finish = {"finish_reason": "length" if count == total else None}
                chunk = {"choices": [{**choice, **finish}], "usage": usage | {"completion_tokens": count}}
                _send_event(writer, json.dumps(chunk))
            _send_event(writer, "[DONE]")
            writer.write(b"0\r\n\r\n")
        finally:
            self._streams -= 1


def _send_event(writer: asyncio.StreamWriter, data: str) -> None:
    if writer.is_closing():
        raise ConnectionResetError
    writer.write(b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data.encode()))


def _prompt_tokens(request: dict[str, Any]) -> int:
    """As the toy tokenizer and its template count."""
    if "messages" in request:
        return 1 + sum(1 + len(str(message.get("content")).split()) for message in request["messages"])
    prompt = request["prompt"]
    return len(prompt.split() if isinstance(prompt, str) else prompt)


async def _listen(stand_in: StandInServer, host: str, port: int) -> None:
    server = await asyncio.start_server(stand_in.serve, host, port, backlog=4096)
    await server.serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--host", default="127.0.0.1")
    given = parser.parse_known_args()[0]
    settings = (pair.partition("=") for pair in os.environ.get("SWEEP_STAND_IN", "").split(",") if pair)
    behaviour = Behaviour(**{name: float(value or 1) for name, _, value in settings})
    print("Simulated: the stand-in server, in place of:", *sys.argv[1:], flush=True)
    if behaviour.stubborn_child and not os.fork():
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(3600)
        return
    time.sleep(behaviour.boot_s)
    if behaviour.die_at_boot:
        print("RuntimeError: CUDA graph capture failed (rehearsed)", flush=True)
        sys.exit(int(behaviour.die_at_boot))
    asyncio.run(_listen(StandInServer("stand-in", behaviour), given.host, given.port))


if __name__ == "__main__":
    main()
