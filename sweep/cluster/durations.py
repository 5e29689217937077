"""How long boots, points and evals take. Placement, the time left and `plan`'s estimate all ask here.

A server answers requests in decode steps. A step has a fixed cost, which a batch shares, and a cost for each
token in it. So the first points of a curve last about as long as each other, however many more requests they
send, and only the last ones grow with the concurrency. Both costs are learned from whatever has finished.

A point's latencies tell its step exactly, whereas its duration also holds a test request, a cache reset or a
wait to settle. That overhead is learned apart, so that it is not multiplied by the loads to come.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf, log
from pathlib import Path
from statistics import fmean, median, median_low
from typing import Any

from sweep.analysis.rows import search_of
from sweep.analysis.statistics import MIN_REPEATS
from sweep.columns.meaning import share_above
from sweep.core.errors import Status, UsageError
from sweep.core.words import counted, marked
from sweep.load.supervisor import MAX_ROUNDS, MAX_SECONDS, OVERTIME
from sweep.model import Load, PlannedEval, Point, Server, Work
from sweep.model.load import LoadSettings
from sweep.plan.plan import Plan
from sweep.store.results import Results
from sweep.strategy.grid import Rows
from sweep.strategy.search import Step, next_level, steps_of

Row = Mapping[str, Any]
Kind = tuple[object, ...]

# These guesses hold until something has finished.
_BOOT_S = 300
_STEP_S = 0.008
_TOKEN_COST = 1 / 200  # as a share of a step's fixed cost

_TOKEN_COSTS = [_TOKEN_COST * 2 ** (n / 4) for n in range(-16, 29)]  # those that a fit chooses from
_TIMING_NOISE = 0.03
_DOUBT_OF_A_GUESS, _DOUBT_OF_A_READING = 1, 0.4  # of a token's cost, as spreads of its logarithm
_MIN_PROMPT_STEPS = 2  # a shorter wait for a first token may be all HTTP and scheduling
_SAMPLES_FOR_A_VERDICT = 3  # times as many as hold one above the percentile: 300 requests for a p99
_UNKNOWN_LENGTHS = (1024, 1024)
_EVAL_TOKENS = (1000, 150)  # of a question with its worked examples, and of a reply
_DRIFT_TOKENS = (150, 8)
_LOAD_SIZES = ("concurrency", "request_rate", "warmup_requests")


@dataclass(frozen=True)
class Task:
    """A boot, a point or an eval. A boot counts as a single step."""

    kinds: tuple[Kind, ...]  # the most particular first; tasks of one kind are taken to run at one speed
    steps: float = 1
    tokens_per_step: float = 0
    guessed_step_s: float = _STEP_S
    at_least_s: float = 0
    at_most_s: float = inf
    similar_kinds: tuple[Kind, ...] = ()  # it goes by these until one of its own kinds has finished
    extensions: tuple[tuple[float, float], ...] = ()  # it goes on to so many steps, within so many seconds

    def seconds_at(self, step_s: float) -> float:
        extended = (min(steps * step_s, limit_s) for steps, limit_s in self.extensions)
        return max([self.steps * step_s, *extended])


@dataclass(frozen=True)
class Pace:
    """What a point's latencies show."""

    step_s: float
    token_cost: float | None = None  # known if its one user had to wait for the prompt to be read


