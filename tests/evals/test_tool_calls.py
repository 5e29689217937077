import json
from pathlib import Path

import pyarrow as pa
import pytest

from sweep.columns.schema import ANSWERS, EVALS
from sweep.core.errors import UsageError
from sweep.evals.client import EvalClient
from sweep.evals.tool_calls import ToolCalls
from sweep.evals.tool_requests import as_sent, bundled_requests
from sweep.plan.plan import make_plan

BUNDLED = {
    json.dumps([each.body["messages"], each.body.get("tool_choice")]): each for each in bundled_requests()
}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
ASK = [{"role": "user", "content": "Weather in Oslo?"}]
CALL = {"role": "assistant", "content": None, "tool_calls": as_sent([("weather", {"city": "Oslo"})])}


def response(request, message, finish_reason="tool_calls"):
    """A stream has each call's name in one chunk and its arguments in several, as the engines send them."""
    if not request.get("stream"):
        return 200, {"choices": [{"message": message, "finish_reason": finish_reason}]}
    deltas = [{key: value for key, value in message.items() if key != "tool_calls"}]
    for index, call in enumerate(message.get("tool_calls", ())):
        name, arguments = call["function"].values()
        pieces = [arguments[:7], arguments[7:]] if isinstance(arguments, str) else [arguments]
        deltas.append({"tool_calls": [call | {"index": index, "function": {"name": name}}]})
        deltas += [{"tool_calls": [{"index": index, "function": {"arguments": piece}}]} for piece in pieces]
    choices = [[{"delta": delta}] for delta in deltas] + [[{"delta": {}, "finish_reason": finish_reason}], []]
    events = [json.dumps({"choices": each}) for each in choices] + ["[DONE]"]
    return 200, "".join(f"data: {event}\n\n" for event in events).encode()


def model(place=None, spoil=None, when_streamed=(False, True)):
    """Answers each bundled request rightly. `spoil` changes the calls for one, and may add to the message."""

    def respond(request):
        question = BUNDLED[json.dumps([request["messages"], request.get("tool_choice")])]
        message = {"content": None, "tool_calls": as_sent(question.example)}
        if f"'{place}'" in question.place and request.get("stream", False) in when_streamed:
            message |= spoil(message["tool_calls"])
        return message.get("response") or response(request, message, message.pop("finish", "tool_calls"))

    return respond


def first(**changes):
    return lambda calls: {"tool_calls": [calls[0] | {"function": calls[0]["function"] | changes}]}


def says(content, finish="stop", **more):
    return lambda calls: {"tool_calls": [], "content": content, "finish": finish, **more}


def grade(server, engine=None, context=None, **settings):
    eval = ToolCalls(name="tool_calls", concurrency=2, **settings)
    return eval.grade(eval.prepare(), EvalClient(server.target, context, 30, engine))


def test_right_calls_pass_whether_streamed_or_not(serve):
    result = grade(server := serve(model()))
    assert [result.columns[name] for name in ("status", "score", "questions", "faults")] == ["ok", 1, 28, {}]
    assert sum(bool(request.get("stream")) for request in server.requests) == 14
    assert set(result.columns) <= set(EVALS.names)
    assert pa.Table.from_pylist(result.answers, ANSWERS)["streamed"].to_pylist() == [False, True] * 14


