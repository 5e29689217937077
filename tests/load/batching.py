"""A stand-in for an engine with continuous batching, whose steady throughput is known exactly.

The same engine runs in virtual time (`simulate`) and behind a real socket (`BatchingServer`).
"""

import asyncio
from array import array
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from time import monotonic

import numpy as np
import pyarrow as pa

from sweep.analysis.validity import validity_columns
from sweep.columns.schema import REQUESTS
from sweep.core.tokenizer import Tokenizer
from sweep.load.sources import RequestSpec
from sweep.load.summary import summarize
from sweep.load.supervisor import EndedRequests, Progress, TokenCounts, estimate, out_of_step
from sweep.load.window import burst_columns, counted_metrics, overload_columns, steady_metrics, unsettled
from sweep.workloads.requests import RequestMaker
from tests.load.server import STREAM_HEAD, Server, event, framed, piece

ATTEND_EVERY_S = 0.05


@dataclass(frozen=True)
class Speed:
    """The defaults are close to vLLM's with an 8B model on an H100."""

    step_s: float = 0.0064
    per_stream_s: float = 0.00005
    per_prompt_token_s: float = 0.000022
    batch_tokens: int = 8192
    max_streams: int = 1024
    jitter: float = 0.05  # of each step
    slowing: float = 0  # the share by which steps grow longer each second
    stream_interval: int = 1  # tokens in each chunk after the first; in virtual time only

    def throughput(self, load):
        """A user's cycle is a step for each token, and the step that was under way when it sent."""
        inputs, outputs = np.mean(load.input_tokens), np.mean(load.output_tokens)
        if load.request_rate:
            return load.request_rate * outputs
        work_s = self.per_stream_s * outputs + self.per_prompt_token_s * inputs
        return load.concurrency * outputs / ((outputs + 1) * self.step_s + load.concurrency * work_s)


@dataclass(eq=False)
class Job:
    inputs: int
    outputs: int
    position: int = 0
    start_s: float = 0
    first_step: int = 0
    read: int = 0
    done: asyncio.Event = field(default_factory=asyncio.Event)
    call: object = None


class Engine:
    """Each step gives every running request a token, and reads prompts with the rest of its batch."""

    def __init__(self, speed, seed=0):
        self.speed, self.random = speed, np.random.default_rng(seed)
        self.queue, self.running, self._ending, self.steps = deque(), set(), defaultdict(list), 0
        self.streamed = 0  # the tokens that the last step sent
        self._phases = Counter()  # the running requests, by the steps in which they send a chunk

    def step(self, now_s):
        """Returns the step's length, and the requests that get their first token and their last."""
        speed, begun, read, interval = self.speed, [], 0, self.speed.stream_interval
        while self.queue and read < speed.batch_tokens and len(self.running) < speed.max_streams:
            job = self.queue[0]
            part = min(job.inputs - job.read, speed.batch_tokens - read)
            job.read, read = job.read + part, read + part
            if job.read == job.inputs:
                job.first_step = self.steps
                begun.append(self.queue.popleft())
                self.running.add(job)
                self._phases[self.steps % interval] += 1
                self._ending[self.steps + job.outputs - 1].append(job)
        seconds = speed.step_s + speed.per_stream_s * len(self.running) + speed.per_prompt_token_s * read
        ended = self._ending.pop(self.steps, [])
        chunks = self._phases[self.steps % interval] - len(begun)
        self.streamed = len(begun) + chunks * interval + sum((job.outputs - 1) % interval for job in ended)
        self.running.difference_update(ended)
        self._phases.subtract(job.first_step % interval for job in ended)
        self.steps += 1
        return seconds * self.random.normal(1, speed.jitter) * (1 + speed.slowing * now_s), begun, ended


class Lengths(RequestMaker):
    """Makes requests that have lengths but no prompts, which would be slow to make."""

    def from_draws(self, draws, max_tokens):
        return RequestSpec({}, len(draws), max_tokens)


