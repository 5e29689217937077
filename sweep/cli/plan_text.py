"""A plan, for people: comments, and commands that can be pasted into a shell."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sweep.analysis.names import lengths_name, load_name, ref_name
from sweep.analysis.statistics import MIN_REPEATS
from sweep.core.redact import hide_argv
from sweep.core.words import counted
from sweep.engines import get_engine
from sweep.engines.base import Dialect, Rendezvous
from sweep.model import Point, Server, Work
from sweep.model.parts import example_wiring
from sweep.plan.loads import requests_that_fit
from sweep.plan.pairs import pairs_of
from sweep.plan.plan import Plan

_ADDRESS, _PORT = "RANK0_ADDRESS", "RENDEZVOUS_PORT"
_NO_PORT = -1  # stands for the port while an engine writes its flags
_MAX_RUNS = 10


def summary(plan: Plan) -> str:
    return f"{plan.experiment}: {_size(plan)}{', simulated' if plan.config.simulated else ''}"


def _size(plan: Plan) -> str:
    servers = counted(len(plan.works), "server")
    if history := plan.history:
        good, *others = history.revisions
        return f"bisecting {counted(len(others), history.noun)} after {good.name}, up to {others[-1].name}"
    if boots := plan.config.tune.boots:
        return f"tuning among {servers} with at most {boots:,} boots"
    if plan.config.stopping_rule:
        return _size_with_auto_repeats(plan)
    nouns = ("search", "searches") if plan.config.search else ("point", "points")
    parts = [counted(len(plan.points), *nouns)] if plan.points else []
    parts += [counted(len(plan.evals), "eval")] if plan.evals else []
    url = plan.works[0].server.url
    where = f"against {url}" if url else f"on {servers} ({counted(len(plan.works), 'boot')})"
    return f"{' and '.join(parts)} {where}"


def _size_with_auto_repeats(plan: Plan) -> str:
    first, most = _first_repeat(plan), plan.config.verdict.max_repeats
    paired = len({recipe for pair in pairs_of(plan.works, plan.arms) for recipe in pair.recipes})
    fewest_boots, most_boots = (len(first) + paired * (repeats - 1) for repeats in (MIN_REPEATS, most))
    parts = [counted(sum(len(work.points) for work in first), "point")]
    parts += [counted(len(plan.evals), "eval")] if plan.evals else []
    return (
        f"{' and '.join(parts)} on {counted(len(first), 'server')}, repeated until each verdict is clear "
        f"({MIN_REPEATS} to {most} repeats, {fewest_boots:,} to {most_boots:,} boots)"
    )


def _first_repeat(plan: Plan) -> list[Work]:
    return [work for work in plan.works if not work.server.repeat]


def describe(plan: Plan, explain: bool) -> Iterator[str]:
    for number, work in enumerate(_first_repeat(plan) if plan.config.stopping_rule else plan.works, 1):
        yield f"# {number}. {plan.names.boot(work.first.columns())}  (server {work.server.id})"
        yield from (f"#    {line}" for line in _contents(work))
        if work.server.router:
            yield from _deployment(work.server, plan, explain)
        elif work.server.argv:
            yield from _explained(work.server, plan) if explain else ()
            yield from _commands(work, flags_only=explain)
        yield ""
    closing = (*_unknown_caches(plan), plan.names.in_common, *_cost_lines(plan), summary(plan))
    yield from (f"# {line}" for line in closing if line)


def _contents(work: Work) -> Iterator[str]:
    loads, beyond = defaultdict(list), {}
    for point in work.points:
        row, load, search = point.columns(), _load(point), point.search
        workload = f"{point.workload} {lengths_name(row)}" if point.isl else point.workload
        heaviest = point.at_level(search.highest) if search else point
        users, held = heaviest.load.concurrency, requests_that_fit(point)
        if users and held is not None and users > held:
            load, beyond[workload] = f"{load}*", held
        loads[workload].append(load)
    for workload, labels in loads.items():
        note = f"  (* beyond the KV cache, which holds {beyond[workload]:,})" if workload in beyond else ""
        yield f"{workload}: {', '.join(labels)}{note}"
    yield from _kv_caches(work.server)
    if work.evals:
        yield "evals: " + ", ".join(
            f"{planned.eval.name} at c={planned.eval.concurrency}" for planned in work.evals
        )
    runtime = work.server.runtime
    if runtime.image or runtime.requirements:
        yield f"{runtime.kind}: {runtime.image or ' '.join(hide_argv(runtime.requirements))}"
    if runtime.commit:
        yield f"commit: {runtime.commit}, {ref_name(str(runtime.ref))} in {runtime.source}"


def _load(point: Point) -> str:
    if not (search := point.search):
        return load_name(point.columns())
    ends = (load_name(point.at_level(level).columns()) for level in (search.lowest, search.highest))
    return f"search {' to '.join(ends)}"


def _kv_caches(server: Server) -> Iterator[str]:
    for role, worker in {worker.role: worker for worker in server.workers}.items():
        fit = worker.fit
        if fit.kv_tokens is None or fit.weight_bytes is None or fit.kv_bytes_per_token is None:
            continue
        whose = f" of each {'' if role == 'aggregated' else f'{role} '}worker" if server.router else ""
        where = "each GPU has" if worker.gpus else "it has"
        yield (
            f"KV cache{whose}: about {float(f'{fit.kv_tokens:.3g}'):,.0f} tokens; {where} "
            f"{fit.kv_bytes_per_token / 1000:,.1f} kB a token and {fit.weight_bytes / 1e9:,.3g} GB of weights"
        )


def _unknown_caches(plan: Plan) -> list[str]:
    workers = (worker for work in plan.works for worker in work.server.workers)
    reasons = dict.fromkeys((worker.model, worker.fit.unknown) for worker in workers if worker.fit.unknown)
    return [f"The KV capacity of {model} is unknown, because {reason}." for model, reason in reasons]


def _commands(work: Work, flags_only: bool) -> Iterator[str]:
    """A server's command, or each rank's if it spans nodes. `flags_only` shows just what each rank adds."""
    server = work.server
    command = _shell_line(server.shown_env, server.shown_argv)
    if server.nodes == 1 or server.layout is None:
        yield from () if flags_only else [command]
        return
    yield f"#    On {server.nodes} nodes. {_ADDRESS} is rank 0's address, and {_PORT} is a free port there."
    engine = get_engine(str(server.engine))
    for rank in range(server.nodes):
        flags = engine.rank_flags(server.layout, Rendezvous(rank, server.nodes, _ADDRESS, _NO_PORT))
        words = [word for name, value in flags.items() for word in engine.words(name, value)]
        own = shlex.join(re.sub(rf"(?<![^:]){_NO_PORT}$", _PORT, word) for word in words)
        yield from [f"  rank {rank} adds {own}"] if flags_only else [f"#    rank {rank}:", f"{command} {own}"]


def _deployment(server: Server, plan: Plan, explain: bool) -> Iterator[str]:
    """Each process's whole command. `explain` shows where each role's settings came from instead."""
    if explain:
        for role, member in {member.role: member for member in server.members}.items():
            yield f"#    {role}:"
            yield from _explained(member, plan)
        return
    nodes = f" NODE0 to NODE{server.nodes - 1} stand for the nodes' addresses." * (server.nodes > 1)
    yield f"#    The ports are examples, and the router starts last.{nodes}"
    for wiring in example_wiring(server):
        part, env = wiring.part, wiring.additions.env | wiring.part.server.shown_env
        rank = f", rank {part.rank}" * (part.server.nodes > 1)
        gpus = f", GPUs {','.join(map(str, part.spot.gpus))}" if part.spot.gpus else ""
        yield f"#    {part.name}{rank} (node {part.spot.node}{gpus}):"
        yield _shell_line(env, hide_argv(wiring.command(Dialect())))


def _shell_line(env: dict[str, str], argv: list[str]) -> str:
    return " ".join([*(f"{name}={shlex.quote(value)}" for name, value in env.items()), shlex.join(argv)])


def _explained(server: Server, plan: Plan) -> Iterator[str]:
    origins = plan.origins[server.recipe_id]
    shown = {name: f"{name}={shlex.quote(value)}" for name, value in server.shown_env.items()}
    shown["command"] = shlex.join(hide_argv(replace(server, flags={}).argv))
    shown |= {f"--{name}": shlex.join(words) for name, words in server.shown_flags.items() if words}
    shown |= {name: f"(no {name})" for name, layers in origins.items() if name not in shown and _is_off(name)}
    shown |= {"image": f"image {server.runtime.image}"} if server.runtime.image else {}
    for name, text in shown.items():
        layers = origins.get(name, [])
        yield f"  {text:<48} <- {', over '.join(reversed(layers))}" if layers else f"  {text}"


def _is_off(name: str) -> bool:
    """Flags and variables that a layer named, but that are not in the command."""
    return name.startswith("--") or name.isupper()


def _cost_lines(plan: Plan) -> Iterator[str]:
    if directories := _runs_of_its_models(plan):
        from sweep.cluster.durations import describe_cost  # reading tables needs slow imports

        yield from describe_cost(plan, directories)


def _runs_of_its_models(plan: Plan) -> list[Path]:
    """The plan's own results directory, and the newest of those beside it."""
    models, found = {work.server.model.encode() for work in plan.works}, {}
    for boots in plan.results_dir.parent.glob("*/boots.parquet"):
        with suppress(OSError):
            config = boots.with_name("config.yaml").read_bytes()
            if any(model in config for model in models):
                found[boots.parent] = boots.parent == plan.results_dir, boots.stat().st_mtime
    return sorted(found, key=found.__getitem__)[-_MAX_RUNS:]
