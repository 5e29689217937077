"""Writes small traces, and plays them against a server whose clock is simulated."""

import json
from contextlib import closing
from heapq import heappop, heappush
from math import inf
from types import SimpleNamespace

from sweep.core.tokenizer import Tokenizer
from sweep.load.sources import Request, RequestEnd
from sweep.load.summary import ClientReport
from sweep.plan.plan import make_plan

BLOCK = 16


def call(t, ids, out=4, took=1, tail=3, **more):
    """`ids` is a list, or the length of a prompt that starts at block 0."""
    ids = list(range(ids)) if isinstance(ids, int) else list(ids)
    return {"t": t, "in": BLOCK * len(ids) + tail, "out": out, "hash_ids": ids, "api_time": took} | more


def subagent(name, t, *calls, **more):
    return {"type": "subagent", "agent_id": name, "t": t, "requests": list(calls)} | more


def trace(*requests, **more):
    return {"block_size": BLOCK, "requests": list(requests)} | more


def write(folder, *records):
    path = folder / "sessions.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def plan_for(path, *overrides):
    usual = ["workload=sessions", "concurrency=1", "warmup_requests=0", f"load.file={path}"]
    named = {word.partition("=")[0]: word for word in (*usual, *overrides)}
    return make_plan(["+exp=endpoint", "url=http://127.0.0.1:9", *named.values()])


class SimulatedClients:
    """Takes the place of the load generator. Every reply takes `reply_s`, and no real time passes."""

    def __init__(self, reply_s, error_for, keep):
        self.reply_s, self.error_for, self.keep, self.phases = reply_s, error_for, keep, []

    def start(self, processes, attended): ...

    def send(self, target, source):
        now, ends, sent = 0.0, [], []
        self.phases.append(sent)
        while True:
            self.wait()
            if isinstance(due := source.next_request(now), Request):
                headers = dict(line.split(": ") for line in source.headers(due).decode().splitlines())
                known = vars(source.calls[due.index]) | {"at": round(now, 6), "headers": headers}
                sent.append(SimpleNamespace(**known, body=self.keep(json.loads(source.body(due)))))
                heappush(ends, (now + self.reply_s, due.index, due))
            elif ends and ends[0][0] <= due:
                now, index, request = heappop(ends)
                error = self.error_for(sent[index])
                source.on_end(request, RequestEnd(not error, now, request.max_tokens, [], 0, error))
            elif due == inf:
                return [ClientReport([], [0], [0], 0)]
            else:
                now = due


def simulate(path, *overrides, reply_s=2, error_for=lambda sent: None, keep=lambda body: body):
    """Returns what was sent in each phase: the warm-up, if there is one, and then the measurement."""
    clients = SimulatedClients(reply_s, error_for, keep)
    point = plan_for(path, *overrides).points[0]
    with closing(point.load.settings.sender(point, "model", Tokenizer.toy(), clients)) as prepared:
        clients.wait = prepared._builder.wait
        prepared.prime(None)
        prepared._lanes.begin_measuring()
        clients.send(None, prepared._lanes)
    return clients.phases


def times(sent):
    """For each agent, when its calls were sent."""
    by_agent = {}
    for one in sent:
        by_agent.setdefault(one.subagent or "main", []).append(one.at)
    return by_agent


def tokens(body):
    return [(each["role"], word) for each in body["messages"] for word in each["content"].split()]