def simulate(load, speed, seed=0):
    """Runs a point in virtual time through the product's own lengths, stopping rule and metrics.

    Returns its row, and the seconds that it took with its warm-up and its drain.
    """
    row = {
        "status": "ok",
        "concurrency": load.concurrency,
        "request_rate": load.request_rate,
        "measure": load.settings.measure,
    }
    maker = Lengths(load, seed, Tokenizer.toy())
    if load.is_steady:
        specs = out_of_step(maker.timed(), load)
        table, known, seconds = _run(load, Engine(speed, seed), specs, maker.due_times_s())
        row |= steady_metrics(summarize(table), table, load, None, known)
        return row | validity_columns(row, unsettled(row, load, ran_out=False)), seconds
    *_, warm_up_s = _run(load, Engine(speed, seed), maker.warmups())
    table, _, seconds = _run(load, Engine(speed, seed), maker.timed(), maker.due_times_s())
    row |= counted_metrics(summarize(table), table, load) | burst_columns(table, load)
    return row | overload_columns(table, load) | validity_columns(row), warm_up_s + seconds


def _run(load, engine, specs, schedule_s=None):
    now, looked_s, known, ended, ends, jobs = 0.0, 0.0, None, [], array("d"), enumerate(specs)
    totals, due_s = array("d", (0, 0, 0, 0)), next(schedule_s) if schedule_s else inf

    def send(count, at_s):
        if not (known and known.over):
            engine.queue += (Job(one.input_tokens, one.max_tokens, n, at_s) for n, one in islice(jobs, count))

    send(0 if schedule_s else load.concurrency or 0, now)
    free_users, sent_s = 0, 0.0
    while engine.queue or engine.running or free_users or (due_s < inf and not (known and known.over)):
        while due_s <= now:
            send(1, due_s)
            due_s = next(schedule_s, inf)
        seconds, begun, finished = engine.step(now)
        send(free_users, sent_s)  # they sent while this step was under way
        now = sent_s = now + seconds
        free_users = 0 if schedule_s else len(finished)
        _, outputs, inputs, _ = totals[-4:]
        outputs += engine.streamed
        totals.extend(
            (now, outputs, inputs + sum(job.inputs for job in begun), len(engine.queue) + len(begun))
        )
        for job in finished:
            ended.append(job)
            ends.extend(
                (1, job.position, job.start_s, totals[4 * job.first_step + 4], now, job.inputs, job.outputs)
            )
        # Looking less often as time goes on keeps a long point quick to simulate.
        watched = load.is_steady and ends and not (known and known.over)
        if watched and now - looked_s >= max(ATTEND_EVERY_S, now / 100):
            tokens, requests = TokenCounts(*_rows(totals, 4).T), EndedRequests(*_rows(ends, 7).T)
            known, looked_s = estimate(load, Progress(tokens, requests, np.empty((0, 2)))), now
    return _table(ended, _rows(totals, 4)[1:, 0], engine.speed.stream_interval), known, now


def _rows(values, width):
    return np.array(values).reshape(-1, width)


def _table(jobs, step_ends_s, interval):
    rows = []
    for job in sorted(jobs, key=lambda job: job.position):
        steps = job.first_step + np.append(np.arange(0, job.outputs - 1, interval), job.outputs - 1)
        times_ms = (step_ends_s[steps] - job.start_s) * 1000
        tokens = {"input_tokens": job.inputs, "output_tokens": job.outputs, "max_tokens": job.outputs}
        times = {"ttft_ms": times_ms[0], "e2el_ms": times_ms[-1], "itl_ms": np.diff(times_ms).astype("f4")}
        sent = {"status": "ok", "start_s": job.start_s, "send_delay_ms": 0, "first_chunk_tokens": 1}
        rows.append(sent | tokens | times)
    return pa.Table.from_pylist(rows, REQUESTS)


class BatchingServer(Server):
    """It takes its steps by the clock, so that a late one is made up for."""

    def __init__(self, count, speed):
        self.engine, self._stepping = Engine(speed), None
        super().__init__(count, self._answer, self._answer)

    async def _answer(self, call):
        job = Job(self.count(call.request), call.request["max_tokens"], call=call)
        call.writer.write(STREAM_HEAD)
        self.engine.queue.append(job)
        self._stepping = self._stepping or asyncio.create_task(self._step_for_ever())
        await job.done.wait()

    async def _step_for_ever(self):
        began = until = monotonic()
        token = framed(piece())
        while True:
            seconds, _, ended = self.engine.step(until - began)
            until += seconds
            await asyncio.sleep(until - monotonic())
            for job in self.engine.running:
                job.call.writer.write(token)
            for job in ended:
                usage = event({"choices": [], "usage": {"completion_tokens": job.outputs}})
                last = (piece(finish="length"), usage, b"data: [DONE]\n\n", b"")
                job.call.writer.write(b"".join(map(framed, last)))
                job.done.set()
