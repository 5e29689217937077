"""Follows each point through a series of runs, finds where it changed, and gates the newest run."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sweep.analysis.divergence import has_logprobs
from sweep.analysis.gate import Finding, Kind, findings_of, highest_level
from sweep.analysis.limits import Capacity
from sweep.analysis.rows import average, curve_of, distinct, grouped, in_grid_order, or_whole_server, run_of
from sweep.analysis.settings import work_differences, work_of
from sweep.analysis.statistics import Verdict
from sweep.analysis.steps import ENOUGH_RUNS, Step, find_steps
from sweep.analysis.validity import valid_rows
from sweep.analysis.verdicts import Criteria, Match, Side, compare_sides, dropped_share, place_of
from sweep.columns import PointRow
from sweep.columns.evals import quality_of
from sweep.columns.meaning import higher_is_better, metric_of, title_of

Subject = tuple[object, str | None]  # a point, a search or an eval, and its arm if any run has several


@dataclass(frozen=True)
class Reading:
    run: str
    rows: list[PointRow]  # the valid repeats
    value: float


@dataclass(frozen=True)
class Track:
    """One metric of one point, in each run that measured it."""

    metric: str
    arm: str | None  # None if no run has several
    readings: list[Reading]

    @property
    def rows(self) -> list[PointRow]:
        return self.readings[-1].rows


@dataclass(frozen=True)
class Change:
    track: Track
    step: Step

    @property
    def is_drift(self) -> bool:
        return self.step.drift_end is not None

    @property
    def previous(self) -> Reading:
        """The last reading at the old level."""
        return self.track.readings[self.step.index - 1]

    @property
    def first(self) -> Reading:
        """The first reading that left the old level."""
        return self.track.readings[self.step.index]

    @property
    def last(self) -> Reading:
        """The first reading at the new level. Only in a drift is that a later one than `first`."""
        return self.track.readings[self.step.drift_end or self.step.index]

    @property
    def relative(self) -> float:
        return math.expm1(self.step.after - self.step.before)

    @property
    def worse(self) -> bool:
        return (self.relative > 0) != higher_is_better(self.track.metric)

    @property
    def is_regression(self) -> bool:
        return self.worse and self.step.stands


@dataclass(frozen=True)
class Trend:
    tracks: list[Track]
    changes: list[Change]  # in order of time, and the largest first within a run
    findings: list[Finding]  # why the newest run does not pass
    has_baseline: bool  # an earlier run has a point or an eval in common with the newest

    @property
    def followed(self) -> list[Track]:
        return [track for track in self.tracks if len(track.readings) > 1]


def find_trend(runs: Sequence[Side], criteria: Criteria) -> Trend:
    """`runs` are oldest first, and each row has the name of its run in `run`."""
    by_arm = any(len(run.arms) > 1 for run in runs)
    every_point = [row for run in runs for row in run.points]
    tracks, changes = [], []
    for metric in distinct(or_whole_server(name, every_point) for name in criteria.metrics):
        found = _tracks(runs, metric, by_arm)
        logs = [[math.log(reading.value) for reading in track.readings] for track in found]
        all_steps = find_steps(logs, criteria.margin)
        changes += [Change(track, s) for track, steps in zip(found, all_steps, strict=True) for s in steps]
        tracks += found
    order = {run.name: place for place, run in enumerate(runs)}
    changes.sort(key=lambda change: (order[change.first.run], -abs(change.relative)))

    standing = [change for change in changes if change.is_regression]
    # A long history knows a point's noise, which two runs can only assume.
    judged = [track for track in tracks if len(track.readings) >= ENOUGH_RUNS]
    judged += [change.track for change in standing]
    by_history = {_track_key(track.rows[0], track.arm, track.metric) for track in judged}

    def is_left_to_history(finding: Finding) -> bool:
        if finding.kind not in (Kind.SLOWER, Kind.UNPROVEN_LOSS) or not finding.match or not finding.metric:
            return False
        arm = finding.match.arm if by_arm else None
        return _track_key(finding.match.candidate[0], arm, finding.metric) in by_history

    baselines, findings = _Baselines(runs, by_arm), list(map(_as_finding, standing))
    findings += [one for one in baselines.findings(criteria) if not is_left_to_history(one)]
    findings.sort(key=lambda finding: not finding.is_regression)
    return Trend(tracks, changes, findings, has_baseline=bool(baselines.related))


def _tracks(runs: Sequence[Side], metric: str, by_arm: bool) -> list[Track]:
    """A point that is given other work starts a new track."""
    tracks: dict[object, Track] = {}
    for run in runs:
        usable = in_grid_order(row for row in valid_rows(run.points) if (metric_of(row, metric) or 0) > 0)
        for rows in grouped(usable, lambda row: _track_key(row, None, metric)).values():
            for arm in distinct(arm for row in rows for arm in row["arms"]):
                own, name = [row for row in rows if arm in row["arms"]], arm if by_arm else None
                track = tracks.setdefault(_track_key(own[0], name, metric), Track(metric, name, []))
                track.readings.append(Reading(run.name, own, average(own, metric) or 0))
    return list(tracks.values())


def _track_key(row: Any, arm: str | None, metric: str) -> object:
    return place_of(row), work_of(row, metric), arm, metric


def _as_finding(change: Change) -> Finding:
    track, title = change.track, title_of(change.track.metric)
    if change.is_drift:
        moved = f"drifted by {change.relative:+.1%} in all, from {change.previous.run} to {change.last.run}"
    else:
        moved = f"changed by {change.relative:+.1%} in {change.first.run}"
    return Finding(
        Kind.DRIFT if change.is_drift else Kind.SLOWER,
        f"{title} {moved}, and was still worse when last measured.",
        Match(track.arm or track.rows[0]["arm"], change.previous.rows, track.rows),
        track.metric,
        change.relative,
    )


@dataclass(frozen=True)
class _Measurement:
    """What one run has of one subject."""

    run: Side
    rows: list[Any]

    @cached_property
    def is_sound(self) -> bool:
        return not any(row["row_id"] in self.run.failures for row in self.rows)

    @property
    def has_answers(self) -> bool:
        return "eval" not in self.rows[0] or bool(self.run.answers(self.rows[0]))


class _Baselines:
    """Chooses, for each subject, the earlier runs that the gate compares the newest run with."""

    def __init__(self, runs: Sequence[Side], by_arm: bool) -> None:
        *self._earlier, self._newest = runs
        self._runs = {run.name: run for run in runs}
        self._subjects = {run.name: _subjects(run, by_arm) for run in runs}
        self._now = self._subjects[self._newest.name]
        # Runs of other experiments may lie in the same folder.
        self.related = [run for run in self._earlier if self._subjects[run.name].keys() & self._now.keys()]

    def findings(self, criteria: Criteria) -> list[Finding]:
        baseline = self._side(self._latest)
        found = findings_of(compare_sides(baseline, self._newest, criteria))
        found = [self._dated(one, baseline, criteria) if one.kind is Kind.DIVERGES else one for one in found]
        if self._earlier and self._now and not self.related:
            reason = f"{self._newest.name} has no point or eval in common with an earlier run."
            found.append(Finding(Kind.MISSING, reason))
        # One bad run must not become the standard for the next. For speed, the steps see to that.
        strict = replace(criteria, metrics=(), chosen_from=max(len(self.related), 1))
        known = set(map(_finding_key, found))
        for finding in findings_of(compare_sides(self._side(self._good), self._newest, strict)):
            if finding.change is not None and _finding_key(finding) not in known:
                found.append(finding)
        return found

    def _dated(self, finding: Finding, baseline: Side, criteria: Criteria) -> Finding:
        """Adds the run since which a server has drifted."""
        assert finding.match
        row, began = finding.match.candidate[0], self._newest.name
        subject = next(key for key, now in self._now.items() if now.rows[0]["row_id"] == row["row_id"])
        reference = replace(
            baseline, points=[], evals=[one for one in finding.match.baseline if "eval" in one]
        )
        for earlier in self._sound(subject):
            rows = [one | {"arms": reference.evals[0]["arms"]} for one in earlier.rows]
            side = replace(reference, evals=rows, answers=earlier.run.answers)
            if Verdict.DRIFTED not in compare_sides(reference, side, criteria).verdicts.all():
                break
            began = earlier.run.name
        return replace(finding, reason=f"{finding.reason} It began in {began}.")

    def _side(self, choose: Callable[[Subject], _Measurement | None]) -> Side:
        """The chosen measurement of each subject, as if one run had made them all."""
        rows: list[Any] = []
        failures = set()
        for subject in self._expected:
            if chosen := choose(subject):
                arms = [subject[1]] if subject[1] else list(self._newest.arms[:1])
                rows += [row | {"arms": arms} for row in chosen.rows]
                failures |= {row["row_id"] for row in chosen.rows if row["row_id"] in chosen.run.failures}
        return Side(
            name="the earlier runs",
            arms=distinct([*self._newest.arms, *(row["arms"][0] for row in rows)]),
            points=[row for row in rows if "eval" not in row],
            evals=[row for row in rows if "eval" in row],
            answers=lambda row: self._runs[run_of(row)].answers(row),
            failures=failures,
            limits=self.related[-1].limits if self.related else {},
        )

    @cached_property
    def _expected(self) -> list[Subject]:
        """What the newest run has, and what the runs before it had, back to the last that finished."""
        subjects = list(self._now)
        for run in reversed(self.related):
            subjects += self._subjects[run.name]
            if not run.unfinished:
                break
        return distinct(subjects)

    def _history(self, subject: Subject) -> list[_Measurement]:
        """Newest first."""
        each = (self._subjects[run.name].get(subject) for run in reversed(self._earlier))
        return [one for one in each if one]

    def _sound(self, subject: Subject) -> Iterator[_Measurement]:
        return (one for one in self._history(subject) if one.is_sound and one.has_answers)

    def _latest(self, subject: Subject) -> _Measurement | None:
        """The last measurement in which nothing went wrong, or else simply the last.

        Log-probabilities are held to the first instead. Against the last, a repair would count as drift too,
        and small steps would never add up.
        """
        sound = self._sound(subject)
        if (last := next(sound, None)) and has_logprobs(last.rows[0]):
            return [last, *sound][-1]
        return last or next(iter(self._history(subject)), None)

    def _good(self, subject: Subject) -> _Measurement | None:
        """The run with an eval's best score. For the rest, whose tests cannot allow for such luck, the run
        that is better than three quarters of the others.
        """
        if not (now := self._now.get(subject)) or has_logprobs(now.rows[0]):
            return None
        row, limits = now.rows[0], self._newest.limits
        alike = [one for one in self._history(subject) if one.is_sound]
        if "eval" in row:
            alike = [one for one in alike if _question_count(one.rows[0]) == _question_count(row)]
            alike.sort(key=lambda one: (-quality_of(one.rows[0]), dropped_share(one.rows)))
            return next((one for one in alike if one.has_answers), None)
        alike = [one for one in alike if not work_differences(one.rows, now.rows)]
        if row["search"]:
            alike = [one for one in alike if one.run.limits == limits]
            alike.sort(key=lambda one: -highest_level(Capacity(one.rows, limits)))
        else:
            alike.sort(key=lambda one: dropped_share(one.rows))
        return alike[(len(alike) - 1) // 4] if alike else None


def _subjects(run: Side, by_arm: bool) -> Mapping[Subject, _Measurement]:
    subjects: dict[Subject, _Measurement] = {}
    rows: list[Any] = [*run.points, *run.evals]
    for row in rows:
        what = curve_of(row) if row.get("search") else place_of(row)
        for arm in row["arms"] if by_arm else [None]:
            subjects.setdefault((what, arm), _Measurement(run, [])).rows.append(row)
    return subjects


def _question_count(row: Mapping[str, Any]) -> int:
    return int((row["questions"] or 0) + (row["failed"] or 0))


def _finding_key(finding: Finding) -> object:
    """Equal for two findings on the same quality of the same rows of the candidate."""
    if not finding.match:
        return None
    rows = frozenset(row["row_id"] for row in finding.match.candidate)
    return rows, finding.match.arm, finding.metric, finding.kind is Kind.DROPS_REQUESTS
