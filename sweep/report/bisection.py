"""What a bisection found, in sentences, tables, a chart and JSON, and the command that starts one."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, takewhile
from typing import Any

from sweep.analysis.gate import Kind
from sweep.analysis.names import Names
from sweep.analysis.rows import grouped, searched_level
from sweep.analysis.symptoms import Pair, Row, Symptom, compare_pairs
from sweep.analysis.verdicts import Comparison, Criteria
from sweep.columns.bisection import Answer, TestInfo
from sweep.columns.meaning import title_of
from sweep.core.command_line import key_of
from sweep.core.words import counted, marked, some
from sweep.report.charts.chart import (
    BAD,
    COLOURS,
    MUTED,
    Chart,
    Json,
    axis,
    layout,
    plain,
    short,
    ticks_among,
)
from sweep.report.document import Alert, Code, Numeric, Record, ReportSection, Table
from sweep.report.formatting import rounded, status_label
from sweep.report.sections.changes import changes_section
from sweep.store.results import Results, RunInfo

_MAX_TICKS = 9
_NOT_FOR_A_BISECTION = {"results_dir", "repeats", "commits", "refresh_refs", "refresh_images", "server.ref"}
_VALUE_TITLES = {
    Kind.FAILS: "Failed",
    Kind.LESS_ACCURATE: "Score",
    Kind.DIVERGES: "Drift from the good end, nats",
    Kind.DROPS_REQUESTS: "Share of requests dropped",
}


class Bisection:
    def __init__(self, results: Results, names: Names) -> None:
        assert results.run.bisection
        self._results, self._names, self._outcome = results, names, results.run.bisection
        self._noun, self._revisions = self._outcome["noun"], self._outcome["revisions"]
        self._positions = {revision["name"]: place for place, revision in enumerate(self._revisions)}
        rows: list[Row] = [*results.points, *results.evals]
        self._rows = {row["row_id"]: row for row in rows if row["arm"] in self._positions}
        self._comparisons: dict[str, Comparison] = {}
        self._symptom = None
        if stored := self._outcome["symptom"]:
            self._symptom = Symptom(
                Kind(stored["kind"]),
                stored["cell_id"],
                stored["metric"],
                stored["at_boot"],
                self._against_good,
            )
        cell_id = self._symptom and self._symptom.cell_id
        followed = (row for row in self._rows.values() if row["cell_id"] == cell_id)
        self._followed = sorted(followed, key=lambda row: (self._positions[row["arm"]], row["repeat"]))
        self._boots = sum(boot["arm"] in self._positions for boot in results.boots)

    @property
    def has_candidates(self) -> bool:
        return bool(self._outcome["candidates"])

    def lines(self) -> list[str]:
        """The first line is the answer."""
        return [marked(self._answer(), self._results.simulated), *self._details()]

    def _answer(self) -> str:
        outcome, noun = self._outcome, self._noun
        good, bad = self._name(0), self._name(-1)
        candidates = some(list(map(self._name, outcome["candidates"])))
        count = counted(len(outcome["candidates"]), noun)
        answer = Answer(outcome["answer"])
        if outcome["first_bad"] is not None:
            first = f"The first bad {noun} is {self._in_full(outcome['first_bad'])}"
            if answer is Answer.FOUND:
                return f"{first}."
            return f"{first}, but the loss came in several steps. The candidates are {candidates}."
        is_open = set(outcome["candidates"][:-1]) - set(outcome["skipped"])
        caveat = " The loss may also have come little by little over these." if is_open else ""
        return {
            Answer.BRACKETED: f"The first bad {noun} is one of {count}, and the search cannot narrow it "
            f"further: {candidates}.{caveat}",
            Answer.SEVERAL_STEPS: f"The loss came in several steps. The candidates are {candidates}.",
            Answer.UNCONFIRMED: f"No single {noun} was confirmed, so all {count} are still candidates. The "
            "loss may have come little by little, or be too small beside the noise.",
            Answer.NO_DIFFERENCE: f"{bad} is no worse than {good}, so there is nothing to bisect.",
            Answer.NO_VERDICT: f"{bad} is neither shown to be worse than {good} nor cleared, so the search "
            "did not begin.",
            Answer.UNFINISHED: "The bisection is unfinished. Run the same command to resume.",
        }[answer]

    def _details(self) -> Iterator[str]:
        outcome = self._outcome
        if self._followed:
            yield f"The search followed {self._names.point_or_eval(self._followed[0])}."
        for title, test in self._tests().items():
            rounds = counted(len({self._rows[row_id]["repeat"] for row_id, _ in test["pairs"]}), "pair")
            yield f"{title}, in {rounds}: {test['reason'] or 'no regression was shown.'}"
        for step in outcome["steps"]:
            if not step["is_worse"]:
                yield f"The probes pointed to {self._in_full(step['after'])}, which its A/B did not confirm."
        if any(step["is_worse"] for step in outcome["steps"]) and not outcome["is_explained"]:
            yield Alert("That is only a part of the loss between the ends.")
        if skipped := outcome["skipped"]:
            yield f"These could not be measured, and were skipped: {some(list(map(self._name, skipped)))}."
        span = counted(len(self._revisions) - 1, self._noun)
        yield f"It took {counted(self._boots, 'boot')}, for {span} after the good end."

    def _tests(self) -> dict[str, TestInfo]:
        ends = self._outcome["ends"]
        tests = {self._versus(step): step for step in self._outcome["steps"] if step != ends}
        tests[f"The ends, {self._versus(ends)}"] = ends
        return {title: test for title, test in tests.items() if test["pairs"]}

    def explaining(self) -> dict[str, list[str]]:
        """The commands that profile a slower culprit beside its parent, each under its caption."""
        culprit, symptom = self._outcome["first_bad"], self._symptom
        if culprit is None or not symptom or symptom.kind is not Kind.SLOWER or self._results.simulated:
            return {}
        if self._followed[0]["router"] == "dynamo":  # whose workers cannot be profiled
            return {}
        good, bad = (self._revisions[position]["id"] for position in (culprit - 1, culprit))
        key = "ref" if self._noun == "commit" else "image"
        return _profiling(self._results, self._followed, key, good, bad)

    def evidence(self) -> list[ReportSection]:
        """A failure has no verdict to show, and is in the history."""
        fails = self._symptom and self._symptom.kind is Kind.FAILS
        tests = {} if fails else self._tests()
        return [self._candidates(), *(self._verdicts(title, test) for title, test in tests.items())]

    def _candidates(self) -> ReportSection:
        records: list[Record] = [
            {
                self._noun.capitalize(): Code(self._revisions[position]["id"]),
                "Subject": self._revisions[position]["subject"],
                "Note": "could not be measured" if position in self._outcome["skipped"] else None,
            }
            for position in self._outcome["candidates"]
        ]
        return ReportSection("Candidates", tables=[Table.of("", records if len(records) > 1 else [])])

    def _verdicts(self, title: str, test: TestInfo) -> ReportSection:
        pairs = [(self._rows[before], self._rows[after]) for before, after in test["pairs"]]
        comparison = self._compare(pairs)
        titles = {self._name(test["after"]): self._versus(test)}
        return replace(changes_section(comparison.verdicts, self._names, titles, paired=True), title=title)

    def _compare(self, pairs: Sequence[Pair]) -> Comparison:
        run = self._results.run
        criteria = Criteria(run.deciding_metrics, run.margin, max_drift=run.max_drift)
        return compare_pairs(pairs, criteria, self._results.answers)

    def _against_good(self, row: Row) -> Comparison:
        if row["row_id"] not in self._comparisons:
            self._comparisons[row["row_id"]] = self._compare([(self._followed[0], row)])
        return self._comparisons[row["row_id"]]

    def history(self) -> ReportSection:
        records: list[Record] = [
            {
                "Position": Numeric(position := self._positions[row["arm"]]),
                self._noun.capitalize(): Code(row["arm"]),
                "Subject": self._revisions[position]["subject"],
                "Round": Numeric(row["repeat"] + 1),
                self._value_title: self._shown(row),
                "Status": row["status"] if "eval" in row else status_label(row),
                "Where": _where(row),
            }
            for row in self._followed
        ]
        note = "Each line is one boot. The figures are as measured, so those of other GPUs may be offset."
        table = Table.of("", records, about=[[row] for row in self._followed])
        return ReportSection("History", [note], [table])

    def charts(self) -> list[Chart]:
        """Each boot at its position, coloured by its GPUs. The candidates are shaded."""
        measured = [row for row in self._followed if self._value(row) is not None]
        if not measured:
            return []
        traces = [
            self._marks(rows, where, {"size": 9, "color": colour})
            for (where, rows), colour in zip(grouped(measured, _where).items(), cycle(COLOURS), strict=False)
        ]
        if others := [row for row in self._followed if self._value(row) is None]:
            marks = self._marks(others, "not measured", {"size": 8, "symbol": "x", "color": MUTED})
            traces.append(marks | {"y": [0.04] * len(others), "yaxis": "y2"})
        culprits = [step["after"] for step in self._outcome["steps"] if step["is_worse"]]
        ticks = ticks_among(len(self._revisions), culprits, _MAX_TICKS)
        x = axis(
            f"{self._noun.capitalize()}, from good to bad",
            tickvals=ticks,
            ticktext=[plain(self._name(position)[:20]) for position in ticks],
            zeroline=False,
        )
        shading = {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "layer": "below", "opacity": 0.2}
        shapes = [
            shading | {"x0": step["before"], "x1": step["after"], "fillcolor": BAD, "line": {"color": BAD}}
            for step in self._outcome["steps"]
            if step["is_worse"]
        ]
        floor = {"overlaying": "y", "range": [0, 1], "visible": False}
        title = f"{self._value_title} over the history"
        frame = layout(title, x, axis(self._value_title), yaxis2=floor, shapes=shapes, showlegend=True)
        return [Chart(traces, frame, wide=True)]

    def _marks(self, rows: list[Row], name: str, marker: Json) -> Json:
        positions = [self._positions[row["arm"]] for row in rows]
        notes = (self._shown(row) or row["status"] for row in rows)
        trace = {
            "name": plain(name),
            "x": positions,
            "y": [short(self._value(row)) for row in rows],
            "hovertext": [plain(self._in_full(p), note) for p, note in zip(positions, notes, strict=True)],
            "hoverinfo": "text",
            "mode": "markers",
            "marker": marker,
        }
        return trace if "eval" in rows[0] else trace | {"customdata": [row["row_id"] for row in rows]}

    def json(self) -> dict[str, Any]:
        outcome, symptom = self._outcome, None

        def id_at(position: int) -> str:
            return self._revisions[position]["id"]

        def summary(test: TestInfo) -> dict[str, Any]:
            sides = {"before": id_at(test["before"]), "after": id_at(test["after"])}
            return sides | {"worse": test["is_worse"], "change": test["change"], "reason": test["reason"]}

        if self._symptom:
            point = self._names.point_or_eval(self._followed[0])
            symptom = {"kind": self._symptom.kind, "point": point, "metric": self._symptom.metric}
        return {
            "first_bad": None if outcome["first_bad"] is None else id_at(outcome["first_bad"]),
            "candidates": list(map(id_at, outcome["candidates"])),
            "outcome": outcome["answer"],
            "answer": self.lines()[0],
            "symptom": symptom,
            "ends": summary(outcome["ends"]),
            "steps": list(map(summary, outcome["steps"])),
            "skipped": list(map(id_at, outcome["skipped"])),
            "boots": self._boots,
            "simulated": self._results.simulated,
            "results_dir": str(self._results.directory),
        }

    @property
    def _value_title(self) -> str:
        assert self._symptom
        return _VALUE_TITLES.get(self._symptom.kind) or title_of(str(self._symptom.metric))

    def _value(self, row: Row) -> float | None:
        return self._symptom.value(row) if self._symptom else None

    def _shown(self, row: Row) -> str | None:
        if (value := self._value(row)) is None:
            return None
        if self._symptom and self._symptom.kind is Kind.FAILS:
            return "yes" if value else "no"
        return Numeric(rounded(value))

    def _name(self, position: int) -> str:
        return self._revisions[position]["name"]

    def _in_full(self, position: int) -> str:
        revision = self._revisions[position]
        return (
            revision["id"] if revision["subject"] is None else f"{revision['name']} ({revision['subject']})"
        )

    def _versus(self, test: TestInfo) -> str:
        return f"{self._name(test['after'])} against {self._name(test['before'])}"


def _where(row: Row) -> str:
    return f"{row['node']}, GPUs {','.join(row['gpu_ids'])}" if row["gpu_ids"] else row["node"] or ""


def command_between(good: Row, bad: Row, run: RunInfo, metrics: Sequence[str]) -> list[str] | None:
    """What bisects between two rows of one point or eval, if they differ in their commit or their image.

    `run` is the bad row's. Of two searches, it follows the good row's load.
    """
    commits, images = (good["engine_commit"], bad["engine_commit"]), (_image_of(good), _image_of(bad))
    if all(commits) and len(set(commits)) > 1:
        ends = ["--good", commits[0], "--bad", commits[1]]
    elif all(images) and len(set(images)) > 1:
        ends = ["--images", *images]
    else:
        return None
    if not run.command or run.tuning or run.bisection:
        return None
    narrowing = [f"+only.arm={bad['arm']}"] if len(run.arms) > 1 else []
    if "eval" in bad:
        narrowing += ["search=false", "checks_only=true"]
    elif bad["search"]:
        narrowing += ["search=false", "{}={}".format(*searched_level(good))]
    else:
        narrowing += [f"+only.cell_id={bad['cell_id']}"]
    if not set(metrics) <= set(run.deciding_metrics):
        narrowing.append(f"verdict.metrics=[{','.join(metrics)}]")
    dropped = _NOT_FOR_A_BISECTION | set(map(key_of, narrowing))
    program, words = run.command[:3], run.command[3:]
    return [*program, "bisect", *(word for word in words if key_of(word) not in dropped), *narrowing, *ends]


def _profiling(results: Results, rows: list[Row], key: str, good: str, bad: str) -> dict[str, list[str]]:
    """`rows` are those of the point that a bisection followed, and `key` is the setting that it varied."""
    program, words = results.run.command[:3], results.run.command[4:]
    words = list(takewhile(lambda word: word not in ("--good", "--images"), words))
    shortest_s = min(row["duration"] for row in rows if row["duration"])
    own = [f"+only.cell_id={rows[0]['cell_id']}", "profile.seconds=1"]
    own.append(f"profile.after_s={min(shortest_s / 3, 5):.2g}")
    if rows[0]["loadgen"] != "builtin":
        own.append("loadgen=builtin")
    dropped = _NOT_FOR_A_BISECTION | set(map(key_of, own))
    command = [*program, *(word for word in words if key_of(word) not in dropped), *own]
    folder = f"{results.directory}_profile"
    arms = [word.partition("=")[2].strip("[]") for word in words if key_of(word) == "only.arm"]
    if not arms:
        rivals = [f"+arms.baseline.{key}={good}", f"+arms.culprit.{key}={bad}"]
        return {"To see why it is slower:": [*command, *rivals, f"results_dir={folder}"]}
    # Two new arms would lack the settings of the arm that was followed.
    before, after = f"{folder}/parent", f"{folder}/culprit"
    setting = f"+arms.{arms[-1]}.{key}"
    return {
        "To see why it is slower, profile its parent:": [
            *command,
            f"{setting}={good}",
            f"results_dir={before}",
        ],
        "Then profile the culprit:": [*command, f"{setting}={bad}", f"results_dir={after}"],
        "Then compare them:": [*program, "explain", before, after],
    }


def _image_of(row: Row) -> str:
    """By its digest if that is known, because a tag such as `nightly` has moved on since."""
    image, digest = row["image"] or "", (row["engine_build"] or "").partition(" + ")[0]
    if not image or image.endswith(".sqsh") or not digest.startswith("sha256:"):
        return image
    return f"{re.sub(r'(:[^:/@]+)?(@.*)?$', '', image, count=1)}@{digest}"