ORDER = {"address": {"city": "Osaka", "floor": 12}, "items": [{"name": "lamp", "count": "2"}]}
FAULTS = [
    ("one call", first(name="get_wether"), "unknown tool"),
    ("named", first(name="get_time"), "wrong tool"),
    ("one call", first(arguments='{"city": "Lisbon", "unit": "cels'), "not JSON"),
    ("one call", first(arguments={"city": "Lisbon", "unit": "celsius"}), "not JSON"),
    ("no arguments", first(arguments=""), "not JSON"),
    ("one call", first(arguments='{"city": "Lisbon"}'), "against the schema"),
    ("nested", first(arguments=json.dumps(ORDER)), "against the schema"),
    ("references", first(arguments='{"stops": [{"city": "Osaka"}], "budget": null}'), "against the schema"),
    ("digits as text", first(arguments='{"code": 20417}'), "against the schema"),
    ("escapes", first(arguments='{"text": "Zo said"}'), "against the schema"),
    ("parallel", lambda calls: {"tool_calls": [call | {"id": "same"} for call in calls]}, "bad id"),
    ("parallel", lambda calls: {"tool_calls": calls[:1]}, "lost call"),
    ("one call", lambda calls: {"finish": "stop"}, "bad finish_reason"),
    ("one call", says("It is sunny."), "no call"),
    ("after a result", says(""), "no call"),
    ("after a result", says(None, reasoning="I should call get_weather."), "only reasoning"),
    ("after two results", says('<tool_call>{"name": "get_weather"}'), "leaked markup"),
    ("one call", lambda calls: {"content": "]<]minimax[>[</tool_call>"}, "leaked markup"),
    ("one call", lambda calls: {"content": "Let me see.</think>"}, "leaked reasoning"),
    ("one call", lambda calls: {"response": (500, b"KeyError in the parser")}, "server error"),
]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_each_kind_of_broken_call_is_caught_even_if_only_one_way_has_it(serve, is_streamed):
    server = serve(None)
    for place, spoil, flaw in FAULTS:
        server.respond = model(place, spoil, [is_streamed])
        eval = ToolCalls(name="tool_calls", concurrency=1)
        asked = [each for each in eval.prepare() if f"'{place}'" in each.place or "'numbers'" in each.place]
        columns = eval.grade(asked, EvalClient(server.target, None, 30)).columns
        assert (columns["status"], columns["score"], columns["faults"]) == ("check_failed", 0.75, {flaw: 1})
        assert f"1 {flaw} (only when {'' if is_streamed else 'not '}streamed)" in columns["error"]
        assert f"the request '{place}'" in columns["error"]


def test_a_stream_that_gives_parallel_calls_one_index_or_never_finishes_is_caught(serve):
    def spoilt(change):
        def respond(request):
            status, body = model()(request)
            return status, change(body) if request.get("stream") else body

        return grade(serve(respond)).columns["faults"]

    assert spoilt(lambda body: body.replace(b'"index": 1', b'"index": 0')) == {"unknown tool": 2}
    assert spoilt(lambda body: body.replace(b'"tool_calls"}', b"null}")) == {"server error": 14}


@pytest.mark.parametrize(
    ("place", "spoil"),
    [
        ("parallel", lambda calls: {"tool_calls": calls[:1]}),
        ("after two results", says("Lisbon is warmer.")),
        ("named", lambda calls: {"finish": "stop"}),
    ],
)
def test_what_a_sound_server_may_do_passes(serve, place, spoil):
    assert grade(serve(model(place, spoil))).columns["score"] == 1


def test_calls_can_be_forced_and_held_to_their_schemas():
    eval = ToolCalls(name="tool_calls", tool_choice="required", strict=True)
    requests = [eval.request(question, None) for question in eval.prepare()]
    assert sum(request["tool_choice"] == "required" for request in requests) == 13  # one names its tool
    assert all(tool["function"]["strict"] for request in requests for tool in request["tools"])


def test_a_reply_that_is_cut_off_is_not_a_broken_call(serve):
    columns = grade(serve(model("nested", says(None, "length", reasoning="Hmm")))).columns
    assert (columns["truncated"], columns["wrong"], columns["faults"]) == (2, 0, {})
    assert "raise eval.tool_calls.max_tokens" in columns["error"]


def without_a_parser(request):
    if request == "/server_info":
        return 200, {"tool_call_parser": None}
    return response(request, {"content": '<tool_call>{"name": "get_time"}</tool_call>'}, "stop")


VLLM_REFUSAL = '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'


@pytest.mark.parametrize(
    ("engine", "respond", "status"),
    [
        ("vllm", lambda request: (400, {"error": {"message": VLLM_REFUSAL}}), "unsupported"),
        ("sglang", without_a_parser, "unsupported"),
        (None, without_a_parser, "check_failed"),
    ],
)
def test_a_server_with_no_parser_gets_the_flag_and_no_score(serve, engine, respond, status):
    columns = grade(serve(respond), engine, questions=2).columns
    assert (columns["status"], columns.get("score")) == (status, None)
    assert "--tool-call-parser" in columns["error"]


