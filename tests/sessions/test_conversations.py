"""Conversations in the forms of public data sets and logs, played as sessions and sent as prompts."""

import json

import pytest

from sweep.core.errors import UsageError
from sweep.core.tokenizer import Tokenizer
from sweep.workloads.requests import RequestMaker, encode_request
from tests.sessions.traces import plan_for, simulate, write


def said(role, content, **more):
    return {"role": role, "content": content} | more


def share_gpt(*turns, key="value", **more):
    return {"conversations": [{"from": speaker, key: text} for speaker, text in turns]} | more


def tool_call(number, city):
    function = {"name": "weather", "arguments": json.dumps({"city": city})}
    return {"id": f"call{number:05}", "type": "function", "function": function}


SYSTEM, FIRST, REPLY, SECOND = (
    said("system", "Be brief."),
    said("user", "Name a colour."),
    said("assistant", "Dark blue."),
    said("user", "Another one."),
)
WEATHER = {"name": "weather", "description": "Gives the weather.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": WEATHER}]
OSLO, ROME = ({"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Rome"))
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,cG5n"}}
FORMS = {
    "capitals": share_gpt(("System", "Be brief."), ("Human", FIRST["content"]), ("GPT", "Dark blue.")),
    "ai": share_gpt(("human", FIRST["content"]), ("ai", "Dark blue."), system="Be brief."),
    "text": share_gpt(("human", FIRST["content"]), ("gpt", "Dark blue."), key="text", system="Be brief."),
    "no roles": {
        "conversation": [{"content": FIRST["content"]}, {"content": "Dark blue."}],
        "system": "Be brief.",
    },
    "turns of messages": {"turns": [SYSTEM, FIRST, REPLY]},
    "batch": {"custom_id": "1", "body": {"messages": [SYSTEM, FIRST], "max_tokens": 2}},
    "payload": {"payload": {"messages": [SYSTEM, FIRST]}, "output_length": 2},
    "log": {"request": {"body": json.dumps({"messages": [SYSTEM, FIRST], "max_completion_tokens": 2})}},
    "table": {"messages": json.dumps([SYSTEM | {"name": None}, FIRST]), "max_new_tokens": 2, "tools": ""},
    "AIPerf": {
        "turns": [{"role": "system", "text": "Be brief."}, {"text": FIRST["content"], "output_length": 2}]
    },
}
TOOL_TURNS = share_gpt(
    ("human", "Is it raining?"),
    ("function_call", json.dumps(OSLO)),
    ("observation", '{"rain": true}'),
    ("gpt", "Yes, it is."),
    tools=json.dumps([WEATHER]),
)


@pytest.fixture
def played(tmp_path):
    """The calls that these records give as sessions."""
    (tmp_path / "a.png").write_bytes(b"png")
    return lambda *records, overrides=(): simulate(write(tmp_path, *records), "osl=7", *overrides)[0]


@pytest.fixture
def prompted(tmp_path):
    """The bodies that these records give as prompts."""
    (tmp_path / "a.png").write_bytes(b"png")

    def bodies(*records):
        load = plan_for(write(tmp_path, *records), "workload=prompts", "osl=2").points[0].load
        specs = RequestMaker(load, 0, Tokenizer.toy()).timed()
        return [json.loads(encode_request(spec, load.settings, "model")) for spec in specs]

    return bodies


@pytest.fixture(params=["sessions", "prompts"])
def workload(request):
    return f"workload={request.param}"


@pytest.fixture
def first_body(workload, played, prompted):
    return lambda record: played(record)[0].body if "sessions" in workload else prompted(record)[0]


def messages_of(call):
    return call["messages"] if isinstance(call, dict) else call.body["messages"]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_request(first_body, form):
    body = first_body(FORMS[form])
    assert messages_of(body) == [SYSTEM, FIRST]
    assert body.get("max_completion_tokens", body.get("max_tokens")) == 2 and "tools" not in body


