import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sweep.core.target import Target
from sweep.engines import get_engine
from sweep.measure.workers import Sampled, Sampler
from sweep.report.charts.timeline import cause_of
from sweep.serve.control import Control
from tests.report.runs import point
from tests.serve.booting import eventually


@contextmanager
def worker(engine, pages):
    """Answers /metrics with each page in turn, and then with the last for ever."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write((pages.pop(0) if len(pages) > 1 else pages[0]).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        target = Target(f"http://127.0.0.1:{server.server_port}", "model")
        with closing(Control(target, get_engine(engine))) as control:
            yield Sampled("decode1", control, ())
        server.shutdown()


def two_ranks(running, kv_use, preemptions):
    return "".join(
        f'vllm:num_requests_running{{engine="{rank}"}} {running}\n'
        f'vllm:kv_cache_usage_perc{{engine="{rank}"}} {kv_use / (1 + rank)}\n'
        f'vllm:num_preemptions_total{{engine="{rank}"}} {preemptions}\n'
        for rank in range(2)
    )


def test_ranks_are_added_up_and_preemptions_count_from_the_points_start():
    pages = [two_ranks(0, 0, 10), two_ranks(4, 0.5, 10), two_ranks(3, 1, 12)]
    with worker("vllm", pages) as one, Sampler("id", 0.01, [one]) as sampler:
        eventually(lambda: len(pages) == 1)
        eventually(lambda: sampler.table() and len(sampler.table()) >= 2)
    seen = [(row["running"], row["kv_use"], row["preemptions"]) for row in sampler.table().to_pylist()]
    assert seen[:2] == [(8, 0.5, 0), (6, 1, 4)]


def test_sampling_can_be_turned_off():
    with worker("vllm", pages := ["first", "second"]) as one, Sampler("id", 0, [one]) as sampler:
        pass
    assert sampler.table() is None and len(pages) == 2


def samples(*states, worker=""):
    names = ("running", "waiting", "kv_use", "preemptions")
    return [{"worker": worker, **dict(zip(names, state, strict=True))} for state in states]


@pytest.mark.parametrize(
    ("seen", "cause"),
    [
        (samples((8, 0, 0.9, 0), (6, 2, 1, 31)), "The KV cache was full, and there were 31 preemptions."),
        (samples(*[(6, 9, 0.95, 0)] * 4), "The KV cache was full, so up to 9 requests waited."),
        (
            samples(*[(4, 12, 0.1, 0)] * 4, worker="decode1"),
            "On decode1, the batch never grew past 4 requests, so up to 12 requests waited.",
        ),
        (samples((2, 30, 0.1, 0), *[(32, 0, 0.3, 0)] * 5), None),
    ],
)
def test_a_cause_is_named_only_where_it_is_clear(seen, cause):
    assert cause_of(point(), seen) == cause
