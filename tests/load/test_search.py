"""The search for the highest concurrency, rate or speed within limits."""

import asyncio
import json
import math
import random

import pytest

from sweep.analysis.limits import Capacity
from sweep.analysis.rows import speed_of
from sweep.core.errors import UsageError
from sweep.model import Search
from sweep.plan.plan import make_plan
from sweep.strategy.search import Step, next_level, step_of
from tests.load.batching import Speed, simulate
from tests.load.server import frozen, healthy

WHOLE_RANGE = Search((), 1, 1024)
CURVES = {  # the latency at a load, as a multiple of its limit, which is reached at a load of 1
    "linear": lambda load: load,
    "floor": lambda load: 0.6 + 0.4 * load,
    "steep": lambda load: 0.1 + 0.9 * load**4,
    "wall": lambda load: 0.1 if load <= 1 else 5 * load,
    "misleading": lambda load: 0.999 if load <= 1 else 1000,
}


def search(strain_at, within=WHOLE_RANGE):
    """The highest load that passed, and how many steps that took."""
    steps = {}
    while level := next_level(within, steps):
        assert level not in steps and within.lowest <= level <= within.highest
        strain = strain_at(level)
        steps[level] = Step(strain <= 1, strain)
    return max((level for level, step in steps.items() if step.passed), default=0), len(steps)


@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
def test_every_limit_is_found_within_two_percent(curve):
    for limit in range(1025):
        found, steps = search(lambda level, limit=limit: curve(level / (limit or 0.5)))
        assert limit / 1.02 <= found <= limit
        assert steps <= 12


@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
def test_every_rate_is_found_within_two_percent(curve):
    rates = Search((), 0.25, 100, "request_rate")
    for limit in (0.25 * 1.013**power for power in range(460)):
        found, _ = search(lambda level, limit=limit: curve(level / limit), rates)
        assert limit / 1.02 <= found <= limit


@pytest.mark.parametrize("curve", ["linear", "floor", "steep", "wall"])
def test_a_range_that_passes_or_fails_whole_takes_few_steps(curve):
    found, steps = search(lambda level: CURVES[curve](level / 2000))
    assert found == 1024 and steps <= 4
    found, steps = search(lambda level: CURVES[curve](level / 0.4))
    assert found == 0 and steps <= 4


@pytest.mark.parametrize("curve", ["linear", "floor", "steep"])
def test_a_smooth_curve_takes_fewer_steps_than_the_nine_of_halving(curve):
    steps = [search(lambda level, n=n: CURVES[curve](level / n))[1] for n in range(20, 1000, 10)]
    assert sum(steps) / len(steps) < 7


@pytest.mark.parametrize(("noise", "fewest_hits"), [(0.02, 0.99), (0.03, 0.95)])
def test_with_noise_the_limit_is_found_within_five_percent(noise, fewest_hits):
    """Latency is in proportion to concurrency. Below 20 users, one user is more than 5%."""
    generator, hits = random.Random(0), []
    for _ in range(2000):
        limit = math.exp(generator.uniform(0, math.log(1024)))
        found, steps = search(lambda level, limit=limit: level * generator.gauss(1, noise) / limit)
        assert steps <= 12
        hits.append(abs(found - int(limit)) <= max(0.05 * limit, 1))
    assert sum(hits) / len(hits) >= fewest_hits


def simulated_search(speed, *words):
    """The rows of a whole search of a simulated server, and its limits."""
    plan = make_plan(["+exp=endpoint", "url=http://127.0.0.1:1", "prompt_format=ids", "search=true", *words])
    [point], limits, steps, rows = plan.points, plan.config.limits, {}, []
    while level := next_level(point.search, steps):
        step = point.at_level(level)
        rows.append(step.columns() | simulate(step.load, speed)[0])
        steps[level] = step_of(rows[-1], limits)
    return Capacity(rows, limits)