@pytest.mark.parametrize(
    ("user", "assistant", "key"),
    [("Human", "GPT", "value"), ("human", "ai", "value"), ("human", "gpt", "text")],
)
def test_each_reply_is_requested_however_its_role_is_spelt(played, user, assistant, key):
    turns = (user, FIRST["content"]), (assistant, "Dark blue."), (user, "Another one."), (assistant, "Green.")
    sent = played(share_gpt(*turns, key=key))
    assert list(map(messages_of, sent)) == [[FIRST], [FIRST, REPLY, SECOND]]
    assert [one.body["max_completion_tokens"] for one in sent] == [2, 1]


def test_lines_that_share_a_session_id_are_its_requests(played):
    def lines(name):
        for turn in range(3):
            messages = [SYSTEM, said("user", name), *[REPLY, SECOND] * turn]
            delay = 200.5 if turn else None
            yield {"session_id": name, "messages": messages, "output_length": 11 * (turn + 1), "delay": delay}

    one, other = list(lines("one")), list(lines("other"))
    sent = played(*(line for pair in zip(one, other, strict=True) for line in pair))
    assert [call.session for call in sent] == ["one"] * 3 + ["other"] * 3
    assert list(map(messages_of, sent)) == [line["messages"] for line in one + other]
    assert sum(call.body["max_completion_tokens"] for call in sent) == 132
    assert [call.at for call in sent[:3]] == pytest.approx([0, 2.2005, 4.401])


def test_a_sessions_line_may_rewrite_its_history_and_change_its_fields(played):
    lines = [
        {"messages": [SYSTEM, FIRST, REPLY, SECOND], "temperature": 0.5},
        {"messages": [SYSTEM, said("user", "In short: blue.")], "tools": TOOLS},
        {"messages": [SYSTEM, said("user", "In short: blue."), REPLY, FIRST], "temperature": 0.5},
    ]
    sent = played(*(line | {"session_id": 0} for line in lines))
    assert list(map(messages_of, sent)) == [line["messages"] for line in lines]
    assert [(one.body["temperature"], one.body.get("tools")) for one in sent] == [
        (0.5, None),
        (0, TOOLS),
        (0.5, None),
    ]


def test_a_conversation_with_a_session_id_of_its_own_is_played_turn_by_turn(played):
    sent = played({"session_id": "a", "messages": [FIRST, REPLY, SECOND]})
    assert list(map(messages_of, sent)) == [[FIRST], [FIRST, REPLY, SECOND]]


@pytest.mark.parametrize(
    "records",
    [
        [
            {
                "turns": [
                    {"text": "One", "output_length": 5},
                    {"text": "Two", "delay": 500, "extra": {"top_k": 3}},
                ]
            }
        ],
        [
            {"session_id": "a", "text_input": "One", "output_length": 5},
            {"session_id": "a", "text_input": "Two", "delay": 500, "extra": {"top_k": 3}},
        ],
    ],
)
def test_a_reply_that_was_not_recorded_is_made_up_at_its_length(played, records):
    first, second = played(*records)
    question, reply, follow_up = messages_of(second)
    assert (question, follow_up) == (said("user", "One"), said("user", "Two"))
    assert (reply["role"], len(reply["content"].split())) == ("assistant", 5)
    assert (second.at, second.body["max_completion_tokens"], second.body["top_k"]) == (2.5, 7, 3)
    assert "top_k" not in first.body


def test_a_data_sets_tool_turns_become_openais(played, prompted):
    first, second = played(TOOL_TURNS)
    [prompt] = prompted(TOOL_TURNS)
    assert first.body["tools"] == second.body["tools"] == prompt["tools"] == TOOLS
    assert messages_of(first) == messages_of(prompt) == [said("user", "Is it raining?")]
    assert messages_of(second)[1:] == [
        said("assistant", None, tool_calls=[tool_call(1, "Oslo")]),
        said("tool", '{"rain": true}', tool_call_id="call00001"),
    ]