class Durations:
    def __init__(self) -> None:
        self._speeds: dict[Kind, _Speed] = defaultdict(_Speed)

    def learn(self, task: Task, seconds: float, pace: Pace | None = None) -> None:
        pace = pace or Pace(max(seconds, 1e-3) / task.steps)
        overhead_s = max(seconds - task.seconds_at(pace.step_s), 0)
        for kind in task.kinds:
            self._speeds[kind].add(task.tokens_per_step, pace, overhead_s)

    def learn_row(self, row: Row, seconds: float | None = None) -> None:
        """`seconds` is all that a point or an eval took. Without it, the row's own times are used."""
        if row["status"] not in (Status.OK, Status.CHECK_FAILED):
            return  # it may have ended early
        with_warmup = seconds is not None  # a row's times cover only its timed requests
        if seconds is None:
            seconds = _seconds_until(row, "finished_at")
        if seconds is None:
            return
        task, pace = _task_of_row(row, with_warmup), _pace_of_row(row)
        if pace and not with_warmup and row.get("measure") != "steady":  # so they hold no overhead
            pace = replace(pace, step_s=max(seconds, 1e-3) / task.steps)
        self.learn(task, seconds, pace)

    def learn_boot(self, row: Row) -> None:
        if (seconds := _seconds_until(row, "ready_at")) is not None:
            self.learn(_boot_task(_setup_of_row(row), row["recipe_id"]), seconds)

    def learn_candidate(self, boot: Row) -> None:
        """Learns how long a candidate of tuning held its GPUs."""
        if boot.get("ready_at") and (seconds := _seconds_until(boot, "finished_at")) is not None:
            self.learn(_candidate_task(_setup_of_row(boot)), seconds)

    def knows(self, task: Task) -> bool:
        """Whether `seconds` rests on more than a guess."""
        return task.at_least_s == task.at_most_s or self._speed_for(task) is not None

    def knows_setup(self, server: Server) -> bool:
        """Whether a boot and a point of this model, engine and GPU type have finished."""
        return all((noun, *_setup(server)[:-1]) in self._speeds for noun in ("boot", "point"))

    def seconds(self, task: Task) -> float:
        if speed := self._speed_for(task):
            seconds = task.seconds_at(speed.step_s(task.tokens_per_step)) + speed.overhead_s
        else:
            seconds = task.seconds_at(task.guessed_step_s * (1 + _TOKEN_COST * task.tokens_per_step))
        return min(max(seconds, task.at_least_s), task.at_most_s)

    def work_seconds(self, work: Work) -> float:
        return sum(map(self.seconds, [boot_task(work.server), *tasks_of(work, {})]))

    def candidate_seconds(self, work: Work) -> float:
        """Tuning ends hopeless candidates early, so those that it has tried say more than their plan does."""
        tried = self._speed_for(_candidate_task(_setup(work.server)))
        return tried.mean_step_s if tried else self.work_seconds(work)

    def _speed_for(self, task: Task) -> "_Speed | None":
        known = (kind for kind in (*task.kinds, *task.similar_kinds) if kind in self._speeds)
        return next((self._speeds[kind] for kind in known), None)


class _Speed:
    """The seconds that a step took in the finished tasks of one kind, by the tokens in it."""

    def __init__(self) -> None:
        self._seen: dict[float, list[float]] = defaultdict(list)
        self._expected: dict[float, float] = {}
        self._token_cost: float | None = None
        self._read_token_cost: float | None = None
        self._overheads_s: list[float] = []
        self.overhead_s = 0.0

    def add(self, tokens: float, pace: Pace, overhead_s: float) -> None:
        self._seen[tokens].append(pace.step_s)
        self._read_token_cost = pace.token_cost or self._read_token_cost
        self._overheads_s.append(overhead_s)
        self.overhead_s = median_low(self._overheads_s)  # a boot's first point has the most
        self._expected, self._token_cost = {}, None

    @property
    def mean_step_s(self) -> float:
        return fmean(step_s for each in self._seen.values() for step_s in each)

    def step_s(self, tokens: float) -> float:
        """The most similar step that was seen, corrected for the tokens that this one has more or fewer."""
        if tokens not in self._expected:
            cost = self._token_cost = self._token_cost or self._fit_token_cost()
            nearest = min(self._seen, key=lambda seen: abs(log((1 + seen) / (1 + tokens))))
            self._expected[tokens] = median(self._seen[nearest]) * (1 + cost * tokens) / (1 + cost * nearest)
        return self._expected[tokens]

    def _fit_token_cost(self) -> float:
        """It stays near the likely cost until the steps that were seen differ by more than noise."""
        typical = {tokens: median(each) for tokens, each in self._seen.items()}
        likely = self._read_token_cost or _TOKEN_COST
        doubt = _DOUBT_OF_A_READING if self._read_token_cost else _DOUBT_OF_A_GUESS

        def misfit(cost: float) -> float:
            fixed_costs = [log(step_s / (1 + cost * tokens)) for tokens, step_s in typical.items()]
            mean = fmean(fixed_costs)
            error = sum((each - mean) ** 2 for each in fixed_costs)
            return error / _TIMING_NOISE**2 + (log(cost / likely) / doubt) ** 2

        return min(_TOKEN_COSTS, key=misfit)


def tasks_of(work: Work, rows: Rows) -> list[Task]:
    """Its points and evals, in order. The finished `rows` tell how far each search has come."""
    points = [step for point in work.points for step in _steps_left(point, rows)]
    return [*map(point_task, points), *map(eval_task, work.evals)]


def boot_task(server: Server) -> Task:
    return _boot_task(_setup(server), server.recipe_id)


def point_task(point: Point) -> Task:
    return _point_task(_setup(point.server), point.series_id, point.load)


def eval_task(planned: PlannedEval) -> Task:
    asked = planned.eval
    sizes = asked.expected_questions, asked.concurrency or 1
    return _eval_task(_setup(planned.server), asked.name, asked.kind, "serial" in asked.phases, *sizes)


