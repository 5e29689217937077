"""Which points are followed by which accuracy checks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from sweep.errors import UsageError
from sweep.paths import absolute
from sweep.plan.cells import Cell
from sweep.plan.schema import EvalSettings
from sweep.plan.values import Eval, Point, Server, digest

_OPEN_LOOP_CONCURRENCY = 32


@dataclass
class Draft:
    """A point while the plan is being put together."""

    point: Point
    cell: Cell
    verifying_server: Server  # the point's own, less any fixed acceptance length
    arms: list[str]
    evals: list[Eval] = field(default_factory=list)
    refusal: UsageError | None = None

    @property
    def concurrency(self) -> int:
        return self.point.load.concurrency or _OPEN_LOOP_CONCURRENCY


def mark_evals(drafts: list[Draft], evals: Iterable[EvalSettings]) -> None:
    first_repeat = [draft for draft in drafts if draft.point.server.repeat == 0]
    for settings in evals:
        eligible = [
            draft
            for draft in first_repeat
            if settings.when.holds(draft.cell.facts) and draft.concurrency >= settings.min_concurrency
        ]
        choose = _each_server if settings.at == "each_server" else _highest_and_median
        for draft in choose(eligible):
            draft.evals.append(_eval_at(draft, settings))


def _each_server(drafts: list[Draft]) -> Iterable[Draft]:
    busiest_last = sorted(drafts, key=lambda draft: draft.concurrency)
    return {draft.point.server.id: draft for draft in busiest_last}.values()


def _highest_and_median(drafts: list[Draft]) -> Iterator[Draft]:
    """InferenceX's rule: by card and by DP attention, the highest and the upper median concurrency."""
    groups = defaultdict(list)
    for draft in drafts:
        facts = draft.cell.facts
        groups[facts["model"], facts["engine"], facts["hardware"], facts["dp_attention"]].append(draft)
    for group in groups.values():
        levels = sorted({draft.concurrency for draft in group})
        yield from (draft for draft in group if draft.concurrency in (levels[-1], levels[len(levels) // 2]))


def _eval_at(draft: Draft, settings: EvalSettings) -> Eval:
    floor = settings.floor
    if floor is None and settings.kind == "gsm8k" and settings.protocol:
        floor = draft.cell.model.floors.get(settings.protocol)
    return Eval(
        name=settings.name,
        kind=settings.kind,
        concurrency=settings.concurrency or draft.concurrency,
        protocol=settings.protocol,
        questions=settings.questions,
        floor=floor,
        data=settings.data and str(absolute(settings.data)),
        data_digest=settings.data and _data_digest(absolute(settings.data)),
    )


def _data_digest(folder: Path) -> str:
    """A file that cannot be read is reported when the run prepares its checks."""
    digests = {}
    for path in (folder / "test.jsonl", folder / "train.jsonl"):
        with suppress(OSError, UnicodeDecodeError):
            digests[path.name] = _file_digest(path, path.stat().st_mtime_ns)
    return digest(digests)


@lru_cache(maxsize=8)  # every check asks for the same files
def _file_digest(path: Path, modified: int) -> str:
    return digest(path.read_text(encoding="utf-8-sig").split())
