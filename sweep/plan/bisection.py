"""Plans a bisection: the history to search, and the experiment's grid at each of its two ends."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweep.config.compose import Library
from sweep.config.run import validate
from sweep.core.command_line import key_of
from sweep.core.errors import UsageError
from sweep.core.redact import hide_argv
from sweep.model import digest
from sweep.model.history import History, Revision
from sweep.plan.plan import Plan, plan_of

_MAX_NAME = 40  # in the name of a folder


def bisect_commits(good: str, bad: str, overrides: Sequence[str], config_dir: Path | None = None) -> Plan:
    plan = _plan_with({"ref": good}, overrides, config_dir)
    sources = {worker.runtime.source for work in plan.works for worker in work.server.workers}
    if len(sources) > 1:
        raise UsageError("bisect searches one repository, and these servers have several. Set server.source.")
    source = str(sources.pop())
    first, last = plan.refs.resolve(source, good), plan.refs.resolve(source, bad)
    commits = [first, *plan.refs.repository(source).between(first, last)]
    names = _distinct([commit.short for commit in commits], [commit.hash for commit in commits])
    revisions = [Revision(commit.hash, name, commit) for commit, name in zip(commits, names, strict=True)]
    ends = ["--good", first.hash, "--bad", last.hash]
    return _bisecting(plan, History("commit", revisions, plan.works), ends, overrides, config_dir)


def bisect_images(images: Sequence[str], overrides: Sequence[str], config_dir: Path | None = None) -> Plan:
    if len(images) < 2:
        raise UsageError("--images takes two images or more, from the good one to the bad one.")
    if len(set(images)) < len(images):
        raise UsageError(f"--images lists {max(images, key=images.count)} twice.")
    plan = _plan_with({"image": images[0]}, overrides, config_dir)
    tags = [re.split("[:/]", image)[-1] for image in images]
    revisions = list(map(Revision, images, _distinct(tags, images)))
    history = History("image", revisions, plan.works)
    return _bisecting(plan, history, ["--images", *images], overrides, config_dir)


def _distinct(short: Sequence[str], full: Sequence[str]) -> Sequence[str]:
    return short if len(set(short)) == len(short) else full


def _plan_with(setting: dict[str, str], overrides: Sequence[str], config_dir: Path | None) -> Plan:
    """The ordinary plan of the good end. A folder's earlier run has no say in what the refs stand for."""
    library = Library(config_dir)
    data: dict[str, Any] = library.compose(overrides)
    data |= {"server": (data.get("server") or {}) | setting, "repeats": 1, "refresh_refs": True}
    config = validate(data, library)
    problems = {
        "boots its own servers, so it cannot be used with url.": config.url,
        "follows a point at a fixed load. Add search=false and concurrency=N.": config.search,
        "cannot be used with tune.boots. Add tune.boots=null.": config.tune.boots,
        "cannot be used with profile.seconds.": config.profile.seconds,
        **{f"chooses the {key} itself. Remove axes.{key}.": getattr(config.axes, key) for key in setting},
    }
    if problem := next((text for text, holds in problems.items() if holds), None):
        raise UsageError(f"bisect {problem}")
    plan = plan_of(data, overrides, library)
    if len(arms := dict.fromkeys(work.first.arms[0] for work in plan.works)) > 1:
        raise UsageError(f"bisect follows one arm. Add +only.arm=NAME, with one of: {', '.join(arms)}.")
    return plan


def _bisecting(
    plan: Plan, history: History, ends: Sequence[str], overrides: Sequence[str], config_dir: Path | None
) -> Plan:
    """Only the ends are planned, so no other revision is fetched until the strategy wants it."""
    works = [*history.works_at(0, repeat=0), *history.works_at(len(history.revisions) - 1, repeat=0)]
    config = plan.config
    if "results_dir" not in map(key_of, overrides):
        config = config.model_copy(update={"results_dir": str(_own_folder(plan, history))})
    options = ["--config-dir", str(config_dir.absolute())] if config_dir else []
    command = ["python", "-m", "sweep", "bisect", *options, *hide_argv(overrides), *ends]
    return replace(plan, config=config, works=tuple(works), command=command, history=history)


def _own_folder(plan: Plan, history: History) -> Path:
    """Beside the experiment's own results, and another for each pair of ends."""
    ends = (history.revisions[0], history.revisions[-1])
    names = [re.sub(r"[^\w.-]+", "-", end.name) for end in ends]
    if max(map(len, names)) > _MAX_NAME:
        names = [digest([end.id for end in ends])]
    return plan.results_dir.parent / "bisect" / "_".join([plan.experiment, *names])