def _steps_left(point: Point, rows: Rows) -> list[Point]:
    """Plays a search to its end, as if it passed and failed by turns."""
    if not point.search:
        return [point]
    made, steps = steps_of(point, rows), []
    while level := next_level(point.search, made):
        made[level] = Step(passed=len(made) % 2 == 0)
        steps.append(point.at_level(level))
    return steps or [point]


def _setup(server: Server) -> Kind:
    return server.model, server.engine, server.hardware, server.gpus


def _setup_of_row(row: Row) -> Kind:
    return row["model"], row["engine"], row["hardware"], row["gpus"]


def _prefixes(kind: Kind, shortest: int = 1) -> tuple[Kind, ...]:
    return tuple(kind[:length] for length in range(len(kind), shortest - 1, -1))


def _boot_task(setup: Kind, recipe_id: str) -> Task:
    return Task(_prefixes(("boot", *setup, recipe_id)), guessed_step_s=_BOOT_S)


def _candidate_task(setup: Kind) -> Task:
    return Task((("candidate", *setup[:-1]),))


def _point_task(setup: Kind, series_id: str, load: Load) -> Task:
    inputs, outputs = (sum(ends or _UNKNOWN_LENGTHS) / 2 for ends in (load.input_tokens, load.output_tokens))
    requests = max(load.expected_requests + load.warmup_requests, 1)
    batch = min(load.concurrency or requests, requests)
    kinds = _prefixes(("point", *setup, series_id))
    task = Task(kinds, requests / batch * outputs, batch * (inputs + outputs) / outputs)
    duration_s = load.settings.duration_s
    if duration_s and load.is_steady:
        task = replace(task, at_most_s=duration_s)
    elif duration_s:
        return Task((), at_least_s=duration_s, at_most_s=duration_s)
    if not load.is_open_loop:
        return _until_limits_are_clear(task, load, outputs / batch) if load.is_steady else task
    # An open loop waits for its arrivals, so its time says nothing about the speed of the server.
    own_kind = ("open loop", *setup, series_id, load.request_rate, load.trace_speed, load.expected_requests)
    return replace(task, kinds=(own_kind,), similar_kinds=kinds, at_least_s=_arrivals_s(load))


def _until_limits_are_clear(task: Task, load: Load, steps_per_request: float) -> Task:
    """A steady point with few users needs many rounds to gather the requests that a percentile takes."""
    limits = (metric.split("_")[:2] for metric, _ in load.limits)
    shares = [share_above(statistic) for statistic, latency in limits if latency != "itl"]
    if not any(shares):
        return task
    for_one_sample = steps_per_request / min(filter(None, shares))
    for_a_verdict = _SAMPLES_FOR_A_VERDICT * for_one_sample
    in_its_rounds = min(for_a_verdict, MAX_ROUNDS * (load.concurrency or 1) * steps_per_request)
    extensions = (in_its_rounds, inf), (for_a_verdict, MAX_SECONDS), (for_one_sample, OVERTIME * MAX_SECONDS)
    return replace(task, extensions=extensions)


def _arrivals_s(load: Load) -> float:
    if load.schedule_s is not None:
        return load.schedule_s
    return load.expected_requests / load.request_rate if load.request_rate else 0


def _eval_task(
    setup: Kind, name: str, kind: str, asks_serially: bool, questions: int, concurrency: int
) -> Task:
    inputs, outputs = _DRIFT_TOKENS if kind == "drift" else _EVAL_TOKENS
    asked, rounds = questions, max(questions / concurrency, 1)
    if asks_serially:  # as well as in a batch
        asked, rounds = asked + questions, rounds + questions
    return Task(
        _prefixes(("eval", name, *setup), shortest=2),
        rounds * outputs,
        asked / rounds * (inputs + outputs) / outputs,
        similar_kinds=_prefixes(("point", *setup)),
    )


def _task_of_row(row: Row, with_warmup: bool) -> Task:
    setup = _setup_of_row(row)
    if "check_id" in row:
        sizes = row.get("questions") or 1, row["concurrency"] or 1
        asked_serially = row.get("serial_score") is not None or row.get("kind", "") == "drift"
        return _eval_task(setup, row["eval"], row.get("kind", ""), asked_serially, *sizes)
    stored = json.loads(row.get("load") or "{}")
    load = Load(
        LoadSettings.model_construct(measure=stored.get("measure"), duration_s=stored.get("duration_s")),
        stored.get("input_tokens"),
        stored.get("output_tokens"),
        stored.get("num_requests", 1),
        **{name: stored[name] for name in _LOAD_SIZES if name in stored},
        limits=stored.get("limits", ()),
        own_content=stored,
        schedule_s=0 if "trace_speed" in stored else None,
    )
    return _point_task(setup, row["series_id"], load if with_warmup else replace(load, warmup_requests=0))


