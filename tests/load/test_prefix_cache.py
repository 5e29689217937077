"""No point measures a prefix cache that already held its prompts, whatever the server was sent before."""

import json
from collections import Counter
from dataclasses import replace

import pytest

from sweep.core.target import Target
from sweep.engines import get_engine
from sweep.measure.measurer import Measurer
from sweep.model import Timeouts
from sweep.plan.plan import make_plan
from sweep.runtimes.base import Launch
from sweep.runtimes.staging import Staged
from sweep.serve.deployment import Front
from tests.load.server import Call, Server, event, healthy, piece

BLOCK_TOKENS, PREFILL_S_PER_TOKEN = 8, 0.0001
TEMPLATE_AND_TAG = 16  # tokens that any two prompts may begin with
VLLM = get_engine("vllm")


async def prefill(call):
    """The first token waits for each prompt token that is not in the cache."""
    server, prompt = call.server, call.server.ids(call.request)
    salt = call.request.get("cache_salt") if server.obeys_salt else None
    prefixes = {(salt, *prompt[:end]) for end in range(BLOCK_TOKENS, len(prompt) + 1, BLOCK_TOKENS)}
    call.cached = BLOCK_TOKENS * len(prefixes & server.cache)
    server.cache |= prefixes
    outputs = call.request.get("max_completion_tokens") or call.request["max_tokens"]
    server.counters.update(
        prompt_tokens=len(prompt), prefix_cache_hits=call.cached, generation_tokens=outputs
    )
    await healthy(call, first_s=(len(prompt) - call.cached) * PREFILL_S_PER_TOKEN)


class CachingServer(Server):
    """Keeps every prefix for ever, and counts its hits as vLLM does. `reset` is its answer to a reset."""

    def __init__(self, count, owner=None, obeys_salt=False, reset=404):
        self.cache, self.counters, self.obeys_salt, self.reset = set(), Counter(), obeys_salt, reset
        self.ids, self.resets = count.__self__.ids, []
        super().__init__(count, prefill, prefill, model={"owned_by": owner})

    async def route(self, head, length, reader, writer, reused):
        if head.startswith(("POST /reset_prefix_cache", "POST /flush_cache", "POST /engine/flush_cache")):
            self.resets.append(head.split()[1])
            return await Call(self, head, await reader.readexactly(length), writer, reused).reply(
                self.reset, {}
            )
        if not head.startswith("GET /metrics"):
            return await super().route(head, length, reader, writer, reused)
        text = "".join(f"vllm:{name}_total {value}\n" for name, value in self.counters.items())
        return await Call(self, head, b"", writer, reused).reply(200, text.encode())

    def were_cached(self, text):
        """For each request with that text in it."""
        return [call.cached > TEMPLATE_AND_TAG for call in self.calls if text in json.dumps(call.request)]


