"""Decoding replies, both recorded from real engines and made up, with arrival times that the test sets."""

import random
import re
import signal
from pathlib import Path

import pytest

from sweep.load.reply import StreamedReply
from sweep.load.sources import Request
from sweep.load.summary import ClientReport, SentRequest, request_table, summarize
from tests.load.server import STREAM_HEAD, event, framed, piece

WIRE = Path(__file__).parents[1] / "data/wire"
STREAMS = {  # prompt tokens, output tokens, the first chunk's tokens where usage is running
    "llama.cpp/chat": (33, 48, None),
    "llama.cpp/completions": (5, 48, None),
    "sglang/chat": (33, 24, None),
    "sglang/chat_continuous_si20": (33, 64, 1),
    "sglang/completions": (5, 24, None),
    "sglang/completions_continuous_si20": (5, 64, 1),
    "sglang/completions_si20": (5, 64, None),
    "vllm/chat": (33, 24, None),
    "vllm/chat_continuous_si20": (33, 64, 1),
    "vllm/completions": (5, 24, None),
    "vllm/completions_continuous_si20": (5, 64, 1),
    "vllm/completions_continuous_si20_ngram": (5, 64, 1),
    "vllm/completions_si20": (5, 64, None),
}
FAILURES = {
    "llama.cpp/too_long_stream": ("http_400", "HTTP 400: request (3000 tokens) exceeds"),
    "sglang/kill_core_chat": ("cut_off", "The connection closed"),
    "sglang/too_long_stream": ("http_400", "HTTP 400: The input (3000 tokens) is longer"),
    "vllm/kill_core_chat": ("engine_error", "EngineCore encountered an issue"),
    "vllm/too_long_stream": ("http_400", "HTTP 400: This model's maximum context length"),
    "vllm/wrong_model": ("http_404", "HTTP 404: The model `nope` does not exist"),
}
END = framed(b"data: [DONE]\n\n") + framed(b"")


def outcome(reads):
    reply = StreamedReply(max_tokens=64)
    for data in reads:
        if not reply.done:
            reply.feed(data, 0)
    if not reply.done:
        reply.closed()
    return reply.status, reply.error, reply.input_tokens, reply.output_tokens, len(reply.times), reply.text


def cut(data, generator):
    count = min(generator.choice([1, 5, 50, 500]), len(data) - 1)
    edges = sorted(generator.sample(range(1, len(data)), count))
    return [data[start:end] for start, end in zip([0, *edges], [*edges, len(data)], strict=True)]


def replaying(name):
    async def script(call):
        await call.raw((WIRE / f"{name}.http").read_bytes())
        call.hang_up()

    return script


@pytest.mark.parametrize("name", STREAMS)
def test_a_recorded_stream_gives_the_engines_own_counts(name, serve, measure):
    _, [record] = measure(serve(replaying(name)), osl=64, num_requests=1)
    assert (record["status"], record["token_source"]) == ("ok", "server")
    assert (record["input_tokens"], record["output_tokens"], record["first_chunk_tokens"]) == STREAMS[name]
    if "si20" in name:
        assert len(record["itl_ms"]) == 4  # 1, 21, 41, 61 and 64 tokens; no role, finish or usage chunk


@pytest.mark.parametrize("name", FAILURES)
def test_a_recorded_failure_has_its_kind_and_the_engines_words(name, serve, measure):
    _, [record] = measure(serve(replaying(name)), osl=64, num_requests=1)
    assert record["status"] == FAILURES[name][0]
    assert record["error"].startswith(FAILURES[name][1])


@pytest.mark.parametrize("name", [*STREAMS, *FAILURES])
def test_a_recording_cut_at_any_bytes_reads_the_same(name):
    data, generator = (WIRE / f"{name}.http").read_bytes(), random.Random(name)
    whole = outcome([data])
    for _ in range(25):
        assert outcome(cut(data, generator)) == whole


