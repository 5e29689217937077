"""lm-eval and sgl-eval against test servers. The real programs are installed by the tests marked `slow`."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

import httpx
import psutil
import pyarrow as pa
import pytest

from sweep.analysis.gate import Kind
from sweep.analysis.symptoms import Symptom
from sweep.cli.main import main
from sweep.columns.schema import ANSWERS
from sweep.core.errors import Failure, UsageError
from sweep.core.files import cache_dir
from sweep.core.target import Target
from sweep.evals import Reply
from sweep.evals.client import EvalClient
from sweep.evals.harness import Output
from sweep.evals.lm_eval import LmEval
from sweep.evals.sgl_eval import SglEval
from sweep.measure.harness import Installation, _last_states, check_harnesses
from sweep.measure.harness_relay import HarnessRelay
from sweep.model import Runtime
from sweep.plan.plan import make_plan
from sweep.runtimes.base import Download, Problem, Unchecked, own_architecture
from sweep.runtimes.python import venv_folder
from sweep.store.files import write_table
from sweep.store.results import Results
from tests.report.histories import night
from tests.report.runs import gsm8k, point, save
from tests.serve.booting import eventually, marked, quickstart, schedule

DATA = Path(__file__).parents[1] / "data"
TASKS = DATA / "lm_eval_tasks"
VENVS = cache_dir() / "venvs"  # before a test moves the cache folder
REAL = [pytest.mark.engines, pytest.mark.slow]
KEY = "key-of-the-server"


def real(test):
    return REAL[0](REAL[1](test))


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The environments are kept from one test to the next, and the harnesses' data are not."""
    monkeypatch.setenv("MARK", str(tmp_path))
    VENVS.mkdir(parents=True, exist_ok=True)
    cache_dir().mkdir(parents=True)
    (cache_dir() / "venvs").symlink_to(VENVS)


@pytest.fixture
def faked(tmp_path, monkeypatch):
    monkeypatch.setenv("MARK", str(tmp_path))
    folder = venv_folder(Runtime(requirements=SglEval.release), os.environ, own_architecture())
    (folder / "bin").mkdir(parents=True)
    (folder / "installed.txt").touch()
    script = f'#!/bin/sh\nPYTHONPATH={DATA}/fake_sgl_eval exec {sys.executable} -BS "$@"\n'
    (folder / "bin/python").write_text(script)
    (folder / "bin/python").chmod(0o755)


