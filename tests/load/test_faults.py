"""Servers that misbehave: failed requests, lost connections, stalls and replies that have no end."""

import asyncio
import tracemalloc
from functools import partial

import pytest

from tests.load.server import STREAM_HEAD, Server, event, frozen, healthy, piece

GIVING_UP = {
    "error event": event({"error": {"message": "gave up"}}),
    "flat error": event({"object": "error", "message": "gave up"}),
    "named event": b'event: error\ndata: {"message": "gave up"}\n\n',
    "error field": b'error: {"message": "gave up"}\n\n',
    "abort": piece("", "abort"),
    "finish reason": piece("", "error"),
}


@pytest.mark.parametrize("how", [*GIVING_UP, "hangs up", "just ends"])
def test_a_request_that_the_engine_gives_up_is_in_no_metric(how, serve, measure):
    async def script(call):
        if call.number != 2:
            return await healthy(call)
        await call.send(piece(), piece(), piece())
        if how in GIVING_UP:
            await call.send(GIVING_UP[how])
            return await call.end(3)
        return call.hang_up() if how == "hangs up" else await call.raw(b"0\r\n\r\n")

    server = serve(script)
    row, records = measure(server, num_requests=3)
    assert row["failures"] == {"engine_error" if how in GIVING_UP else "cut_off": 1}
    assert (row["completed"], row["total_output_tokens"], row["total_input_tokens"]) == (2, 16, 64)
    assert row["mean_ttft_ms"] == pytest.approx((records[0]["ttft_ms"] + records[2]["ttft_ms"]) / 2)
    assert (row["status"], row["reconnects"], len(server.prompts)) == ("requests_failed", 0, 3)


def test_a_few_failures_leave_a_point_passed_with_a_warning(serve, measure):
    server = serve(lambda call: call.reply(500, {}) if call.number == 7 else healthy(call))
    row, _ = measure(server, num_requests=20)
    assert (row["status"], row["failures"]) == ("ok", {"http_500": 1})
    assert "1 requests failed and are left out of the metrics." in row["warnings"]


def test_streams_with_no_tokens_fail_the_point(serve, sweep):
    async def empty(call):
        await call.send(piece("", "stop"))
        await call.end(0)

    run = sweep(serve(empty, empty).url)
    [row] = run.points
    assert (run.status, row["status"]) == (1, "requests_failed")
    assert (row["completed"], row["failed"], row["failures"]) == (0, 8, {"no_tokens": 8})
    assert row["output_throughput"] is None


def test_only_the_tokens_that_came_are_counted(serve, measure):
    async def short(call):
        await call.send(*[piece()] * 10)
        await call.end(10)

    row, _ = measure(serve(short), osl=100)
    assert (row["status"], row["total_output_tokens"], row["short_outputs"]) == ("ok", 20, 2)
    assert "2 replies had fewer tokens than were asked for." in row["warnings"]


async def inflated(call):
    await call.send(piece())
    await call.end(1, prompt_tokens=5 * 32)


@pytest.mark.parametrize(
    ("first", "message"),
    [(inflated, "160 prompt tokens where 32"), (lambda call: call.reply(404, b"no such model"), "no such")],
)
def test_a_failed_test_request_stops_the_run_and_fails_every_point(first, message, serve, sweep):
    server = serve(first=first)
    run = sweep(server.url, "concurrency=[1,2,4]")
    assert (run.status, len(server.calls)) == (1, 1)
    assert [row["status"] for row in run.points] == ["probe_failed"] * 3
    assert message in run.output


def test_a_connection_closed_as_it_is_reused_costs_one_recorded_reconnect(serve, measure):
    async def script(call):
        return call.hang_up() if call.reused else await healthy(call)

    row, records = measure(serve(script), num_requests=3)
    assert (row["completed"], row["reconnects"]) == (3, 2)
    assert [record["reconnects"] for record in records] == [0, 1, 1]


@pytest.mark.parametrize(("said", "attempts"), [(b"", 2), (b"HTTP/1.1 2", 1), (STREAM_HEAD, 1)])
def test_there_is_no_second_retry_and_none_once_a_reply_has_begun(said, attempts, serve, measure):
    async def script(call):
        await call.raw(said)
        call.hang_up()

    server = serve(script)
    row, _ = measure(server, num_requests=1)
    assert (row["failures"], len(server.prompts)) == ({"cut_off": 1}, attempts)


def test_a_connection_that_was_closed_while_idle_is_not_used(serve, measure):
    async def script(call):
        await healthy(call)
        await asyncio.sleep(0.01)
        call.hang_up()

    row, _ = measure(serve(script), request_rate=4, arrival="even")
    assert (row["completed"], row["reconnects"]) == (2, 0)


