"""The rows of `evals.parquet` and of `answers/`."""

from typing import Annotated, TypedDict, final

from sweep.columns.column import Column
from sweep.columns.server import OriginColumns, OutcomeColumns, RowId, ServerColumns


class _EvalIds(RowId):
    check_id: Annotated[str, Column("Identifies what was measured: the server and the eval.")]
    cell_id: Annotated[str, Column("Identifies the eval's place in the grid. All arms share it.")]
    vouches_for: Annotated[str, Column("The `recipe_id` of the points that this eval passes or fails.")]
    also_vouches_for: Annotated[
        list[str] | None, Column("Further such ids, of servers that differ only in their acceptance length.")
    ]


class _EvalSettings(TypedDict):
    eval: Annotated[str, Column("The eval's name.")]
    kind: Annotated[str, Column("Which bundled eval it is, such as `gsm8k`, or the `_target_` of your own.")]
    protocol: Annotated[
        str | None,
        Column("GSM8K's `sglang` or `inferencex-2`. For others, a hash of what is asked and how."),
    ]
    concurrency: Annotated[int, Column("How many questions were in flight at once.")]


class _Scores(TypedDict):
    score: Annotated[
        float | None,
        Column(
            "`correct` / `questions`. It is the strict score under `inferencex`, and covers the second "
            "pass of `canary` and both passes of `image`. A harness's is the one that it prints.",
            better="higher",
        ),
    ]
    score_low: Annotated[float | None, Column("The lower end of the score's 95% Wilson interval.")]
    score_high: Annotated[float | None, Column("The upper end of that interval.")]
    flexible_score: Annotated[
        float | None, Column("The flexible score, under `inferencex`.", better="higher")
    ]
    serial_score: Annotated[
        float | None, Column("The score of the pass that asks one question at a time.", better="higher")
    ]
    p_value: Annotated[float | None, Column("The p-value of the canary's McNemar test.")]
    own_divergence: Annotated[
        float | None,
        Column("`drift`'s mean KL divergence between this server alone and in a batch.", "nats", "lower"),
    ]
    own_top_changes: Annotated[
        float | None, Column("The share of those tokens at which the likeliest one changed.", better="lower")
    ]
    floor: Annotated[float | None, Column("The lowest score that passes.")]
    has_pass_mark: Annotated[
        bool, Column("False if the eval has no floor and no test of its own, so that any score is `ok`.")
    ]
    questions: Annotated[int | None, Column("How many answers the score covers.")]
    correct: Annotated[int | None, Column("How many of those were right.")]
    wrong: Annotated[
        int | None, Column("How many of those were finished and not right. The rest ran out of tokens.")
    ]
    truncated: Annotated[
        int | None, Column("The replies that the token budget cut off. Their reasoning is never graded.")
    ]
    unparsed: Annotated[int | None, Column("The complete replies with no answer in them.")]
    failed: Annotated[
        int | None,
        Column("The requests that got an error, an aborted reply or no reply. The score leaves them out."),
    ]
    faults: Annotated[
        dict[str, int] | None, Column("For `tool_calls`, how many replies had each kind of fault.")
    ]
    kept_tokens: Annotated[
        int | None,
        Column("If `long_context` finds the start of long prompts lost, the longest one that kept it."),
    ]


@final
class EvalRow(_EvalIds, ServerColumns, _EvalSettings, OutcomeColumns, _Scores, OriginColumns):
    """One eval on one server."""

    eval_command: Annotated[list[str] | None, Column("The command that runs this eval again.")]
    harness_command: Annotated[
        list[str] | None, Column("The command of lm-eval or sgl-eval that asks the same server the same.")
    ]
    harness_scores: Annotated[
        dict[str, float] | None, Column("Each figure that the harness printed, under its own name.")
    ]
    mean_credit: Annotated[
        float | None,
        Column("The mean of a harness's marks. Unlike a perplexity, it rises with quality.", better="higher"),
    ]
    harness_log: Annotated[str | None, Column("The harness's log, relative to the results folder.")]


def quality_of(row: EvalRow) -> float:
    """Ranks the rows of one eval. A harness's score would not do, as it may be better when it is lower."""
    credit = row.get("mean_credit")
    return (row["score"] or 0) if credit is None else credit


class _Credit(TypedDict, total=False):
    credit: Annotated[
        float | None, Column("A harness's mark for the reply, which may lie between wrong (0) and right (1).")
    ]


class _Particulars(TypedDict, total=False):
    reasoning: Annotated[str | None, Column("What the model thought before its reply.")]
    streamed: Annotated[bool | None, Column("For `tool_calls`, whether the reply was streamed.")]
    fault: Annotated[str | None, Column("For `tool_calls`, a sentence on what is wrong with the reply.")]
    length: Annotated[int | None, Column("For `long_context`, the tokens that the prompt was made to have.")]
    depth: Annotated[
        float | None, Column("For `long_context`, where the answer lies, from the start (0) to the end (1).")
    ]
    prompt_tokens: Annotated[int | None, Column("For `drift`, the prompt's length as the server counted it.")]
    tokens: Annotated[list[str] | None, Column("For `drift`, the reply's tokens.")]
    top_logprobs: Annotated[
        list[dict[str, float]] | None, Column("For each of them, the likeliest tokens' log-probabilities.")
    ]


class GradedReply(_Credit, _Particulars):
    """One reply to one question."""

    question: Annotated[int, Column("The question's number, counted from 0.")]
    phase: Annotated[
        str,
        Column(
            "`batch`, `serial` if asked one at a time, or `corpus` if a harness marks only the whole set."
        ),
    ]
    text: Annotated[str, Column("The whole prompt.")]
    expected: Annotated[str, Column("The right answer.")]
    reply: Annotated[str | None, Column("The server's reply.")]
    parsed: Annotated[str | None, Column("The answer that was read from the reply.")]
    finish_reason: Annotated[str | None, Column("The server's reason for ending the reply.")]
    error: Annotated[str | None, Column("Why the request failed.")]
    correct: Annotated[bool, Column("Whether `parsed` equals `expected`, or the harness gave full marks.")]


def is_cut_off(answer: GradedReply) -> bool:
    """Whether a reply ran out of tokens before it gave the right answer. It is then not called wrong."""
    return answer["finish_reason"] == "length" and not answer["correct"]


def mark_of(answer: GradedReply) -> float:
    credit = answer.get("credit")
    return float(answer["correct"]) if credit is None else credit


class _AnswerId(TypedDict):
    check_id: Annotated[str, Column("The eval that asked the question.")]


class AnswerRow(_AnswerId, GradedReply):
    """A graded reply as it is stored."""

    simulated: Annotated[bool, Column("True if the stand-in server gave the reply.")]