@pytest.fixture(params=["faked", pytest.param("installed", marks=REAL)])
def problems(request, tmp_path):
    """Twenty sums in a file, with sgl-eval or its fake in the cache folder."""
    request.getfixturevalue(request.param)
    rows = ({"problem": f"What is {n} + 1?", "expected_answer": str(n + 1)} for n in range(20))
    (tmp_path / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "sums.jsonl"


def sgl(problems, **settings):
    settings = {"task": "aime25", "repeats": 1, "max_tokens": 5} | settings
    return SglEval(name="sgl_eval", data=str(problems), **settings).planned(1, {})


def lm(task, **settings):
    return LmEval(name="lm_eval", task=task, data=str(TASKS), **settings).planned(4, {})


def grade(harness, server, stall_s=120, tokenizer=None):
    installation = Installation(harness, os.environ)
    list(installation.stage(120))
    return installation.grade(EvalClient(Target(server.url, "model", KEY), 512, stall_s), tokenizer)


def terms(request):
    text = request["messages"][-1]["content"] if "messages" in request else request["prompt"]
    return tuple(map(int, re.findall(r"(\d+) \+ (\d+)", f"0 + 0 {text}")[-1]))


def saying(text, finish_reason="stop"):
    choice = {"index": 0, "text": text, "message": {"content": text}, "finish_reason": finish_reason}
    return 200, {"choices": [choice]}


def adding(request):
    """Wrong if the first term is 1, and cut off if it is 2."""
    if isinstance(request, str):
        return (200, {"data": [{"id": "model"}]}) if request == "/v1/models" else (404, {})
    first, second = terms(request)
    if (first, second) != (2, 3) and first == 2:  # eos asks for 2 + 3
        return saying(None if "messages" in request else "So", "length")
    return saying(f"\\boxed{{{first + second + (first == 1)}}}")


def signalling(tmp_path, sent):
    """Sends a signal to this test's sgl-eval as it asks a question."""

    def respond(request):
        for process in marked(tmp_path):
            if "sgl_eval.cli" in " ".join(process.cmdline()):
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(sent)
        return adding(request)

    return respond


def counts(grade):
    return [grade.columns.get(name) for name in ("status", "correct", "questions", "truncated", "failed")]


def test_sgl_evals_score_is_stored_with_its_answers_command_and_log(problems, serve, tmp_path, monkeypatch):
    commands = []

    def respond(request):
        if not (commands or isinstance(request, str)):
            commands.extend(repr((each.cmdline(), each.environ())) for each in marked(tmp_path))
        return adding(request)

    monkeypatch.setenv("SERVER_KEY", KEY)
    settings = [f"eval.sgl_eval.{each}" for each in ("task=aime25", f"data={problems}", "repeats=2")]
    where = [f"url={serve(respond).url}", "api_key_env=SERVER_KEY", f"results_dir={tmp_path}/out"]
    assert main(["+exp=endpoint", "checks_only=true", "eval=sgl_eval", *settings, *where]) == 0

    results = Results.open(tmp_path / "out")
    [row] = results.evals
    assert (row["score"], row["correct"], row["questions"], row["truncated"]) == (0.9, 36, 40, 2)
    assert re.search(r"\* pass@1\[avg-of-2\] +=  90.00%", (tmp_path / "out" / row["harness_log"]).read_text())
    assert row["score_low"] == pytest.approx(0.699, abs=0.001)  # of 20 questions, and not of 40
    assert [each["question"] for each in results.answers(row) if not each["correct"]] == [1, 1, 2, 2]
    assert shlex.join(row["harness_command"]) in (tmp_path / "out/report.md").read_text()
    assert row["harness_command"][-2:] == ["--api-key", "<hidden>"]
    stored = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert KEY.encode() not in stored
    assert {KEY in each for each in commands if "sgl_eval.cli" in each} == {False}


def test_failed_requests_are_not_wrong_answers(problems, serve):
    def refusing(*firsts):
        return serve(lambda request: (500, "no room") if terms(request)[0] in firsts else adding(request))

    few, _ = grade(sgl(problems), refusing(5))
    assert counts(few) == ["ok", 17, 19, 1, 1]
    assert (few.columns["score"], few.columns["harness_scores"]["score"]) == (17 / 19, 17 / 20)
    every, _ = grade(sgl(problems), refusing(*range(20)))
    assert (every.columns["status"], every.columns.get("score")) == ("check_failed", None)
    assert "HTTP 500" in every.columns["error"]


@pytest.mark.parametrize(
    ("sent", "cause"), [(signal.SIGKILL, "exited with status -9"), (signal.SIGSTOP, "with no request")]
)
def test_a_harness_that_dies_or_hangs_fails_its_row(problems, serve, tmp_path, sent, cause, request):
    stall_s = 2 if "faked" in request.node.name and sent == signal.SIGSTOP else 30
    result, log = grade(sgl(problems), serve(signalling(tmp_path, sent)), stall_s)
    assert (result.columns["status"], result.columns.get("score")) == ("client_died", None)
    assert cause in result.columns["error"]
    assert "Run directory" in log
    assert not marked(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("problems", ["faked"], indirect=True)
def test_the_sweep_goes_on_after_a_harness_dies(problems, serve, tmp_path):
    settings = ["eval=[sgl_eval,eos]", "eval.sgl_eval.task=aime25", f"eval.sgl_eval.data={problems}"]
    url = serve(signalling(tmp_path, signal.SIGKILL)).url
    assert (
        main(["+exp=endpoint", "checks_only=true", f"url={url}", f"results_dir={tmp_path}/out", *settings])
        == 1
    )
    died, later = Results.open(tmp_path / "out").evals
    assert (died["status"], later["status"]) == ("client_died", "ok")
    assert "Run directory" in (tmp_path / "out" / died["log"]).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("problems", ["faked"], indirect=True)
def test_a_harness_ends_with_its_runner(problems, serve, tmp_path, sent):
    server = serve(
        lambda request: adding(request) if isinstance(request, str) else server.closing.wait() and None
    )
    settings = ["eval=sgl_eval", "eval.sgl_eval.task=aime25", f"eval.sgl_eval.data={problems}"]
    where = ["+exp=endpoint", "checks_only=true", f"url={server.url}", f"results_dir={tmp_path}/out"]
    with subprocess.Popen([sys.executable, "-m", "sweep", *where, *settings]) as runner:
        eventually(lambda: "/v1/chat/completions" in server.routes, 90)
        runner.send_signal(sent)
    eventually(lambda: not marked(tmp_path))


def test_a_comparison_counts_repeats_once_and_ignores_rounding(tmp_path, capsys):
    """At temperature 0, the one question that changed would otherwise be sixteen losses."""
    for name, first, others in (("a", 1.0, 0.5), ("b", 0.0, 0.49999)):
        save(tmp_path / name, [point()], [row := gsm8k()])
        marks = [first] + [others] * 29
        answers = [{"question": n, "phase": "batch", "credit": mark} for n, mark in enumerate(marks)] * 16
        write_table(
            tmp_path / name / f"answers/{row['row_id']}.parquet", pa.Table.from_pylist(answers, ANSWERS)
        )
    main(["compare", str(tmp_path / "a"), str(tmp_path / "b"), "--json"])
    [change] = json.loads(capsys.readouterr().out)["accuracy"]
    assert [change[key] for key in ("questions", "lost", "gained")] == [30, 1, 0]
    assert change["verdict"] != "worse"


def test_check_knows_what_is_missing_and_a_wrong_task_is_named(problems):
    def findings(harness):
        return check_harnesses([harness], os.environ, 120)

    assert list(map(type, findings(sgl(problems, packages=["absent"])))) == [Download, Unchecked, Download]
    with pytest.raises(Failure, match="Eval `aime99` not found"):
        list(Installation(sgl(problems, task="aime99"), os.environ).stage(120))
    [problem] = findings(sgl(problems, task="aime99"))
    assert isinstance(problem, Problem) and "Eval `aime99` not found" in problem.what
    assert [each.name for each in findings(sgl(problems))] == ["the data of sgl-eval's aime25"]
    settings = ["eval=sgl_eval", "eval.sgl_eval.task=aime25", f"eval.sgl_eval.data={problems}"]
    assert main(["stage", "+exp=endpoint", "url=http://127.0.0.1:9", *settings]) == 0
    assert findings(sgl(problems, questions=3)) == []
    planned = sgl(problems)
    problems.write_text("")
    assert "differs from what was planned" in findings(planned)[0].what


def test_a_rehearsal_installs_nothing(tmp_path):
    settings = ["eval=[lm_eval,sgl_eval]", "eval.lm_eval.task=mmlu", "eval.sgl_eval.task=gpqa"]
    results = schedule(quickstart(tmp_path / "out", "checks_only=true", *settings))
    assert [(row["status"], row["simulated"]) for row in results.evals] == [("ok", True)] * 2
    assert not (cache_dir() / "venvs").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("questions=5", "task"),
        ("task=my/task.yaml", "key `data`"),
        ("task=mmlu args=[--use_cache,x]", "replies of another"),
        ("task=mmlu args=[--model_args,auth_token=abcdefgh]", "cannot hold a secret"),
    ],
)
def test_wrong_settings_are_refused(setting, message):
    with pytest.raises(UsageError, match=message) as refusal:
        make_plan(["+exp=quickstart", "eval=lm_eval", *(f"eval.lm_eval.{each}" for each in setting.split())])
    assert "abcdefgh" not in str(refusal.value)