CLEAN = piece("naïve") + piece(" 日本\u2028語") + piece(" 🙂", "length") + b"data: [DONE]\n\n"
SPELLINGS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "cr": CLEAN.replace(b"\n", b"\r"),
    "comments": CLEAN.replace(b"data:", b": ping\n\n: again\nid: 7\ndata:"),
    "no space": CLEAN.replace(b"data: ", b"data:"),
    "two data lines": CLEAN.replace(b'"choices":', b'"choices":\ndata: '),
    "byte order mark": b"\xef\xbb\xbf" + CLEAN,
    "no last blank line": CLEAN.rstrip(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_a_stream_reads_the_same_however_it_is_split(spelling):
    body, generator = SPELLINGS[spelling], random.Random(spelling)
    by_event = re.findall(rb"(?s).+?(?:\n\n|\Z)", body)
    for parts in ([body], by_event, *(cut(body, generator) for _ in range(40))):
        reads = [STREAM_HEAD, *map(framed, parts), framed(b"")]
        assert outcome(reads) == ("ok", None, None, 0, 3, "naïve 日本\u2028語 🙂".encode())


def test_an_interim_reply_is_passed_over():
    assert outcome([b"HTTP/1.1 103 Early Hints\r\n\r\n", STREAM_HEAD, framed(piece()), END])[0] == "ok"


def test_a_stream_with_no_length_ends_with_its_connection():
    head = b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"
    assert outcome([head, CLEAN])[0] == "ok"
    assert outcome([head, piece()])[0] == "cut_off"


def test_ctrl_c_inside_the_parser_is_not_taken_for_a_bad_reply():
    class Interrupted(StreamedReply):
        def on_body(self, body):
            signal.default_int_handler(signal.SIGINT, None)

    with pytest.raises(KeyboardInterrupt):
        Interrupted(4).feed(STREAM_HEAD + framed(piece()), 0)


@pytest.fixture
def metrics(words):
    """A point's metrics, for one request whose events arrive at these milliseconds."""

    def of(timeline, tokens):
        reply = StreamedReply(tokens)
        reply.feed(STREAM_HEAD, 0)
        for at_ms, data in timeline:
            reply.feed(framed(data), at_ms / 1000)
        reply.feed(framed(event({"choices": [], "usage": {"completion_tokens": tokens}})) + END, 999)
        sent = SentRequest(Request(0, False, 10, tokens), reply, start_s=0, sent_s=0)
        return summarize(request_table([ClientReport([sent], [0], [0], 0)], words.tokenizer))

    return of


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_ttft_is_the_first_reasoning_text_and_not_the_role_chunk(field, metrics):
    role = event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
    thought = event({"choices": [{"delta": {"content": None, field: "Hm"}}]})
    assert metrics([(1, role), (200, thought), (210, thought)], 2)["mean_ttft_ms"] == pytest.approx(200)


def test_four_tokens_a_chunk_give_the_pace_of_a_token_and_the_gap_of_a_chunk(metrics):
    row = metrics([(40 * number, piece(" the" * 4)) for number in range(1, 65)], 256)
    assert row["mean_tpot_ms"] == pytest.approx(63 * 40 / 255)
    assert (row["median_itl_ms"], row["tokens_per_chunk"]) == pytest.approx((40, 4))


@pytest.mark.parametrize(("running", "pace_ms"), [(True, 10), (False, None)])
def test_two_large_chunks_give_the_usual_tpot_and_the_true_pace_beside_it(running, pace_ms, metrics):
    chunks = [piece(" the" * 32, usage={"completion_tokens": n} if running else None) for n in (32, 64)]
    row = metrics(zip((320, 640), chunks, strict=True), 64)
    assert row["mean_tpot_ms"] == pytest.approx(320 / 63)
    assert row.get("mean_token_pace_ms") == pytest.approx(pace_ms)


def test_a_token_with_no_text_counts_where_usage_is_running(metrics):
    chunks = [
        (10 * n, piece(text, usage={"completion_tokens": n})) for n, text in enumerate(["", "", "é"], 1)
    ]
    assert metrics(chunks, 3)["mean_ttft_ms"] == pytest.approx(10)


def test_one_token_has_no_tpot_or_itl(metrics):
    assert not {"mean_tpot_ms", "mean_itl_ms"} & set(metrics([(10, piece())], 1))
