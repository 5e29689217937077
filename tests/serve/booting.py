"""Boots the stand-in server for real, with no Ray."""

import os
import time
import uuid

import psutil

from sweep.evals.exam import prepare
from sweep.plan.plan import make_plan
from sweep.serve.bench import Assignment
from sweep.serve.boot import Boot
from sweep.serve.events import Described, Failed, Logged, Measured
from sweep.serve.needs import Pins
from sweep.serve.node import Slot
from sweep.serve.staging import stage


def finish(steps):
    """A generator's return value."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def new_slot():
    return Slot("test", uuid.uuid4().hex, gpu_ids=("0",), virtual=True)


def boot_of(*overrides, fault="", slot=None):
    """The Boot, and a mark that all of its processes carry."""
    mark = uuid.uuid4().hex
    common = ["+exp=quickstart", "simulate=true", f"+server.env.MARK={mark}", "timeouts.stop_s=0.5"]
    plan = make_plan([*common, f"+server.env.SWEEP_STAND_IN=token_ms=1,{fault}", *overrides])
    work = plan.works[0]
    exams = {check.eval: prepare(check.eval, simulated=True) for check in work.checks}
    staged = finish(stage(work.server, os.environ, Pins()))
    return Boot(Assignment(work, plan.timeouts, exams), slot or new_slot(), staged), mark


class Outcome:
    def __init__(self, events):
        self.events = list(events)
        self.rows = [event.row for event in self.events if isinstance(event, Measured)]
        self.log = "".join(event.text for event in self.events if isinstance(event, Logged))
        self.failure = next((event for event in self.events if isinstance(event, Failed)), None)
        described = [event.columns for event in self.events if isinstance(event, Described)]
        self.columns = {name: value for columns in described for name, value in columns.items()}


def run(*overrides, fault=""):
    boot, mark = boot_of(*overrides, fault=fault)
    outcome = Outcome(boot.run())
    assert not marked(mark)
    return outcome


def marked(mark):
    everyone = psutil.process_iter(["environ"])
    return [process for process in everyone if (process.info["environ"] or {}).get("MARK") == mark]


def eventually(condition, within_s=30):
    deadline = time.monotonic() + within_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value
