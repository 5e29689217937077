"""Has a server sit an exam, and decides whether it passed."""

from dataclasses import dataclass
from typing import Any

from sweep.evals.exam import Exam
from sweep.evals.examiner import Examiner
from sweep.evals.marks import Mark, mcnemar_p, share_correct, wilson_interval
from sweep.load.target import Target
from sweep.plan.values import Eval

MAX_FAILED_FRACTION = 0.05
SIGNIFICANCE = 0.05

Columns = dict[str, Any]


@dataclass(frozen=True)
class Grade:
    columns: Columns  # of the evals table; what was not measured is absent
    answers: list[Columns]


def sit(exam: Exam, target: Target, context: int | None, timeout_s: float) -> Grade:
    """`context` is the server's context length. `timeout_s` limits a stall, not the exam."""
    examiner = Examiner(target, exam.protocol, context, timeout_s)

    def ask(phase: str, concurrency: int) -> list[Mark]:
        asked = zip(exam.questions, examiner.ask(exam.questions, concurrency), strict=True)
        return [Mark(n, phase, question, reply, exam.protocol) for n, (question, reply) in enumerate(asked)]

    serial = ask("serial", 1) if exam.eval.kind in ("canary", "image") else []
    batch = ask("batch", exam.eval.concurrency)
    marks = serial + batch
    scored = marks if exam.eval.kind == "image" else batch

    columns = _counts(scored, marks)
    error = _too_many_failures(marks)
    if error is None:
        columns |= _scores(exam, scored, serial)
        error = _serial_differs(columns) or _below_floor(exam.eval, columns)
    outcome = {"status": "check_failed" if error else "ok", "error": error}
    return Grade(outcome | columns, [mark.row() for mark in marks])


def _counts(scored: list[Mark], marks: list[Mark]) -> Columns:
    mishaps = [mark.mishap for mark in marks]
    return {
        "questions": len(scored),
        "correct": sum(mark.correct for mark in scored),
        **{mishap: mishaps.count(mishap) for mishap in ("truncated", "unparsed", "failed")},
    }


def _scores(exam: Exam, scored: list[Mark], serial: list[Mark]) -> Columns:
    correct = [mark.correct for mark in scored]
    low, high = wilson_interval(sum(correct), len(scored))
    scores = {"score": share_correct(scored), "score_low": low, "score_high": high}
    if exam.protocol.read_flexibly:
        scores["flexible_score"] = sum(mark.flexibly_correct for mark in scored) / len(scored)
    if serial:
        scores["serial_score"] = share_correct(serial)
    if exam.eval.kind == "canary":
        scores["p_value"] = mcnemar_p([mark.correct for mark in serial], correct)
    return scores


def _too_many_failures(marks: list[Mark]) -> str | None:
    errors = [mark.reply.error for mark in marks if mark.mishap == "failed"]
    if len(errors) <= MAX_FAILED_FRACTION * len(marks):
        return None
    return f"{len(errors)} of {len(marks)} requests failed, so there is no score. The first: {errors[0]}"


def _serial_differs(columns: Columns) -> str | None:
    if columns.get("p_value", 1) >= SIGNIFICANCE:
        return None
    return (
        f"The score is {columns['serial_score']:.3f} one at a time but {columns['score']:.3f} in a batch "
        f"(exact McNemar p = {columns['p_value']:.2g})."
    )


def _below_floor(eval: Eval, columns: Columns) -> str | None:
    floor = 1.0 if eval.floor is None and eval.kind in ("eos", "image") else eval.floor
    if floor is None:
        return None
    if columns["score"] < floor and eval.kind == "eos":
        unended = columns["questions"] - columns["correct"]
        return f"{unended} of {columns['questions']} short answers did not end with finish_reason 'stop'."
    for column, name in (("score", "score"), ("flexible_score", "flexible score")):
        if columns.get(column, 1) < floor:
            mishaps = "{truncated} truncated, {unparsed} unparsed, {failed} failed".format_map(columns)
            return f"The {name} of {columns[column]:.4g} is below the floor of {floor:g} ({mishaps})."
    return None
