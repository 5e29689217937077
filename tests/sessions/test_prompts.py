"""What is sent: lengths, shared prefixes, roles and headers."""

import json
from itertools import combinations, groupby, takewhile
from random import Random

import pytest

from tests.reference import REFERENCE
from tests.sessions.traces import BLOCK, call, simulate, subagent, tokens, trace, write


def roles(sent):
    return [(role, len(list(words))) for role, words in groupby(role for role, _ in tokens(sent.body))]


def shared(first, second):
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


def random_trace(random):
    """Each call extends, cuts or forks any earlier prompt, in the main agent or in a sub-agent."""
    prompts, requests, calls = [[]], [], {}
    for number in range(1, 16):
        base = random.choice(prompts[-3:])
        kept = base[: random.choice([len(base), random.randint(0, len(base))])]
        prompts.append(ids := kept + [100 * number + n for n in range(random.randint(not kept, 4))])
        calls[number] = one = call(number, ids, out=number * 3, took=random.choice([0, 1, 3]), tail=number)
        requests.append(subagent(str(number), number, one) if number > 1 and random.random() < 0.2 else one)
    return trace(*requests, system_tokens=random.choice([0, 20])), calls


@pytest.mark.parametrize("seed", range(8))
def test_prompts_have_the_recorded_lengths_and_share_exactly_the_recorded_prefixes(tmp_path, seed):
    record, calls = random_trace(Random(seed))
    [sent] = simulate(write(tmp_path, record))
    prompts = {one.body["max_completion_tokens"] // 3: tokens(one.body) for one in sent}
    assert {n: len(prompt) for n, prompt in prompts.items()} == {n: one["in"] for n, one in calls.items()}
    for a, b in combinations(calls, 2):
        recorded = shared(calls[a]["hash_ids"], calls[b]["hash_ids"])
        assert shared(prompts[a], prompts[b]) // BLOCK == recorded


def test_new_blocks_are_the_last_reply_and_then_the_users(tmp_path):
    calls = call(0, 4, out=20), call(1, 7, out=99), call(2, [0, 1, 2, 3, 4, 10, 11], tail=0)
    [sent] = simulate(write(tmp_path, trace(*calls, tool_tokens=10, system_tokens=10)))
    assert list(map(roles, sent)) == [
        [("system", 32), ("user", 35)],
        [("system", 32), ("user", 32), ("assistant", 32), ("user", 19)],
        [("system", 32), ("user", 32), ("assistant", 32), ("user", 16)],
    ]


def test_plays_of_one_session_share_only_the_system_message_and_sessions_share_nothing(tmp_path):
    one = trace(call(0, 4), subagent("a", 1, call(0, [9])), system_tokens=BLOCK)
    [sent] = simulate(write(tmp_path, one, one), "load.duration_s=12")
    first, other, again = (each.body["messages"] for each in sent if not each.subagent)
    assert first[0] == again[0] != other[0]
    markers = [each.body["messages"][-1]["content"].partition("\n\n")[0] for each in sent]
    assert markers[::2] == markers[1::2] and len(set(markers)) == 3 and markers[0].startswith("[rid:")


def test_each_stream_has_a_session_header_of_its_own(tmp_path):
    path = write(tmp_path, *[trace(call(0, 1), subagent("a", 1, call(0, [9])), call(3, 2))] * 2)
    [sent] = simulate(path, "+load.headers.x-correlation-id=mine")
    ids = [one.headers["X-Session-ID"] for one in sent]
    assert ids == [one.headers["X-SMG-Routing-Key"] for one in sent]
    assert (ids[0], ids[3], len(set(ids))) == (ids[2], ids[5], 4)
    assert (
        len({one.headers["X-Request-ID"] for one in sent}) == 6 and "X-Correlation-ID" not in sent[0].headers
    )
    [(parent, child, *_)] = simulate(path, "load.session_headers=X-Dynamo-Session-ID")
    assert child.headers["X-Dynamo-Parent-Session-ID"] == parent.headers["X-Dynamo-Session-ID"]


def test_a_conversation_is_sent_turn_by_turn_with_its_recorded_replies(tmp_path):
    texts = {"gpt": "left over", "human": 'Grüß "dich"'}, {"gpt": "a b c", "human": "more"}
    turns = [{"from": speaker, "value": text} for pair in texts for speaker, text in pair.items()]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Look it up."}]},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
        {"role": "tool", "tool_call_id": "1", "content": "42"},
        {"role": "assistant", "content": "It is 42"},
    ]
    records = {"conversations": turns}, {"conversations": []}, {"messages": messages, "tools": [{"a": 1}]}
    [sent] = simulate(write(tmp_path, *records), "osl=7")
    first, second, third, fourth = (one.body for one in sent)
    assert first["messages"] == second["messages"][:1] == [{"role": "user", "content": 'Grüß "dich"'}]
    assert second["messages"][1:] == [
        {"role": "assistant", "content": "a b c"},
        {"role": "user", "content": "more"},
    ]
    assert (third["messages"], fourth["messages"], fourth["tools"]) == (
        messages[:2],
        messages[:4],
        [{"a": 1}],
    )
    assert [one.body["max_completion_tokens"] for one in sent] == [3, 7, 1, 3]


@pytest.mark.skipif(not (REFERENCE / "agentic_traces").exists(), reason="needs the sample sessions")
def test_the_sample_sessions_give_their_published_totals():
    def lengths(body):
        return sum(each["content"].count(" ") + 1 for each in body["messages"]), body["max_completion_tokens"]

    [everything] = simulate(REFERENCE / "agentic_traces", "concurrency=4", keep=lengths)
    for name, totals in json.loads((REFERENCE / "agentic_totals.json").read_text()).items():
        sent = [one for one in everything if name in ("all", f"{one.session}.json")]
        assert len(sent) == totals["requests"]
        assert (
            sum(one.subagent is not None and "/" not in one.subagent for one in sent)
            == totals["subagent_requests"]
        )
        assert sum(one.body[0] for one in sent) == totals["input_tokens"]
        assert sum(one.body[1] for one in sent) == totals["output_tokens_asked"]
        assert sum(one.ideal_cached_tokens for one in sent) == totals["hit_tokens"]
        assert sum(one.cacheable_tokens for one in sent) == 64 * totals["blocks"]
