"""What a server receives is what the user gave: the fields, the headers, the route and the images."""

import base64
import gzip
import io
import json
import shutil

import pyarrow.parquet as pq
import pytest
from PIL import Image

from sweep.core.tokenizer import Tokenizer
from sweep.workloads.requests import RequestMaker
from tests.load.loads import changed, random_load
from tests.load.server import event, healthy
from tests.load.test_workloads import shared, write_lines

AS_WRITTEN = "load.prompt_salt=none"
OURS = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
LOGGED = {
    "model": "sql-adapter",
    "messages": [
        {"role": "user", "name": "ann", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "Rain."},
    ],
    "tools": [{"type": "function", "function": {"name": "weather", "parameters": {"z": 1, "a": 2}}}],
    "temperature": 0.7,
    "top_k": 20,
    "stop": ["\n"],
    "response_format": {"type": "json_object"},
    "chat_template_kwargs": {"enable_thinking": False},
    "max_completion_tokens": 3,
}
HELLO = {"messages": [{"role": "user", "content": "Hello."}]}


async def counts_by_itself(call):
    """Counts 77 prompt tokens, which no tokenizer of ours would."""
    request = call.request
    tokens = (request.get("max_completion_tokens") or request["max_tokens"]) * request.get("n", 1)
    await call.send(*[event({"choices": [{"delta": {"content": " the"}}]})] * tokens)
    await call.end(tokens, prompt_tokens=77)


def from_file(tmp_path, *lines):
    return "workload=prompts", "concurrency=1", write_lines(tmp_path / "p.jsonl", lines)


def stores(run, secret):
    kept = [
        str(pq.read_table(path).to_pylist()) if path.suffix == ".parquet" else str(path.read_bytes())
        for path in run.folder.rglob("*")
        if path.is_file()
    ]
    return any(secret in text for text in (run.output, *kept))


def test_a_logged_request_goes_out_as_written(serve, sweep, tmp_path):
    server = serve(counts_by_itself)
    run = sweep(
        server.url, *from_file(tmp_path, LOGGED | {"trace_id": 5, "stream": False}, HELLO), AS_WRITTEN
    )
    first, second = (call.request for call in server.calls[1:])
    assert first == LOGGED | OURS
    assert list(first["tools"][0]["function"]["parameters"]) == ["z", "a"]
    assert second == HELLO | OURS | {"model": "model", "temperature": 0, "max_tokens": 4}
    assert (run.status, run.points[0]["total_input_tokens"]) == (0, 2 * 77)
    assert run.requests[0]["intended_input_tokens"] is None
    assert "not used: trace_id, stream." in run.output and "(sql-adapter)" in run.output


def test_only_prompts_that_we_can_count_are_checked_against_the_servers_count(serve, sweep, tmp_path):
    async def script(call):
        await (counts_by_itself if "tools" in call.request else healthy)(call)

    run = sweep(serve(script).url, *from_file(tmp_path, LOGGED, HELLO))
    assert not any("prompt tokens" in warning for warning in run.points[0]["warnings"])


def test_several_replies_to_one_request_are_no_endless_stream(serve, sweep, tmp_path):
    run = sweep(serve(counts_by_itself).url, *from_file(tmp_path, HELLO | {"n": 8, "max_tokens": 50}))
    assert (run.status, run.points[0]["total_output_tokens"]) == (0, 400)


def test_warm_ups_use_the_route_and_the_adapter_of_the_file(serve, sweep, tmp_path):
    server = serve()
    sweep(server.url, *from_file(tmp_path, HELLO | {"model": "sql"}), "warmup_requests=1")
    assert {call.path for call in server.calls} == {"/v1/chat/completions"}
    assert [call.request["model"] for call in server.calls] == ["model", "sql", "sql"]