def _pace_of_row(row: Row) -> Pace | None:
    """Only a closed loop of planned lengths is sure to spend all its time in rounds of requests."""
    stored = json.loads(row.get("load") or "{}")
    planned, latency_ms = stored.get("output_tokens"), row.get("mean_e2el_ms")
    if not (planned and latency_ms) or row.get("request_rate") or row.get("sessions_played"):
        return None
    if "trace_speed" in stored:
        return None
    # The lengths are a sample, whose chance would hide the small difference between two light loads.
    outputs = (row.get("output_throughput") or 0) / (row.get("request_throughput") or inf)
    if not planned[0] <= outputs <= planned[1]:  # the next points' replies will differ from the plan as much
        outputs = fmean(planned)
    step_s = latency_ms / 1000 / outputs
    prompt_steps = (row.get("median_ttft_ms") or 0) / 1000 / step_s - 1  # less its step's fixed cost
    if row["concurrency"] == 1 and prompt_steps > _MIN_PROMPT_STEPS and stored.get("input_tokens"):
        return Pace(step_s, prompt_steps / fmean(stored["input_tokens"]))
    return Pace(step_s)


def _seconds_until(row: Row, column: str) -> float | None:
    began, ended = row.get("started_at"), row.get(column)
    return (ended - began).total_seconds() if began and ended else None


def describe_cost(plan: Plan, directories: Sequence[Path]) -> Iterator[str]:
    """Nothing is said if no earlier run has measured any of the plan's models on its GPU type."""
    runs = [run for run in _readable(directories) if run.simulated == plan.config.simulated]
    own = next((run for run in runs if run.directory == plan.results_dir), None)
    durations = _learned_from(runs)
    if not (known := [work for work in plan.works if durations.knows_setup(work.server)]):
        return
    left, boots = _unsaved(known, own) if own else known, _boots_left(plan, own)
    if plan.config.tune.boots:
        for boot in own.boots if own and own.run.tuning else ():
            durations.learn_candidate(boot)
        hours = boots * fmean(durations.candidate_seconds(w) * (w.server.gpus or 1) for w in known) / 3600
    else:
        hours = sum(durations.work_seconds(work) * (work.server.gpus or 1) for work in left) / 3600

    figure = f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}"
    unit = "GPU-hours" if any(work.server.gpus for work in known) else "node-hours"
    setups = {(work.server.model, work.server.engine, work.server.hardware): work.server for work in known}
    sources = sorted(
        str(run.directory)
        for run in runs
        if any((row["model"], row["engine"], row["hardware"]) in setups for row in run.points)
    )
    yield f"About {figure} {marked(unit, plan.config.simulated)}, going by {', '.join(sources)}."
    for (model, engine, hardware), server in setups.items():
        seconds = durations.seconds(boot_task(server))
        yield f"A boot of {model} with {engine} on {hardware} is taken to last {seconds:,.0f} s."
    yield "A point or an eval is timed from the most similar earlier ones, by its rounds and its tokens."
    if plan.config.tune.boots:
        yield f"It assumes {counted(boots, 'boot')} of an average candidate."
    elif left != known:
        yield f"It leaves out the rows that are saved in {plan.results_dir}."
    if rule := plan.config.stopping_rule:
        yield f"It assumes all {rule.max_repeats} repeats, and repeats=auto may stop after {MIN_REPEATS}."
    if unknown := len(plan.works) - len(known):
        yield f"It knows nothing of {counted(unknown, 'server')} of another model, engine or GPU type."


def _learned_from(runs: Sequence[Results]) -> Durations:
    durations = Durations()
    for run in runs:
        for boot in run.boots:
            durations.learn_boot(boot)
        for row in (*run.points, *run.evals):
            durations.learn_row(row)
    return durations


def _readable(directories: Sequence[Path]) -> Iterator[Results]:
    for directory in directories:
        with suppress(UsageError):  # a damaged run is no reason to refuse a plan
            yield Results.open(directory)


def _boots_left(plan: Plan, own: Results | None) -> int:
    outcome = own and own.run.tuning
    goes_on = outcome and outcome["start"]["recipe_id"] == plan.works[0].server.recipe_id
    return max((plan.config.tune.boots or 0) - (outcome["boots"] if outcome and goes_on else 0), 0)


def _unsaved(works: Sequence[Work], own: Results) -> list[Work]:
    """A search that has begun counts as saved."""
    saved = {row["point_id"] for row in own.points} | {row["check_id"] for row in own.evals}
    searched = {search_of(row) for row in own.points if row["search"]}
    left = []
    for work in works:
        unsearched = (p for p in work.points if not p.search or search_of(p.columns()) not in searched)
        points = tuple(point for point in unsearched if point.id not in saved)
        evals = tuple(each for each in work.evals if each.id not in saved)
        left += [Work(work.server, points, evals)] if points or evals else []
    return left
