"""Runs the real scheduler, stand-in servers and load generator, with no Ray."""

import asyncio
import os
import time
import uuid
from dataclasses import dataclass, field

import psutil

from sweep.cluster.run import prepare_evals
from sweep.cluster.scheduler import Scheduler
from sweep.node.actors import Cluster, InProcess
from sweep.node.facts import NodeFacts, Slot
from sweep.plan.plan import make_plan
from sweep.store.directory import ResultsDirectory
from sweep.store.ledger import Ledger
from sweep.store.results import Results


def finish(steps):
    """A generator's return value."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def new_slot():
    return Slot("test", uuid.uuid4().hex, gpu_ids=("0",), virtual=True)


class ThreadActor(InProcess):
    def __init__(self, environ):
        super().__init__()
        self.environ = environ

    async def run(self, function, *args, **kwargs):
        return await asyncio.to_thread(function, *args, **kwargs)


class LocalCluster(Cluster):
    """One node for each mapping of extra environment variables."""

    def __init__(self, *variables, gpus=0, gpu_type=""):
        self.nodes = {
            NodeFacts(uuid.uuid4().hex, "node", declared_gpus=gpus, declared_type=gpu_type): os.environ | each
            for each in variables or [{}]
        }

    async def alive(self):
        return list(self.nodes)

    def node_actor(self, node):
        return ThreadActor(next(environ for listed, environ in self.nodes.items() if listed.id == node.id))

    def server_actor(self, node, gpus):
        return self.node_actor(node)


@dataclass
class Watcher:
    lines: list = field(default_factory=list)
    on_saved: object = None

    def say(self, line):
        self.lines.append(line)

    def saved(self, row):
        if self.on_saved:
            self.on_saved(row)

    def resumed(self): ...
    def booting(self, boot): ...
    def ended(self, boot): ...
    def refresh(self): ...


def schedule(plan, cluster=None, watcher=None, strategy=None):
    with ResultsDirectory(plan.results_dir) as directory:
        ledger = Ledger(plan, directory, strategy)
        scheduler = Scheduler(cluster or LocalCluster(), ledger, prepare_evals(plan), watcher or Watcher())
        asyncio.run(scheduler.run())
        ledger.publish(now=True)
    return Results.open(plan.results_dir)


def quickstart(folder, *overrides, fault=""):
    """A simulated plan. All of its servers' processes have the folder as MARK in their environment."""
    common = ["+exp=quickstart", "simulate=true", f"results_dir={folder}", f"+server.env.MARK={folder}"]
    behaviour = [] if fault is None else [f"+server.env.SWEEP_STAND_IN=token_ms=1,{fault}"]
    return make_plan([*common, "timeouts.stop_s=0.5", *behaviour, *overrides])


def log_of(results):
    return "".join((results.directory / boot["log"]).read_text() for boot in results.boots)


def marked(folder):
    everyone = psutil.process_iter(["environ"])
    return [process for process in everyone if (process.info["environ"] or {}).get("MARK") == str(folder)]


def eventually(condition, within_s=30):
    deadline = time.monotonic() + within_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value
