"""Prepares an eval's questions on the driver, before any GPU is taken."""

from dataclasses import dataclass, field
from itertools import product

from sweep.core.errors import UsageError
from sweep.evals import gsm8k, pictures, rehearsal
from sweep.evals.gsm8k import SHOTS, WordProblem
from sweep.evals.protocols import PROTOCOLS, EvalProtocol, Question
from sweep.evals.short_questions import SHORT_QUESTIONS
from sweep.model import Eval


@dataclass(frozen=True)
class PreparedEval:
    """An eval with its questions. It travels to the node, which therefore needs no data files."""

    eval: Eval
    questions: tuple[Question, ...] = field(repr=False)

    @property
    def protocol(self) -> EvalProtocol:
        return _protocol(self.eval)


def prepare(eval: Eval, simulated: bool) -> PreparedEval:
    if eval.kind == "eos":
        questions = [Question(text, expected="stop") for text in SHORT_QUESTIONS]
    elif eval.kind == "image":
        questions = [
            Question(pictures.QUESTION, f"{colour} {shape}", pictures.draw(colour, shape))
            for colour, shape in product(pictures.COLOURS, pictures.SHAPES)
        ]
    else:
        problems, shots = _generated_problems() if simulated else _real_problems(eval)
        questions = _five_shot(problems, shots, _protocol(eval))
    return PreparedEval(eval, tuple(questions[: eval.questions]))


def _protocol(eval: Eval) -> EvalProtocol:
    if eval.kind in ("eos", "image"):
        return PROTOCOLS[eval.kind]
    if eval.protocol is None:
        raise UsageError(f"eval.{eval.name}.protocol must be sglang or inferencex.")
    return PROTOCOLS[eval.protocol]


def _generated_problems() -> tuple[list[WordProblem], list[WordProblem]]:
    problems = [WordProblem(question, answer) for question, answer in rehearsal.problems()]
    return problems, problems[:SHOTS]


def _real_problems(eval: Eval) -> tuple[list[WordProblem], list[WordProblem]]:
    """The problems to ask, and the worked examples to show before each."""
    shots_from = _protocol(eval).shots_from
    try:
        problems = gsm8k.load("test.jsonl", eval.data, at_least=1)
        return problems, gsm8k.load(shots_from, eval.data, at_least=SHOTS)[:SHOTS]
    except UsageError as error:
        files = " and ".join(sorted({"test.jsonl", shots_from}))
        raise UsageError(f"{error} Set eval.{eval.name}.data to a folder with GSM8K's {files}.") from None


def _five_shot(
    problems: list[WordProblem], shots: list[WordProblem], protocol: EvalProtocol
) -> list[Question]:
    def posed(problem: WordProblem) -> str:
        return f"Question: {problem.question}\n{protocol.instruction}Answer:"

    def expected(problem: WordProblem) -> str:
        # The reference is read as the replies are, so a protocol that drops signs drops them on both sides.
        number = protocol.read(problem.answer) if protocol.read else None
        assert number is not None, "loading lets no problem through without a number"
        return number

    examples = "".join(f"{posed(shot)} {shot.answer}\n\n" for shot in shots)
    return [Question(examples + posed(problem), expected(problem)) for problem in problems]