def test_a_log_keeps_the_last_state_of_each_bar():
    drawn = "".join(f"\rrep 1: {n:3}%|#|\n\rrep 2: {n:3}%|#|\x1b[A" for n in (0, 50, 100))
    assert _last_states(f"Starting\n{drawn}\nDone") == "Starting\nrep 1: 100%|#|\nrep 2: 100%|#|\nDone\n"


def test_only_the_same_questions_share_a_protocol():
    protocols = [lm("sums"), lm("sums", floor=0.5, concurrency=9), lm("pick"), lm("sums", chat=True)]
    first, *others = (each.columns()["protocol"] for each in protocols)
    assert [each == first for each in others] == [True, False, False]


def test_the_relay_serves_only_its_harness_and_notices_missing_logprobs():
    def ask(request):
        logprobs = {"token_logprobs": [-1.0]}  # of the new token alone, as if `echo` meant nothing
        return Reply(http_status=200, body=json.dumps({"choices": [{"logprobs": logprobs}]}).encode())

    request = {"prompt": [[5, 6, 7]], "echo": True, "logprobs": 1, "max_tokens": 1}
    with HarnessRelay(lambda: nullcontext(ask), "model", None) as relay, relay.target.client(5) as client:
        assert httpx.post(f"{relay.target.url}/v1/completions", verify=False).status_code == 401
        assert not relay.has_been_asked
        assert client.post("/v1/completions", json=request).status_code == 400
    assert "--max-logprobs" in relay.lack


@pytest.mark.parametrize(
    ("task", "metric", "score", "credits"),
    [
        ("group", None, 0.75, [1, 0, 1]),  # its own mean, in which each task has the same weight
        ("tag", None, 2 / 3, [1, 0, 1]),
        ("group", "bleu", 31.5, [None] * 3),
    ],
)
def test_lm_evals_files_give_the_score_and_the_marks(tmp_path, task, metric, score, credits):
    figures = {"alias": "x", "ter,none": 9.0, "acc,none": 0.75, "acc_stderr,none": "N/A", "bleu,none": 31.5}
    results = {
        "results": dict.fromkeys(("group", "a", "b"), figures),
        "configs": {name: {"output_type": "generate_until"} for name in "ba"},
        "higher_is_better": {"a": {"ter": False, "acc": True, "bleu": True}},
    }
    (tmp_path / "results_DATE.json").write_text(json.dumps(results))
    sample = {"target": "4", "arguments": {"gen_args_0": {"arg_0": "2 + 2"}}, "filter": "none"}
    sample |= {"resps": [["four"]], "filtered_resps": ["[invalid]"], "bleu": ["4", "four"]}
    for name, marks in (("a", [1.0, 0.0]), ("b", [True])):
        lines = (json.dumps(sample | {"doc_id": n, "acc": mark}) + "\n" for n, mark in enumerate(marks))
        (tmp_path / f"samples_{name}_DATE.jsonl").write_text("".join(lines))
    harness = lm(task, metric=metric)
    result = harness.judge_output(harness.read_output(tmp_path, lambda prompt, reply: "stop"), False)
    assert (result.columns["score"], result.columns["unparsed"]) == (pytest.approx(score), 3)
    assert [answer["credit"] for answer in result.answers] == credits
    assert result.columns["correct"] == (None if metric else 2)