def write(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return f"load.file={path}"


def sentence(word):
    return f"{word} " * 40 + "the"


def prompts(folder):
    return "workload=prompts", write(
        folder / "p.jsonl", [{"prompt": sentence(word)} for word in ("bap", "bar")]
    )


def conversations(folder):
    def turns(word):
        said = [("system", sentence("kip")), ("user", sentence(word)), ("assistant", "the"), ("user", "the")]
        return {"messages": [{"role": role, "content": text} for role, text in said]}

    return "workload=sessions", write(folder / "c.jsonl", [turns("bap"), turns("bar")])


def trace(folder):
    lines = [{"timestamp": 0, "input_length": 560, "output_length": 1, "hash_ids": [0, n]} for n in (1, 2, 3)]
    return "workload=trace", write(folder / "t.jsonl", lines), "load.pace=closed"


def agents(folder):
    calls = [{"t": 0, "in": 16 * n, "out": 2, "hash_ids": list(range(n)), "api_time": 0} for n in (4, 6)]
    return "workload=sessions", write(folder / "a.jsonl", [{"block_size": 16, "requests": calls}])


WORKLOADS = {
    "random": lambda folder: (),
    "shared prefix": lambda folder: (
        "workload=shared_prefix",
        "load.shared_prefixes=1",
        "num_requests=4",
        "isl=64",
    ),
    "steady": lambda folder: ("load.measure=steady", "num_requests=4"),
    **{each.__name__: each for each in (prompts, conversations, trace, agents)},
}


@pytest.mark.parametrize("workload", WORKLOADS)
def test_an_endpoint_that_has_served_a_point_is_as_cold_the_next_time(workload, serve, sweep, tmp_path):
    server, overrides, runs = serve(kind=CachingServer), WORKLOADS[workload](tmp_path), []
    for folder in ("results", "second", "results"):
        server.calls[1:] = []
        run = sweep(server.url, *overrides, "concurrency=1", f"results_dir={tmp_path / folder}")
        timed = server.calls[-len(run.requests) :]
        runs.append([(call.cached > TEMPLATE_AND_TAG, server.count(call.request)) for call in timed])
    assert runs[0] == runs[1] == runs[2] and not runs[0][0][0]
    shares_prefixes = workload in ("shared prefix", "conversations", "trace", "agents")
    assert any(cached for cached, _ in runs[0]) == shares_prefixes


@pytest.mark.parametrize(
    ("owner", "obeys_salt", "as_written"), [(None, True, False), ("vllm", False, False), ("vllm", True, True)]
)
def test_a_files_prompts_are_sent_as_written_where_a_cache_salt_works(
    owner, obeys_salt, as_written, serve, sweep, tmp_path
):
    server = serve(kind=CachingServer, owner=owner, obeys_salt=obeys_salt)
    run = sweep(server.url, *prompts(tmp_path), "concurrency=[1,2]")
    assert (run.status, server.were_cached(sentence("bap"))) == (0, [False, False])
    assert (server.prompts.count(sentence("bap")) == 2) == as_written
    assert len({row["prompt_salt"] for row in run.points}) == 2


@pytest.mark.parametrize("workload", ["random", "prompts", "trace"])
def test_a_rows_salt_sends_its_prompts_again_and_a_cache_that_has_them_is_found(
    workload, serve, sweep, tmp_path
):
    server, fresh = (serve(kind=CachingServer, owner="vllm") for _ in range(2))
    overrides = (*WORKLOADS[workload](tmp_path), "concurrency=1")
    [first] = sweep(server.url, *overrides).points
    again = (*overrides, f"load.prompt_salt={first['prompt_salt']}")
    assert sweep(fresh.url, *again).status == 0
    assert fresh.prompts[-first["completed"] :] == server.prompts[-first["completed"] :]
    run = sweep(server.url, *again)
    assert run.status == 1 and "already held prompts" in run.points[0]["invalid_reason"]


def test_hits_that_a_server_reports_on_new_prompts_leave_its_row_valid(serve, measure):
    async def script(call):
        usage = {"completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 30}}
        await call.send(piece(finish="length"), event({"choices": [], "usage": usage}))
        await call.end()

    assert measure(serve(script), osl=1)[0]["valid"]
    assert "already held" in measure(serve(script), osl=1, prompt_salt="none")[0]["invalid_reason"]


@pytest.mark.parametrize(("reset", "tries"), [(404, 1), (200, 2)])
def test_our_own_server_gets_new_prompts_if_its_cache_cannot_be_emptied(
    reset, tries, serve, command, words, tmp_path
):
    """It either has no reset, or reports one and keeps the prompts."""
    server = serve(kind=CachingServer, reset=reset)
    booted = make_plan(["+exp=quickstart", "engine=vllm", "hardware=cpu"]).points[0].server
    planned = make_plan(command(server.url, *prompts(tmp_path), "concurrency=[1,2]")).points
    first, second = (replace(point, server=booted) for point in planned)
    launch = Launch("client", booted.runtime, ())
    front = Front(Target(server.url, "model"), "vllm", Staged(None, words.folder), launch)
    with Measurer(front, Timeouts(), environ={}) as measurer:
        measurer.prepare([first, second])
        results = [measurer.measure(point, None) for point in (first, *[second] * tries)]
    assert [len(result.flaws) for result in results] == [0, *[1] * (tries - 1), 0]
    assert all(flaw.may_pass for result in results for flaw in result.flaws)
    assert (
        results[0].row["prompt_salt"] is None
        and max(call.cached for call in server.calls[-2:]) <= TEMPLATE_AND_TAG
    )


@pytest.mark.parametrize(
    ("overrides", "route", "are_salted"),
    [
        (
            "engine=sglang +server.args.enable-hicache=true +server.args.hicache-storage-backend=file",
            "/flush_cache",
            [True, True],
        ),
        (
            "engine=vllm +server.args.kv-transfer-config.kv_connector=LMCacheConnectorV1",
            "/reset_prefix_cache",
            [True, True],
        ),
        ("engine=vllm router=dynamo +server.args.kv-offloading-size=1", "/engine/flush_cache", [False, True]),
    ],
)
def test_a_reset_that_cannot_reach_the_offloaded_kv_is_partial_and_no_point_finds_that_kv(
    overrides, route, are_salted, serve, command, words, tmp_path
):
    """A store outlasts the boot, so even the first point may find an earlier server's prompts in it."""
    server = serve(kind=CachingServer, reset=200)
    booted = make_plan(["+exp=quickstart", "hardware=h100", *overrides.split()]).points[0].server
    planned = make_plan(command(server.url, *prompts(tmp_path), "concurrency=[1,2]")).points
    launch = Launch("client", booted.runtime, ())
    front = Front(Target(server.url, "model"), booted.engine, Staged(None, words.folder), launch)
    with Measurer(front, Timeouts(), environ={}) as measurer:
        results = [measurer.measure(replace(point, server=booted), None) for point in planned]
    assert [(result.row["cache_reset"], result.flaws) for result in results] == [("partial", [])] * 2
    assert [bool(result.row["prompt_salt"]) for result in results] == are_salted
    assert set(server.resets) == {route}
    assert max(call.cached for call in server.calls[-2:]) <= TEMPLATE_AND_TAG


def measured(row, requests):
    """Keeps what a busy machine cannot change. It can delay a first token, but never hasten one."""
    prefill_ms = row["total_input_tokens"] * (1 - row["prefix_cache_hit_rate"]) * PREFILL_S_PER_TOKEN * 1000
    assert sum(request["ttft_ms"] for request in requests) >= prefill_ms
    return {
        name: row[name] for name in ("status", "completed", "total_input_tokens", "prefix_cache_hit_rate")
    }


@pytest.mark.parametrize(("shared_tokens", "hit_rate"), [(0, 0), (32, 3 / 8)])
def test_points_measure_the_same_in_either_order(shared_tokens, hit_rate, serve, measure):
    """Where half of each prompt is shared, that half is a hit for three requests of the four."""
    load = {"isl": 64, "osl": 1, "engine": VLLM, "num_requests": 4, "warmup_requests": 2}
    load |= {"shared_prefix_fraction": shared_tokens / 64, "prompt_salt": "none"}

    def run(server, order):
        return {users: measured(*measure(server, concurrency=users, **load)) for users in order}

    server = serve(kind=CachingServer)
    upwards, downwards = run(server, [1, 2, 4]), run(serve(kind=CachingServer), [4, 2, 1])
    assert upwards == downwards
    assert {(row["status"], row["prefix_cache_hit_rate"]) for row in upwards.values()} == {("ok", hit_rate)}
    # The same prompts do hit the cache, so the server would have shown any that two points shared.
    assert run(server, [4])[4]["prefix_cache_hit_rate"] == 1


async def prefill_and_tell(call):
    """Gives the hits in its reply, as a server with no /metrics may."""
    end = call.end

    async def end_with_hits(tokens):
        usage = {"prompt_tokens_details": {"cached_tokens": call.cached}}
        await call.send(event({"choices": [], "usage": usage}))
        await end(tokens)

    call.end = end_with_hits
    await prefill(call)
    call.server.counters.clear()


@pytest.mark.parametrize("script", [prefill, prefill_and_tell])
@pytest.mark.parametrize("workload", [conversations, agents])
def test_sessions_that_the_cache_already_held_are_not_valid(workload, script, serve, sweep, tmp_path):
    server = serve(kind=CachingServer, owner="vllm")
    server.script = script
    overrides = (*workload(tmp_path), "concurrency=1", "load.prompt_salt=none")
    [cold], [warm] = (sweep(server.url, *overrides).points for _ in range(2))
    assert cold["valid"] and "already held prompts" in warm["invalid_reason"]


def test_conversations_that_repeat_each_other_may_hit_the_cache(serve, sweep, tmp_path):
    kind, _ = conversations(tmp_path)
    lines = [json.loads((tmp_path / "c.jsonl").read_text().splitlines()[0])] * 8
    server = serve(kind=CachingServer, owner="vllm")
    overrides = (kind, write(tmp_path / "same.jsonl", lines), "concurrency=1", "load.prompt_salt=none")
    [row] = sweep(server.url, *overrides).points
    assert row["valid"] and row["prefix_cache_hit_rate"] > 0.8


def test_a_reset_that_leaves_sessions_behind_is_seen_in_the_replies(serve, command, words, tmp_path):
    server = serve(kind=CachingServer, reset=200)
    server.script = prefill_and_tell
    booted = make_plan(["+exp=quickstart", "engine=vllm", "hardware=cpu"]).points[0].server
    [point] = make_plan(command(server.url, *agents(tmp_path), "concurrency=1")).points
    launch = Launch("client", booted.runtime, ())
    front = Front(Target(server.url, "model"), "vllm", Staged(None, words.folder), launch)
    with Measurer(front, Timeouts(), environ={}) as measurer:
        result = measurer.measure(replace(point, server=booted), None)
    assert result.needs_fresh_boot and not result.flaws
