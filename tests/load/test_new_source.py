"""A new request source fits in one file, and needs no change to the load generator."""

import json
from contextlib import nullcontext
from functools import partial
from math import inf
from pathlib import Path
from time import monotonic, thread_time

import pytest

from sweep.config.kinds import kind_of
from sweep.core.target import Target
from sweep.load.clients import Clients
from sweep.load.sources import Request, RequestSource
from sweep.load.summary import request_table, summarize
from tests.load.server import healthy

CHATS, TURNS, PAUSE_S = 4, 3, 0.05


class Chats(RequestSource):
    """Two users hold four chats. Each turn is due a pause after the last one, and a failure ends a chat."""

    def start(self, process):
        self.tickets, self.upcoming = process.tickets, []
        for _ in range(process.part_of(2)):
            self.begin_chat(due_s=0)
        return nullcontext()

    def begin_chat(self, due_s):
        if (chat := next(self.tickets)) < CHATS:
            self.upcoming.append(Request(chat * TURNS, False, input_tokens=1, max_tokens=2, due_s=due_s))

    def next_request(self, now_s):
        self.upcoming.sort(key=lambda request: request.due_s)
        due_s = self.upcoming[0].due_s if self.upcoming else inf
        return self.upcoming.pop(0) if due_s <= now_s else due_s

    def body(self, request):
        prompt = [request.index // TURNS] * request.input_tokens
        return json.dumps({"prompt": prompt, "max_tokens": request.max_tokens}).encode()

    def on_end(self, request, end):
        if end.ok and (request.index + 1) % TURNS:
            history = request.input_tokens + end.output_tokens
            self.upcoming.append(
                Request(request.index + 1, False, history, 2, end.chunk_times_s[-1] + PAUSE_S)
            )
        else:
            self.begin_chat(end.at_s)


def send(server, source, processes=1):
    with Clients(stall_s=20) as clients:
        return clients.send(Target(server.url, "model"), source, processes)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_source_can_make_each_request_from_the_end_of_the_last(processes, serve, words):
    server = serve(partial(healthy, first_s=0.01))
    table = request_table(send(server, Chats(), processes), words.tokenizer)
    rows = table.to_pylist()
    assert [(row["index"], row["input_tokens"]) for row in rows] == list(enumerate([1, 3, 5] * CHATS))
    assert len(server.calls) == summarize(table)["completed"] == CHATS * TURNS
    assert server.peak <= 2
    for before, row in ((rows[index - 1], rows[index]) for index in range(len(rows)) if index % TURNS):
        assert row["start_s"] == pytest.approx(before["start_s"] + before["e2el_ms"] / 1000 + PAUSE_S)
        assert row["send_delay_ms"] >= 0


def test_a_source_hears_of_a_request_that_failed(serve, words):
    def script(call):
        return call.reply(500, {}) if call.request["prompt"] == [3, 3, 3] else healthy(call)

    table = request_table(send(serve(script), Chats()), words.tokenizer)
    assert table["status"].to_pylist() == ["ok"] * 10 + ["http_500"]


def test_the_work_that_a_source_does_counts_as_the_clients_cpu(serve):
    class Laborious(Chats):
        def on_end(self, request, end):
            until = thread_time() + 0.02
            while thread_time() < until:
                pass
            super().on_end(request, end)

    began = monotonic()
    [report] = send(serve(), Laborious())
    assert CHATS * TURNS * 0.02 / (monotonic() - began) <= report.cpu <= 1


def test_a_source_in_a_users_file_reaches_client_processes_that_cannot_read_it(serve, words, tmp_path):
    (file := tmp_path / "chats.py").write_text(Path(__file__).read_text())
    source = kind_of("chats.Chats", RequestSource, "workload", tmp_path)()
    file.unlink()
    table = request_table(send(serve(), source, processes=2), words.tokenizer)
    assert table["status"].to_pylist() == ["ok"] * CHATS * TURNS