def marked_with(credit, score, **settings):
    """What lm-eval's row and answers are if each of thirty questions gets this mark."""
    reply = {"phase": "batch", "expected": "", "parsed": "", "finish_reason": None, "error": None}
    answers = [reply | {"question": n, "correct": False, "credit": credit} for n in range(30)]
    return lm("prose", **settings).judge_output(Output(score, {}, answers), False)


def test_partial_marks_can_fall_below_a_floor():
    columns = marked_with(0.4, 0.4, floor=0.5).columns
    assert (columns["status"], columns["score"]) == ("check_failed", 0.4)
    assert "below the floor of 0.5" in columns["error"]


def test_a_perplexity_that_rose_is_a_loss_to_trend_and_to_bisect(tmp_path):
    rows, statuses = [], []
    for number, perplexity in enumerate([10, 20, 20]):
        result, folder = marked_with(1 / perplexity, perplexity), tmp_path / f"night{number}"
        rows += save(folder, night(number, [point()]), [row := gsm8k(**result.columns)]).evals
        answers = pa.Table.from_pylist(result.answers, ANSWERS)
        write_table(folder / f"answers/{row['row_id']}.parquet", answers)
        statuses.append(main(["trend", str(tmp_path), "--fail-on-regression"]))
    assert statuses == [0, 1, 1]
    symptom = Symptom(Kind.LESS_ACCURATE, "check", "score")
    assert symptom.losses([(rows[0], rows[1])]) == [pytest.approx(0.05)]


def test_git_may_work_in_a_folder_of_tasks(tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / "task.yaml").write_text("task: mine")
    harness = LmEval(name="lm_eval", task="mine", data=str(tmp_path)).planned(1, {})
    (tmp_path / ".git/FETCH_HEAD").write_text("new")
    harness.check_data()
    (tmp_path / "task.yaml").write_text("task: other")
    with pytest.raises(UsageError, match="differs from what was planned"):
        harness.check_data()


def printed(log, task, metric):
    return float(re.search(rf"^\|{task} *\|[^\n]*\|{metric} *\|. *\| *([\d.]+)\|", log, re.MULTILINE)[1])


@real
@pytest.mark.parametrize("chat", [False, True])
def test_lm_eval_generates_and_its_command_gives_the_same_score(installed, serve, chat):
    server = serve(adding)
    result, log = grade(lm("sums", chat=chat, args=["--fewshot_as_multiturn"] if chat else []), server)
    assert counts(result) == ["ok", 6, 12, 3, 0]
    assert result.columns["score"] == printed(log, "sums", "exact_match") == 0.5
    assert result.columns["harness_scores"]["sums/exact_match,whole"] == 0
    assert [each["finish_reason"] for each in result.answers] == ["stop"] * 3 + ["length"] * 3 + ["stop"] * 6
    assert server.routes == {"/v1/chat/completions" if chat else "/v1/completions"}
    if chat:
        pasted = subprocess.run(result.columns["harness_command"], capture_output=True, text=True, check=True)
        assert printed(pasted.stdout, "sums", "exact_match") == 0.5


@real
def test_lm_eval_has_no_score_if_a_request_keeps_failing(installed, serve):
    server = serve(lambda request: saying("", "abort") if terms(request) == (3, 7) else adding(request))
    result, log = grade(lm("sums"), server)
    assert (result.columns["status"], result.columns.get("score")) == ("check_failed", None)
    assert "ended the reply with 'abort'" in result.columns["error"]
    assert "Traceback" in log


@real
@pytest.mark.parametrize(
    ("harness", "message"),
    [
        (lm("sum"), "Tasks not found: sum"),
        (lm("both", metric="acc_norm"), "both has no acc_norm"),
        (lm("prose", floor=0.5), "lower is better"),
    ],
)
def test_lm_evals_trial_names_a_wrong_setting(installed, harness, message):
    with pytest.raises(Failure, match=message):
        list(Installation(harness, os.environ).stage(120))
