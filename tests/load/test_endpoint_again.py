"""An endpoint's figures are today's. Only a stopped run resumes, and only on the same server."""

import json
from datetime import timedelta
from functools import partial

import pytest

from sweep.cluster import run as running
from sweep.measure.measurer import Measurer
from sweep.store.results import Results
from tests.load.server import Call, Server, healthy

SLOW = partial(healthy, first_s=0.2)


class Dated(Server):
    """Says when it started, as each engine does."""

    def __init__(self, count, owner):
        self.started = 1
        super().__init__(count, model={"owned_by": owner})

    async def route(self, head, length, reader, writer, reused):
        pages = {
            ("other", "/metrics"): f"process_start_time_seconds {self.started}\n",
            ("vllm", "/metrics"): f'vllm:prompt_tokens_created{{engine="0"}} {self.started}\n',
            ("sglang", "/server_info"): json.dumps({"random_seed": self.started}),
        }
        if page := pages.get((self.models[1]["data"][0]["owned_by"], head.split()[1])):
            return await Call(self, head, b"", writer, reused).reply(200, page.encode())
        return await super().route(head, length, reader, writer, reused)


@pytest.fixture
def stopped_after_one_point(sweep, monkeypatch):
    def run(url, *overrides):
        measure = Measurer.measure

        def interrupted(self, point, context):
            if point.load.concurrency > 1:
                raise KeyboardInterrupt
            return measure(self, point, context)

        with monkeypatch.context() as patch:
            patch.setattr(Measurer, "measure", interrupted)
            assert sweep(url, *overrides).status == 130

    return run


def test_the_same_command_measures_a_restarted_server(serve, sweep):
    server = serve()
    sweep(server.url, "concurrency=[1,2]", "num_requests=2")
    server.script = SLOW
    run = sweep(server.url, "concurrency=[1,2]", "num_requests=2")
    assert run.status == 0 and all(row["median_ttft_ms"] >= 200 for row in run.points)
    assert len(Results.open(run.folder / "superseded").points) == len(run.points) == 2


def test_an_endpoint_that_is_down_does_not_show_its_old_figures(serve, sweep):
    server = serve()
    sweep(server.url)
    server.stop()
    run = sweep(server.url)
    assert (run.status, [row["status"] for row in run.points]) == (1, ["unreachable"])


@pytest.mark.parametrize(
    ("owner", "restarted", "kept"), [(None, False, [2]), ("vllm", True, [2]), ("vllm", False, [1, 2])]
)
def test_a_curve_holds_only_what_one_start_of_the_server_did(owner, restarted, kept, serve, sweep):
    server = serve(kind=Dated, owner=owner)
    sweep(server.url, "concurrency=1")
    server.started += restarted
    assert [row["concurrency"] for row in sweep(server.url, "concurrency=2").points] == kept


@pytest.mark.parametrize("restarted", [False, True])
@pytest.mark.parametrize("owner", ["vllm", "sglang", "other"])
def test_a_stopped_run_resumes_unless_the_server_restarted(
    owner, restarted, serve, sweep, stopped_after_one_point
):
    server = serve(kind=Dated, owner=owner)
    stopped_after_one_point(server.url, "concurrency=[1,2]")
    server.started, server.calls = server.started + restarted, []
    run = sweep(server.url, "concurrency=[1,2]")
    assert (run.status, len(run.points), len(server.prompts)) == (0, 2, 12 if restarted else 8)


@pytest.mark.parametrize(("hours", "requests"), [(1, 8), (0, 12)])
def test_a_server_that_cannot_show_a_restart_is_trusted_for_an_hour(
    hours, requests, serve, sweep, stopped_after_one_point, monkeypatch
):
    server = serve()
    sweep(server.url, "concurrency=[1,2]")  # a finished run, of which nothing may be taken up
    stopped_after_one_point(server.url, "concurrency=[1,2]")
    server.calls = []
    monkeypatch.setattr(running, "_RESUME_WITHIN", timedelta(hours=hours))
    run = sweep(server.url, "concurrency=[1,2]")
    assert (len(server.prompts), len({row["endpoint_id"] for row in run.points})) == (requests, 1)