@pytest.mark.parametrize(
    "turns",
    [
        [said("function_call", json.dumps([OSLO, ROME])), said("observation", '["wet", "dry"]')],
        [said("tool_call", OSLO), said("tool_call", ROME), said("tool", "wet"), said("tool", "dry")],
        [
            said("assistant", None, tool_calls=[{"function": OSLO}, ROME]),
            said("tool_response", "wet"),
            said("tool_response", "dry"),
        ],
    ],
)
def test_each_of_several_tool_calls_gets_its_result(played, turns):
    assert messages_of(played({"messages": [FIRST, *turns]})[1])[1:] == [
        said("assistant", None, tool_calls=[tool_call(1, "Oslo"), tool_call(2, "Rome")]),
        said("tool", "wet", tool_call_id="call00001"),
        said("tool", "dry", tool_call_id="call00002"),
    ]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [said("user", "<image>Why?")], "images": ["a.png"]},
        share_gpt(("human", "<image>Why?"), image="a.png"),
        {"messages": [said("user", [{"type": "image", "text": None}, "Why?"])], "images": ["a.png"]},
        {"messages": [said("user", [{"type": "image", "image": "a.png"}, {"type": "text", "text": "Why?"}])]},
        {
            "messages": [
                said(
                    "user",
                    [
                        {"type": "input_image", "image_url": PICTURE["image_url"]["url"]},
                        {"type": "input_text", "text": "Why?"},
                    ],
                )
            ]
        },
    ],
)
def test_an_image_is_sent_where_the_record_puts_it(first_body, record):
    assert messages_of(first_body(record)) == [said("user", [PICTURE, {"type": "text", "text": "Why?"}])]


def test_whatever_shapes_the_request_is_sent(first_body):
    fields = {"model": "adapter", "n": 2, "temperature": 0.7, "response_format": {"type": "json_object"}}
    body = first_body({"messages": [REPLY, FIRST], "extra_body": {"own": 1}} | fields)
    assert body.items() >= (fields | {"own": 1}).items() and messages_of(body) == [REPLY, FIRST]


def test_other_keys_are_left_out_and_named(first_body, workload, tmp_path):
    record = {"conversation": [FIRST | {"toxic": False}], "model": "gpt-4", "language": "English"}
    body = first_body(record)
    assert (messages_of(body), body["model"], "language" in body) == ([FIRST], "model", False)
    [note] = [note for note in plan_for(write(tmp_path, record), workload).notes if "not used" in note]
    assert note.endswith("are not used: model, language, conversation[].toxic.")


@pytest.mark.parametrize(
    ("record", "why"),
    [
        (
            share_gpt(("human", "Hi."), ("narrator", "Later.")),
            r"conversations\[1\] has the unknown role 'narrator'",
        ),
        ({"messages": [said("customer", "Hi.")]}, r"messages\[0\] has the unknown role 'customer'"),
        ({"messages": [{"role": "user", "parts": ["Hi."]}]}, r"messages\[0\] has no 'content'"),
        (
            share_gpt(("human", "Hi."), ("gpt", "Yes."), key="markdown"),
            r"conversations\[0\] has no 'content'",
        ),
        ({"messages": [said("user", [{"type": "tool_result"}])]}, "a part of type 'tool_result'"),
        ({"messages": [said("user", [{"type": "text"}])]}, "a part of type 'text'"),
        ({"messages": [said("user", [{"type": "image"}])]}, "names no URL or file"),
        (
            share_gpt(("human", "Hi."), ("function_call", "weather()")),
            "tool call that is text that is not valid",
        ),
        ({"prompt": "Hi.", "extra_body": {"messages": True}}, "extra_body cannot hold"),
        ({"messages": [FIRST], "tools": "weather"}, "tools is text that is not valid JSON"),
    ],
)
def test_an_unknown_role_or_form_is_refused(tmp_path, workload, record, why):
    with pytest.raises(UsageError, match=f"line 1: .*{why}"):
        plan_for(write(tmp_path, record), workload)