def test_load_body_overrides_a_line_and_null_leaves_a_field_out(serve, sweep, tmp_path):
    server = serve(counts_by_itself, counts_by_itself)
    body = ["model=null", "temperature=null", "top_k=5", "chat_template_kwargs.effort=low", 'stop=["a,b"]']
    sweep(server.url, *from_file(tmp_path, LOGGED), AS_WRITTEN, *(f"+load.body.{each}" for each in body))
    changed = {"model": "model", "top_k": 5, "stop": ["a,b"]}
    changed["chat_template_kwargs"] = {"enable_thinking": False, "effort": "low"}
    assert server.calls[1].request == {k: v for k, v in LOGGED.items() if k != "temperature"} | OURS | changed


def test_headers_go_with_every_request_beside_a_user_agent(serve, sweep):
    server = serve()
    sweep(
        server.url, "+load.headers.X-Team=a=b; 010", "+load.headers.authorization=Basic abc", "api_key=other"
    )
    assert len(server.heads) > len(server.calls) == 9
    for head in server.heads:
        assert "X-Team: a=b; 010\r\n" in head and "User-Agent: inference-sweep/" in head
        assert head.lower().count("authorization") == 1 and "Basic abc" in head


def test_secrets_of_a_request_are_not_stored_and_a_new_one_makes_no_new_point(serve, sweep):
    async def script(call):
        echo = {"error": "h-do-not-keep c-do-not-keep=1 b-do-not-keep"}
        await (call.reply(401, echo) if call.number == 1 else healthy(call))

    def secrets(end):
        headers = [f"+load.headers.Authorization=Bearer h-{end}", f"+load.headers.Cookie=c-{end}=1"]
        return [*headers, f"+load.body.auth.api_key=b-{end}", "load.max_failed_fraction=0.5"]

    server = serve(script)
    run = sweep(server.url, *secrets("do-not-keep"))
    assert server.calls[1].request["auth"] == {"api_key": "b-do-not-keep"}
    assert not stores(run, "do-not-keep")
    assert sweep(server.url, *secrets("another")).points[0]["point_id"] == run.points[0]["point_id"]
    other = sweep(server.url, *secrets("another"), "+load.headers.X-Priority=1")
    assert other.points[0]["point_id"] != run.points[0]["point_id"]


def test_a_secret_that_the_test_request_gets_back_is_not_stored(serve, sweep):
    async def refuses(call):
        await call.reply(400, {"error": "There is no key do-not-keep."})

    run = sweep(serve(refuses, refuses).url, '+load.headers={"X-Api-Key": "do-not-keep"}')
    assert "There is no key <hidden>" in run.points[0]["error"]
    assert not stores(run, "do-not-keep")


@pytest.mark.parametrize("given", ["token=9182736450", 'auth={"api_keys": ["a", "9182736450"]}'])
def test_a_secret_that_is_a_number_or_in_a_list_is_not_stored(serve, sweep, given):
    async def refuses(call):
        await call.reply(400, {"error": "There is no key 9182736450."})

    run = sweep(serve(refuses, refuses).url, f"+load.body.{given}")
    assert "There is no key <hidden>" in run.points[0]["error"]
    assert not stores(run, "9182736450")


def test_prompts_that_nobody_counted_carry_a_warning(serve, sweep, tmp_path):
    async def script(call):
        await call.send(event({"choices": [{"delta": {"content": " the"}}]}))
        await call.end(tokens=None, prompt_tokens=77)  # it then sends no usage

    [row] = sweep(serve(script).url, *from_file(tmp_path, LOGGED)).points
    assert any("did not count 1 of the prompts" in warning for warning in row["warnings"])


def test_the_stored_command_sends_the_same_requests(serve, sweep):
    server = serve(counts_by_itself, counts_by_itself)
    given = ['+load.body.user="7"', "+load.body.a.b=[1,x]", "+load.headers.X-A=b c", "load.image_size=8x4"]
    [row] = sweep(f"{server.url}/v3/chat/completions", "workload=images", *given).points
    [again] = sweep(server.url, *row["load_command"][4:]).points
    assert (again["point_id"], len(server.calls)) == (row["point_id"], 9 + 9)
    assert (server.calls[-1].request["user"], server.calls[-1].request["a"]) == ("7", {"b": [1, "x"]})


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v3/completions", "/a/b/chat/completions"])
def test_load_goes_to_the_route_that_was_given(route, serve, sweep):
    server = serve()
    assert sweep(f"{server.url}{route}/", "model=model").status == 0
    assert {(call.path, "messages" in call.request) for call in server.calls} == {(route, "chat" in route)}
    assert server.heads[0].split()[1] == route.removesuffix("/completions").removesuffix("/chat") + "/models"