def test_a_stream_may_outlast_the_deadline_while_it_makes_progress(serve, measure):
    async def script(call):  # the second request is queued for all that time
        await (healthy(call, gap_s=0.03) if call.number == 1 else healthy(call, first_s=1.2))

    row, records = measure(serve(script), osl=40, concurrency=2, stall_s=0.6)
    assert (row["status"], row["completed"]) == ("ok", 2)
    assert min(record["e2el_ms"] for record in records) > 1000


def test_a_lull_in_an_open_loop_is_no_stall(serve, measure):
    row, _ = measure(serve(partial(healthy, first_s=0.05)), request_rate=1.5, arrival="even", stall_s=0.5)
    assert row["completed"] == 2


async def only_heartbeats(call):
    while True:
        await call.send(b": ping\n\n", after_s=0.02)


@pytest.mark.parametrize("stuck", [frozen, only_heartbeats])
def test_a_stalled_point_still_has_one_record_for_each_request(stuck, serve, measure):
    server = serve(lambda call: healthy(call) if call.number <= 3 else stuck(call))
    row, records = measure(server, num_requests=10, concurrency=2, stall_s=0.4)
    assert (row["status"], row["completed"], row["failures"]) == ("stalled", 3, {"stalled": 2, "not_sent": 5})
    assert [record["index"] for record in records] == list(range(10))


def test_without_usage_the_tokenizer_counts_and_the_row_says_so(serve, measure):
    async def script(call):
        await call.send(piece(" bap dep"), piece(" fi"), piece("r gos kut", "length"))
        await call.end()

    row, _ = measure(serve(script), osl=50)
    assert (row["total_output_tokens"], row["token_source"]) == (2 * 5, "tokenizer")
    assert any("counted with the tokenizer" in warning for warning in row["warnings"])


MEBIBYTE = b"x" * 2**20
PAGE = b"HTTP/1.1 200 OK\r\ncontent-type: text/html\r\n\r\n"
ENDLESS = {  # how it begins, what it repeats, its kind
    "event": (STREAM_HEAD + b"fffffff\r\ndata: ", MEBIBYTE, "event_too_large"),
    "tokens": (STREAM_HEAD + b"fffffff\r\n", piece() * 1000, "endless_stream"),
    "comments": (STREAM_HEAD + b"fffffff\r\n", b":" + MEBIBYTE + b"\n\n", "endless_stream"),
    "error": (b"HTTP/1.1 500 -\r\n\r\n", MEBIBYTE, "http_500"),
    "page": (PAGE, MEBIBYTE, "not_a_stream"),
    "not http": (b"", MEBIBYTE, "bad_reply"),
    "not json": (STREAM_HEAD + b"fffffff\r\n", b"data: <html>\n\n", "bad_reply"),
    "nesting": (STREAM_HEAD + b"fffffff\r\n", b'data: {"error":' + b"[" * 15_000 + b"\n\n", "bad_reply"),
}


@pytest.mark.parametrize("what", ENDLESS)
def test_a_reply_with_no_end_fails_that_request_in_bounded_memory(what, serve, measure):
    beginning, repeated, kind = ENDLESS[what]

    async def script(call):
        if call.number > 1:
            return await healthy(call)
        await call.raw(beginning)
        while True:
            await call.raw(repeated)
            await asyncio.sleep(0)

    tracemalloc.start()
    try:
        _, records = measure(serve(script))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [record["status"] for record in records] == [kind, "ok"]
    assert len(records[0]["error"]) < 600
    assert peak < 48 * 2**20


def test_a_whole_completion_in_place_of_a_stream_is_named(serve, measure):
    row, _ = measure(serve(lambda call: call.reply(200, {"choices": [{"text": "Hello"}]})))
    assert row["failures"] == {"not_a_stream": 2}
    assert "not text/event-stream" in row["error"]


def test_a_request_larger_than_the_sockets_buffers_arrives_whole(serve, measure):
    row, _ = measure(serve(), isl=2_000_000, num_requests=1)
    assert row["total_input_tokens"] == 2_000_000


def test_a_connection_whose_request_was_refused_half_sent_is_not_reused(serve, measure):
    class Impatient(Server):
        async def route(self, head, length, reader, writer, reused):
            if length < 10_000:
                return await super().route(head, length, reader, writer, reused)
            writer.write(b"HTTP/1.1 413 -\r\ncontent-length: 0\r\n\r\n")
            return await frozen(None)

    row, _ = measure(serve(kind=Impatient), isl=3_000_000, stall_s=3)
    assert row["failures"] == {"http_413": 2}
