"""The stand-in server takes whatever a real one does, so that any load can be rehearsed."""

import json

import httpx


def test_the_stand_in_answers_a_logged_request(stand_in):
    turns = [{"role": "user", "content": [{"type": "text", "text": "Hi."}]}, {"role": "assistant"}]
    request = {"messages": turns, "max_completion_tokens": 3, "stream": True}
    reply = httpx.post(f"{stand_in[0]}/v1/chat/completions", json=request, trust_env=False)
    *_, last, _ = reply.text.strip().split("\n\n")
    assert json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"] == 3