def test_a_route_that_a_setting_overrules_is_named(serve, sweep):
    server = serve()
    run = sweep(f"{server.url}/v1/chat/completions", "prompt_format=ids")
    assert (run.status, server.calls[1].path) == (0, "/v1/completions")
    assert "url names the chat route" in run.output


def test_random_images_have_their_size_and_never_repeat(serve, sweep):
    server = serve(counts_by_itself, counts_by_itself)
    run = sweep(server.url, "workload=images", "load.images=2", "load.image_size=64x48")
    urls = [part["image_url"]["url"] for [turn] in server.prompts for part in turn["content"][:-1]]
    assert len(set(urls)) == 16
    assert {Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size for url in urls} == {
        (64, 48)
    }
    assert (run.status, run.points[0]["total_input_tokens"]) == (0, 8 * 77)


@pytest.fixture(params=["no template", "no tokenizer.json"])
def unreadable(request, words, tmp_path):
    folder = tmp_path / "checkpoint"
    folder.mkdir()
    (folder / "tokenizer_config.json").write_text("{}")
    if request.param == "no template":
        shutil.copy(words.folder / "tokenizer.json", folder)
    else:
        (folder / "tiktoken.model").write_text("IQ== 0\n")
    return f"tokenizer={folder}"


@pytest.mark.parametrize("workload", ["own", "load.chat_template=true"])
def test_a_model_whose_tokens_only_the_server_can_count_is_measured(
    workload, unreadable, serve, sweep, tmp_path
):
    server = serve(counts_by_itself, counts_by_itself)
    overrides = from_file(tmp_path, HELLO, HELLO) if workload == "own" else [workload, "num_requests=2"]
    run = sweep(server.url, unreadable, *overrides, "warmup_requests=1")
    assert (run.status, run.points[0]["total_input_tokens"]) == (0, 2 * 77)
    assert {call.path for call in server.calls} == {"/v1/chat/completions"}
    assert ("The server counted 154 prompt tokens, not 64" in run.output) == (workload != "own")


def test_without_a_tokenizer_json_a_random_prompt_has_a_word_for_each_token(tmp_path):
    (tmp_path / "tiktoken.model").touch()
    load, tokenizer = random_load((300, 300), (1, 1), 20), Tokenizer.from_folder(tmp_path)
    texts = {one.content["prompt"] for one in RequestMaker(load, 0, tokenizer).timed()}
    assert [len(text.split()) for text in texts] == [300] * 20
    request = next(RequestMaker(changed(load, prompt_format="ids"), 0, tokenizer).timed())
    ids = json.loads(bytes(request.content["prompt"]))
    assert len(ids) == 300 and min(ids) >= 1000


def test_a_gzipped_trace_needs_no_timestamps_and_has_its_own_block_size(serve, sweep, tmp_path):
    lines = [{"input_length": 48, "output_length": 2, "hash_ids": ids} for ids in ([1, 2, 3], [1, 2, 4])]
    (tmp_path / "t.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, lines)).encode()))
    server, trace = serve(), ["workload=trace", f"load.file={tmp_path}/t.jsonl.gz"]
    assert "set load.trace_block_tokens" in sweep(server.url, *trace).output
    trace.append("load.trace_block_tokens=16")
    assert "load.pace=closed" in sweep(server.url, *trace, "concurrency=null").output
    assert sweep(server.url, *trace, "load.pace=closed").status == 0
    assert shared(*server.prompts) == 32
