"""Runs an eval against a server, and decides whether it passed."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from sweep.analysis.statistics import mcnemar
from sweep.columns.evals import GradedReply
from sweep.core.status import Status
from sweep.core.target import Target
from sweep.evals.client import Completion, EvalClient
from sweep.evals.prepared import PreparedEval
from sweep.evals.protocols import Question, Reader
from sweep.model import Eval

MAX_FAILED_FRACTION = 0.05
SIGNIFICANCE = 0.05

Columns = dict[str, Any]


@dataclass(frozen=True)
class Grade:
    columns: Columns  # of the evals table; what was not measured is absent
    answers: list[GradedReply]


def run_eval(prepared: PreparedEval, target: Target, context: int | None, timeout_s: float) -> Grade:
    """`context` is the server's context length. `timeout_s` limits a stall, not the whole eval."""
    client = EvalClient(target, prepared.protocol, context, timeout_s)
    replies: list[Completion] = []

    def ask(phase: str, concurrency: int) -> list[GradedReply]:
        replies.extend(latest := client.ask(prepared.questions, concurrency))
        asked = zip(prepared.questions, latest, strict=True)
        return [_graded(number, phase, *pair, prepared.protocol.read) for number, pair in enumerate(asked)]

    serial = ask("serial", 1) if prepared.eval.kind in ("canary", "image") else []
    batch = ask("batch", prepared.eval.concurrency)
    answers = serial + batch
    scored = _answered(answers if prepared.eval.kind == "image" else batch)

    defects = Counter(map(_defect, answers))
    columns: Columns = {"questions": len(scored), "correct": _correct(scored)}
    columns |= {defect: defects[defect] for defect in ("truncated", "unparsed", "failed")}
    errors = [answer["error"] for answer in answers if answer["error"] is not None]
    if len(errors) > MAX_FAILED_FRACTION * len(answers):
        # A server that never saw the questions has not failed them, so its points are not marked.
        turned_away = sum(reply.turned_away for reply in replies)
        status = Status.REQUESTS_FAILED if turned_away == len(errors) else Status.CHECK_FAILED
        cause = (
            f"{len(errors)} of {len(answers)} requests failed, so there is no score. The first: {errors[0]}"
        )
        return Grade({"status": status, "error": cause} | columns, answers)
    columns |= _scores(prepared, scored, _answered(serial))
    error = _serial_differs(columns) or _below_floor(prepared.eval, columns)
    return Grade({"status": Status.CHECK_FAILED if error else Status.OK, "error": error} | columns, answers)


def _graded(number: int, phase: str, asked: Question, reply: Completion, read: Reader | None) -> GradedReply:
    """A truncated reply is still read."""
    parsed = read(reply.text or "") if read else reply.finish_reason
    return {
        "question": number,
        "phase": phase,
        "text": asked.text,
        "expected": asked.expected,
        "reply": reply.text,
        "parsed": parsed,
        "finish_reason": reply.finish_reason,
        "error": reply.error,
        "correct": parsed == asked.expected,
    }


def _defect(answer: GradedReply) -> str | None:
    """Which one of the three counts of bad replies this one adds to, if any."""
    if answer["error"] is not None:
        return "failed"
    if answer["finish_reason"] == "length":
        return "truncated"
    return "unparsed" if answer["parsed"] is None else None


def _answered(answers: list[GradedReply]) -> list[GradedReply]:
    """A request that failed is neither a right answer nor a wrong one."""
    return [answer for answer in answers if answer["error"] is None]


def _correct(answers: list[GradedReply]) -> int:
    return sum(answer["correct"] for answer in answers)


def wilson_interval(correct: int, questions: int) -> tuple[float, float]:
    from scipy.stats import binomtest  # slow to import, and most runs have no eval

    low, high = binomtest(correct, questions).proportion_ci(0.95, method="wilson")
    return float(low), float(high)


def _scores(prepared: PreparedEval, scored: list[GradedReply], serial: list[GradedReply]) -> Columns:
    low, high = wilson_interval(_correct(scored), len(scored))
    scores = {"score": _correct(scored) / len(scored), "score_low": low, "score_high": high}
    if read := prepared.protocol.read_flexibly:
        right = sum(read(answer["reply"] or "") == answer["expected"] for answer in scored)
        scores["flexible_score"] = right / len(scored)
    if serial:
        scores["serial_score"] = _correct(serial) / len(serial)
    if prepared.eval.kind == "canary":
        alone = {answer["question"]: answer["correct"] for answer in serial}
        pairs = [(alone.get(answer["question"]), answer["correct"]) for answer in scored]
        scores["p_value"] = mcnemar(pairs.count((True, False)), pairs.count((False, True)))
    return scores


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
            defects = "{truncated} truncated, {unparsed} unparsed, {failed} failed".format_map(columns)
            return f"The {name} of {columns[column]:.4g} is below the floor of {floor:g} ({defects})."
    return None
