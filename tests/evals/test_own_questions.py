import json

import pytest

from sweep.core.errors import UsageError
from sweep.evals.client import EvalClient
from sweep.evals.own_questions import OwnQuestions
from sweep.plan.plan import make_plan
from tests.evals.test_grade import says


def own(tmp_path, name, content, **settings):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return OwnQuestions(name="mine", concurrency=1, data=str(tmp_path / name), **settings)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.jsonl",
            '{"question": "Peru, capital?", "answer": "Lima"}\n\n{"question": "2+2?", "answer": 4}\n',
        ),
        (
            "a.json",
            '[{"Prompt": "Peru, capital?", "Target": ["Lima"]}, {"input": "2+2?", "ideal": "So #### 4"}]',
        ),
        ("a.csv", '\ufeffQuestion,Answer\r\n"Peru, capital?",Lima\r\n2+2?,4\r\n,\r\n'),
        ("a.CSV", "My questions;;\n\nid;question ;answer\n1;Peru, capital?; Lima\n2;2+2?;4\n"),
        ("a.tsv", "answer\tquestion\nLima\tPeru, capital?\n4\t2+2?"),
    ],
)
def test_files_are_read_as_people_save_them(tmp_path, name, content):
    questions = own(tmp_path, name, content, instruction="").prepare()
    assert [(each.text, each.expected) for each in questions] == [("Peru, capital?", "Lima"), ("2+2?", "4")]


@pytest.mark.parametrize(
    ("name", "content", "refusal"),
    [
        ("a.jsonl", '{"question": "a", "answer": "b"}\n{"question": "a"}', "line 2: it has no answer"),
        ("a.jsonl", '{"question": "a", "answer": "?"}', "has no word, number or symbol"),
        ("a.csv", "question,answer\nPeru, capital?,Lima", "line 2: it has more cells than the header"),
        ("a.csv", 'question,answer\n"Peru?,Lima\nChile?,Santiago', "unexpected end of data"),
        ("a.jsonl", '{"question": "a", "choices": ["b", "c"], "answer": 1}', "its choices would not be sent"),
        ("a.csv", "Peru?,Lima", "has no header"),
        ("a.csv", "question,answer\nPérou?,Lima".encode("cp1252"), "Save the file as UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, name, content, refusal):
    with pytest.raises(UsageError, match=refusal):
        own(tmp_path, name, content).prepare()


def test_a_reply_must_end_with_an_accepted_answer(serve, tmp_path):
    cases = [
        ("Lima", "The capital is **lima**.", True),
        ("Lima", "Not Lima but Cusco.", False),
        ("Lima", "<think>Is it Lima", False),
        (["NYC", "New York"], "Answer: new york", True),
        ("B", "A good guess is (B)", True),
        ("A", "A good guess is C", False),
        (1200, "So $1,200.00", True),
        (4, r"\boxed{4}", True),
        (4, "It is -4", False),
        (4, "It is 3.4", False),
        (0, "0", True),
        ("C++", "It is C#", False),
        ("北京", "答案是北京。", True),
    ]
    lines = [json.dumps({"question": str(n), "answer": case[0]}) for n, case in enumerate(cases)]
    eval = own(tmp_path, "a.jsonl", "\n".join(lines), instruction="")
    server = serve(lambda request: says(request, cases[int(request["messages"][0]["content"])][1]))
    answers = eval.grade(eval.prepare(), EvalClient(server.target, None, 30)).answers
    assert [answer["correct"] for answer in answers] == [case[2] for case in cases]


@pytest.mark.parametrize(
    ("match", "finish_reason", "counts"),
    [("contains", "stop", (1, 0, 0)), ("exact", "stop", (0, 1, 0)), ("contains", "length", (0, 0, 1))],
)
def test_the_budget_and_the_sampling_are_sent_and_a_cut_off_reply_is_not_read(
    serve, tmp_path, match, finish_reason, counts
):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Peru?"}]
    settings = {"match": match, "max_tokens": 9000, "sampling": {"temperature": 0.6}}
    eval = own(tmp_path, "a.jsonl", json.dumps({"messages": messages, "answer": "Lima"}), **settings)
    server = serve(lambda request: says(request, "Lima, I think", finish_reason))
    columns = eval.grade(eval.prepare(), EvalClient(server.target, None, 30)).columns
    assert (columns["correct"], columns["wrong"], columns["truncated"]) == counts
    assert server.requests == [
        {"model": "model", "messages": messages, "temperature": 0.6, "max_tokens": 9000}
    ]


def test_its_command_plans_it_again_and_other_questions_are_never_compared_with_it(tmp_path):
    def planned(*words):
        return make_plan(["+exp=endpoint", "url=http://127.0.0.1:1", *words]).evals[0].eval

    data = own(tmp_path, "a.csv", "question,answer\nPeru?,Lima").data
    keys = [
        f"data={data}",
        "sampling.temperature=0.6",
        "sampling.seed=null",
        "sampling.chat_template_kwargs.enable_thinking=false",
    ]
    first = planned("eval=own_questions", *(f"eval.own_questions.{key}" for key in keys))
    assert first.sampling == {
        "temperature": 0.6,
        "seed": None,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    assert planned(*first.overrides()).content == first.content
    own(tmp_path, "a.csv", "question,answer\nPeru's capital?,Lima")
    assert planned(*first.overrides()).columns()["protocol"] != first.columns()["protocol"]