def test_the_default_search_finds_the_users_that_the_server_holds():
    """A 65th user waits for another's whole reply. With the opening burst, even 12 would miss the limit."""
    words = ["concurrency=1..128", "limits.p99_ttft_ms=200", "isl=512", "osl=512"]
    capacity = simulated_search(Speed(max_streams=64), *words)
    assert all(row["valid"] for row in capacity.tried)
    assert 63 <= capacity.highest[0]["concurrency"] <= 66


@pytest.mark.parametrize(("limit", "arrival"), [("median_tpot_ms", "poisson"), ("p99_ttft_ms", "even")])
def test_a_rate_search_finds_the_rate_that_the_server_sustains(limit, arrival):
    """Each of its two places takes 17 steps of 100 ms for a request."""
    speed = Speed(step_s=0.1, per_stream_s=0, per_prompt_token_s=0, max_streams=2)
    words = ["request_rate=0.1..10", f"limits.{limit}=300", "isl=16", "osl=17", f"load.arrival={arrival}"]
    capacity = simulated_search(speed, *words)
    assert capacity.highest[0]["request_rate"] == pytest.approx(2 / 1.7, rel=0.05)
    assert capacity.next_level and not capacity.undecided


def test_a_search_of_a_traces_speed_sizes_a_fleet(serve, sweep, tmp_path):
    turn = asyncio.Lock()

    async def one_at_a_time(call):
        async with turn:
            await healthy(call, first_s=0.02)

    lines = [{"timestamp": n * 40, "input_length": 8, "output_length": 1} for n in range(12)]
    (file := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    words = ["workload=trace", f"load.file={file}", "concurrency=null", "search=true", "load.speed=0.9..1.1"]
    server = serve(one_at_a_time)
    run = sweep(server.url, *words, "limits.mean_ttft_ms=60000", "demand.request_rate=1000")
    fastest = max(run.points, key=speed_of)
    assert len({row["cell_id"] for row in run.points}) == len(run.points) > 1
    assert (
        fastest["offered_request_rate"] == pytest.approx(27.5) and "load.speed=1.1" in fastest["load_command"]
    )
    report = (run.folder / "report.md").read_text()
    assert "1.1x trace clock" in report and "To serve 1,000 requests a second" in report


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("search=true request_rate=4", "needs a range, such as request_rate=1..50"),
        ("search=true request_rate=1..8 concurrency=1..8", "Give only one"),
        ("search=true workload=trace load.file=TRACE", "such as load.speed=1..16"),
        ("workload=trace load.file=TRACE load.speed=1..4", "takes a range only with search=true"),
    ],
)
def test_a_search_varies_one_range(words, message, tmp_path):
    (file := tmp_path / "t.jsonl").write_text('{"timestamp": 0, "input_length": 8, "output_length": 1}')
    given = words.replace("TRACE", str(file)).split()
    with pytest.raises(UsageError, match=message):
        make_plan(["+exp=quickstart", "hardware=cpu", "limits.p99_ttft_ms=200", *given])


SEARCH = ("search=true", "concurrency=1..1024", "limits.p99_ttft_ms=200", "osl=1", "load.requests_per_user=1")


async def slow_above_23(call):
    await call.send(after_s=0.05)  # by now the whole wave has come
    await healthy(call, first_s=0.3 if call.server.in_flight > 23 else 0.01)


def within_limit(run):
    return {row["concurrency"]: row["p99_ttft_ms"] <= 200 for row in run.points if row["status"] == "ok"}


def test_a_search_finds_the_servers_knee_and_starts_again_if_the_server_was_lost(serve, sweep):
    async def dies_at_the_third_step(call):
        if call.number <= 32 + 6:
            return await slow_above_23(call)
        call.server.die()
        return await frozen(call)

    dying = serve(dies_at_the_third_step)
    first = sweep(dying.url, *SEARCH)
    assert (first.status, within_limit(first)) == (1, {32: False, 6: True})
    dying.stop()

    revived = serve(slow_above_23, port=dying.port)
    second = sweep(revived.url, *SEARCH)
    outcomes = within_limit(second)
    assert (second.status, outcomes[23], outcomes[24]) == (0, True, False)
    assert len(outcomes) == len(second.points) <= 12
    assert len(revived.prompts) == sum(outcomes)
