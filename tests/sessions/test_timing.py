"""When calls are sent. Replies take 2 s unless a test says otherwise, and were recorded as taking 1 s."""

import pytest

from tests.sessions.traces import call, simulate, subagent, times, trace, write

AGENTX = ("workload=agentx", "load.start_within=[0.5,0.5]")


def played(folder, *requests, overrides=(), **server):
    return times(simulate(write(folder, trace(*requests)), *overrides, **server)[-1])


def helper(name, t, *starts, first=100, **more):
    return subagent(name, t, *(call(at, range(first, first + n + 1)) for n, at in enumerate(starts)), **more)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [((), [0, 6, 8, 13]), (["load.speed=2"], [0, 4, 6, 9.5]), (["load.pace=closed"], [0, 2, 4, 6])],
)
def test_a_pause_runs_from_the_end_of_the_reply(tmp_path, overrides, expected):
    calls = call(100, 1), call(105, 2), call(106, 3, took=None), call(109, 4)
    assert played(tmp_path, *calls, overrides=overrides) == {"main": expected}


def test_subagents_start_when_the_call_before_them_returns_and_keep_their_stagger(tmp_path):
    helpers = helper("a", 3, 0, 2), helper("b", 4.5, 4.5, first=200)  # relative times, and absolute ones
    sent = played(tmp_path, call(0, 1), *helpers, call(7, 2))
    assert sent == {"main": [0, 8], "a": [2, 5], "b": [3.5]}


def test_the_joining_call_waits_for_the_subagents_and_for_its_own_pause_together(tmp_path):
    requests = call(0, 1), helper("a", 1, 0, 1, 2), call(5, 2)
    assert played(tmp_path, *requests) == {"main": [0, 8], "a": [2, 4, 6]}
    assert played(tmp_path, *requests, reply_s=1) == {"main": [0, 5], "a": [1, 2, 3]}


def test_only_the_first_call_after_a_subagents_end_awaits_it(tmp_path):
    requests = call(0, 1), helper("a", 1, 0, 9, duration_ms=10_000), call(2, 2), call(11, 3)
    assert played(tmp_path, *requests, reply_s=3) == {"main": [0, 4, 17], "a": [3, 14]}


def test_an_overlapping_subagent_starts_at_its_offset_and_one_with_no_caller_is_left_out(tmp_path):
    requests = helper("early", 0, 0, first=200), call(0, 1, took=5), helper("a", 0.5, 0)
    assert played(tmp_path, *requests) == {"main": [0], "a": [0.5]}


def test_an_unnamed_agent_runs_beside_the_main_one(tmp_path):
    other = call(2, [0, 50], took=6), call(8, [0, 50, 51])
    requests = call(0, 2), other[0], call(3, 3), other[1], call(9, 4)
    assert played(tmp_path, *requests) == {"main": [0, 4, 11], "main/fork_1": [2, 6]}


@pytest.mark.parametrize(("gap_s", "agents"), [(10, ["main"]), (4000, ["main", "main/fork_1"])])
def test_a_rewritten_history_is_the_same_agent_unless_it_comes_much_later(tmp_path, gap_s, agents):
    assert (
        list(played(tmp_path, call(0, 8), call(gap_s, [0, 1, 20]), call(gap_s + 5, [0, 1, 20, 21]))) == agents
    )


def test_idle_time_is_capped_in_a_session_and_in_the_whole_run(tmp_path):
    sleeper, busy = trace(call(0, 1), call(1001, 2)), trace(*(call(5 * n, n + 1) for n in range(80)))
    [alone] = simulate(write(tmp_path, sleeper))
    [together] = simulate(write(tmp_path, sleeper, busy), "concurrency=2")
    assert [one.at for one in alone] == [0, 12]
    assert [one.at for one in together if one.session == "0"] == [0, 302]


def test_a_lane_takes_the_next_session_once_its_background_subagents_have_ended(tmp_path):
    path = write(tmp_path, trace(call(0, 1), helper("a", 1, 0, 1)), *[trace(call(0, 1), call(6, 2))] * 2)
    [sent] = simulate(path, "concurrency=2")
    assert {one.session: one.at for one in sent if not (one.turn or one.subagent)} == {"0": 0, "1": 0, "2": 6}


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ("HTTP 400: This model's Maximum Context length is 8", {"main": [0, 4], "a": [2]}),
        ("HTTP 500: no", {"main": [0, 6], "a": [2, 4]}),
    ],
)
def test_an_overflow_ends_its_stream_and_another_error_does_not(tmp_path, error, expected):
    requests = call(0, 1), helper("a", 1, 0, 1), call(3, 2)
    assert played(tmp_path, *requests, error_for=lambda sent: sent.subagent and error) == expected


def test_agentx_primes_warms_up_and_then_measures_from_that_state(tmp_path):
    main = [call(4 * n, n + 1) for n in range(11)]
    path = write(tmp_path, trace(*main[:5], helper("a", 17, 0, 1, 9, 10, 30, duration_ms=99_000), *main[5:]))
    warm_up, timed = simulate(path, *AGENTX, "warmup_requests=2", "load.duration_s=40")
    # Half of the session's 47 s have passed: six of the main agent's calls, and two of the sub-agent's.
    expected = [(0, None, 5), (0, "a", 1), (2, None, 6), (2, "a", 2)]
    assert [(one.at, one.subagent, one.turn) for one in warm_up] == expected
    assert {one.body["max_completion_tokens"] for one in warm_up} == {1}
    assert {one.body["max_completion_tokens"] for one in timed} == {4}
    assert times(one for one in timed if one.play == 0) == {"a": [0, 21], "main": [3, 8, 13, 18]}
    assert times(one for one in timed if one.play == 1) == {"main": [23, 28, 33, 38]}


def test_a_timed_point_stops_if_no_call_fits_the_context(tmp_path):
    path = write(tmp_path, trace(call(0, 1), call(1, 2)))
    assert len(simulate(path, "load.duration_s=3600", error_for=lambda sent: "maximum context")[0]) < 200