@pytest.mark.parametrize(
    ("overrides", "missing"),
    [
        ("engine=vllm +server.args.tool_call_parser=hermes", "--enable-auto-tool-choice"),
        ("engine=sglang", "--tool-call-parser"),
        ("engine=sglang router=dynamo", "--dyn-tool-call-parser"),
        ("engine=sglang +server.args.tool-call-parser=auto +grid.small.replicas=2", None),
        ("engine=sglang router=dynamo +server.args.dyn-tool-call-parser=hermes", None),
    ],
)
def test_flags_that_show_no_parser_are_refused_before_any_boot(overrides, missing):
    words = ["+exp=quickstart", "hardware=h100", "eval=tool_calls", *overrides.split()]
    if missing:
        with pytest.raises(UsageError, match=f"Add {missing} to"):
            make_plan(words)
    else:
        assert len(make_plan(words).evals) == 1


def test_an_endpoint_can_be_rehearsed_although_its_flags_are_not_known():
    assert make_plan(
        ["+exp=endpoint", "url=http://127.0.0.1:1", "eval=tool_calls", "cluster=rehearsal"]
    ).evals


def logged(tmp_path, *records):
    path = Path(tmp_path, "log.jsonl")
    path.write_text("\r\n".join(map(json.dumps, records)), encoding="utf-8-sig")
    return str(path)


def test_logged_requests_are_sent_as_they_were_written(serve, tmp_path):
    result = {"role": "tool", "tool_call_id": "call00000", "content": "4 degrees"}
    data = logged(
        tmp_path,
        {
            "model": "old",
            "messages": ASK,
            "tools": [WEATHER],
            "temperature": 1,
            "max_tokens": 99,
            "stream": True,
        },
        {"custom_id": "b", "body": {"messages": ASK, "tools": [WEATHER["function"]]}},
        {"messages": [*ASK, CALL, result, {"role": "assistant", "content": "Cold."}], "tools": [WEATHER]},
    )
    server = serve(lambda request: response(request, CALL))
    assert grade(server, data=data).columns["correct"] == 6
    usual = {"model": "model", "messages": ASK, "tools": [WEATHER], "temperature": 0, "max_tokens": 8192}
    whole = sorted(
        (each for each in server.requests if "stream" not in each), key=lambda each: each["max_tokens"]
    )
    assert whole == [usual | {"temperature": 1, "max_tokens": 99}, usual, usual]


def with_schema(schema):
    return {"messages": ASK, "tools": [{"name": "weather", "parameters": schema}]}


@pytest.mark.parametrize(
    ("record", "refusal"),
    [
        ({"messages": ASK}, "needs 'messages' and 'tools'"),
        (with_schema(CITY) | {"tool_choice": "none"}, "tool_choice is 'none'"),
        (with_schema({"type": "dict"}), r"schema of weather is wrong at \$.type"),
        (
            with_schema({"properties": {"a": {"$ref": "#/$defs/a"}}}),
            "refers to #/.defs/a, which is not in it",
        ),
    ],
)
def test_a_request_that_cannot_be_judged_is_refused_with_its_line(tmp_path, record, refusal):
    with pytest.raises(UsageError, match=f"line 2: .*{refusal}"):
        ToolCalls(name="tool_calls", data=logged(tmp_path, with_schema(CITY), record)).prepare()


def test_no_schema_is_fetched(serve, tmp_path):
    host = serve(lambda path: (200, CITY))
    with pytest.raises(UsageError, match="Nothing is fetched"):
        ToolCalls(name="tool_calls", data=logged(tmp_path, with_schema({"$ref": f"{host.url}/a"}))).prepare()
    hidden = with_schema({"$ref": "#/elsewhere", "elsewhere": {"$ref": f"{host.url}/a"}})
    columns = grade(serve(lambda request: response(request, CALL)), data=logged(tmp_path, hidden)).columns
    assert (columns["status"], host.requests) == ("runner_error", [])
