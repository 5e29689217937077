import re

import pyarrow as pa
import pytest

from sweep.analysis.names import Names
from sweep.columns.schema import ANSWERS
from sweep.core.errors import UsageError
from sweep.evals.client import EvalClient
from sweep.evals.long_context import LongContext
from sweep.plan.plan import make_plan
from sweep.report.long_context import long_context_charts
from sweep.report.write import write_reports
from sweep.store.files import write_table
from tests.report.runs import gsm8k, line_with, point, save


def model(keeps=10**9, context=8192, forgets=lambda code: False):
    """Each word and each mark is a token, and the template adds 40. It reads only the last `keeps`."""

    def respond(request):
        tokens = re.findall(r"\w+|[^\w\s]", request["messages"][0]["content"])
        if len(tokens) + 40 + request["max_tokens"] > context:
            return 400, {"error": {"message": f"This model's maximum context length is {context} tokens."}}
        codes = [token for token in tokens[40 - keeps :] if token.isdigit() and not forgets(token)]
        message = {"content": f"It is {codes[0]}." if codes else "I see no code."}
        choices = [{"message": message, "finish_reason": "stop"}]
        return 200, {"choices": choices, "usage": {"prompt_tokens": len(tokens) + 40}}

    return respond


def grade(server, context=8192, **settings):
    eval = LongContext(name="long_context", concurrency=2, **settings)
    return eval.grade(eval.prepare(), EvalClient(server.target, context, 30, "vllm"))


def test_prompts_reach_the_context_by_the_servers_own_count(serve):
    result = grade(server := serve(model()))
    assert [result.columns[name] for name in ("status", "score", "questions")] == ["ok", 1, 20]
    assert sorted({answer["length"] for answer in result.answers}) == [1024, 2048, 4096, 7648]
    prompts = [request["messages"][0]["content"] for request in server.requests[-5:]]
    assert [len(re.findall(r"\w+|[^\w\s]", text)) + 40 for text in prompts] == pytest.approx(
        [7648] * 5, abs=16
    )
    depths = sorted(text.index("The vault") / len(text) for text in prompts)
    assert depths == pytest.approx([0, 0.25, 0.5, 0.75, 1], abs=0.01)


@pytest.mark.parametrize("keeps", [600, 3000, 7000])
def test_it_locates_the_limit_of_a_server_that_drops_the_start(serve, keeps):
    columns = grade(serve(model(keeps))).columns
    assert columns["status"] == "check_failed"
    assert columns["kept_tokens"] == pytest.approx(keeps, abs=max(48, keeps / 80))
    assert f"found in a prompt of {columns['kept_tokens']:,} tokens" in columns["error"]


def test_one_code_that_a_model_misses_by_chance_is_no_limit(serve):
    unlucky = grade(serve(model())).answers[-5]
    assert (unlucky["length"], unlucky["depth"]) == (7648, 0)
    columns = grade(serve(model(forgets=unlucky["expected"].__eq__))).columns
    assert (columns["status"], columns["score"], columns.get("kept_tokens")) == ("ok", 0.95, None)


@pytest.mark.parametrize(
    ("takes", "tells", "settings", "remedy"),
    [
        (5000, 8192, {}, "--max-model-len"),
        (8192, 8192, {"lengths": [16384]}, "--max-model-len"),
        (8192, None, {}, "eval.long_context.lengths="),
    ],
)
def test_a_context_that_is_too_short_or_unknown_gives_no_score(serve, takes, tells, settings, remedy):
    columns = grade(serve(model(context=takes)), tells, **settings).columns
    assert (columns["status"], columns.get("score"), remedy in columns["error"]) == (
        "unsupported",
        None,
        True,
    )


def test_lengths_beyond_the_planned_context_are_refused_before_any_boot():
    with pytest.raises(UsageError, match=r"2,048 tokens is too short\. Raise --context-length"):
        make_plan(
            ["+exp=quickstart", "hardware=h100", "eval=long_context", "eval.long_context.lengths=512..4096"]
        )


def test_the_report_draws_length_against_depth(serve, tmp_path):
    result = grade(serve(model(3000)))
    row = gsm8k(eval="long_context", kind="long_context", **result.columns)
    results = save(tmp_path, [point()], [row])
    write_table(
        tmp_path / "answers" / f"{row['row_id']}.parquet", pa.Table.from_pylist(result.answers, ANSWERS)
    )
    markdown, page = (path.read_text() for path in write_reports(results))
    assert re.findall("found|missed", line_with(markdown, "| 4,096")) == ["missed"] * 2 + ["found"] * 3
    assert "start lost beyond" in markdown and "Depth of the code" in page
    [chart] = long_context_charts(results, Names(results.points, results.evals))
    [missed] = [trace for trace in chart.traces if trace["name"] == "missed"]
    assert set(zip(missed["x"], missed["y"], strict=True)) == {
        *(("4,096", depth) for depth in ("0%", "25%")),
        *(("7,648", depth) for depth in ("0%", "25%", "50%")),
    }
