"""The eval of docs/extending.md, which lives outside the package."""

import json
import re
import shutil
from pathlib import Path

import pytest

from sweep.core.errors import UsageError
from sweep.plan.best_experiment import best_experiment
from sweep.plan.plan import make_plan
from sweep.store.directory import ResultsDirectory
from sweep.store.results import Results
from tests.serve.booting import schedule

OWN = Path(__file__).parents[1] / "data/own_kinds"
GUIDE = (Path(__file__).parents[2] / "docs/extending.md").read_text()
ONE_POINT = ("+exp=quickstart", "hardware=cpu", "engine=vllm", "concurrency=1", "eval=capitals")
CITIES = dict(re.findall(r'"(\w+)": "(\w+)"', (OWN / "eval/capitals.py").read_text()))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(OWN, tmp_path / "my_conf")


def edit(folder, old, new, name="capitals.py"):
    path = folder / "eval" / name
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def planned(folder, *overrides):
    [only] = make_plan([*ONE_POINT, *overrides], folder).evals
    return only


@pytest.fixture
def ask(serve, cli, folder, tmp_path):
    """Runs the eval against a server that gets the first `wrong` capitals wrong."""

    def run(name, *overrides, wrong=0):
        def respond(request):
            if isinstance(request, str):
                return (200, {"data": [{"id": "model"}]}) if request == "/v1/models" else (404, {})
            country = next(each for each in CITIES if each in request["messages"][0]["content"])
            city = "Bern" if country in list(CITIES)[:wrong] else CITIES[country].title()
            return 200, {"choices": [{"message": {"content": f"It is {city}."}, "finish_reason": "stop"}]}

        words = ("+exp=endpoint", f"url={serve(respond).url}", "checks_only=true", "eval=capitals")
        status, out, err = cli("--config-dir", folder, *words, *overrides, f"results_dir={tmp_path / name}")
        return status, out + err, tmp_path / name

    return run


def test_the_guide_shows_these_files_and_its_command_passes(tmp_path, monkeypatch):
    files = re.findall(r"Save this as `(my_conf/eval/\S+)`.*?```\w+\n(.*?)```", GUIDE, re.DOTALL)
    assert len(files) == 2
    (tmp_path / "my_conf/eval").mkdir(parents=True)
    for name, text in files:
        assert text == (OWN / name.removeprefix("my_conf/")).read_text()
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    config_dir, *overrides = re.search(r"python -m sweep --config-dir (.*eval=capitals.*)", GUIDE)[1].split()
    results = schedule(make_plan(overrides, Path(config_dir)))
    assert {(row["eval"], row["kind"], row["status"], row["score"]) for row in results.evals} == {
        ("capitals", "capitals.Capitals", "ok", 1)
    }


def test_it_passes_or_fails_a_server_by_its_floor(ask):
    status, _, results = ask("good", wrong=2)
    assert (status, Results.open(results).evals[0]["score"]) == (0, 0.75)
    assert "1 eval passed" in (results / "report.md").read_text()
    status, out, _ = ask("bad", wrong=3)
    assert status == 1 and "The score of 0.625 is below the floor of 0.75" in out


@pytest.mark.parametrize("floor", ["null", "0"])
def test_without_a_floor_no_report_says_that_a_server_passed(ask, floor):
    status, out, results = ask("bad", f"eval.capitals.floor={floor}", wrong=8)
    assert status == 0
    for text in (out, (results / "report.md").read_text()):
        assert "no floor to pass" in text
        assert "passed" not in text.replace("0 evals passed", "").replace(str(results), "")


def test_it_feeds_the_gate(ask, cli):
    good, same, bad = (
        ask(name, "eval.capitals.floor=null", wrong=n)[2] for name, n in {"a": 0, "b": 0, "c": 7}.items()
    )
    assert cli("compare", good, same, "--fail-on-regression")[0] == 0
    status, out, _ = cli("compare", good, bad, "--fail-on-regression")
    assert status == 1 and "lost 7 and gained 0" in out


def test_scores_from_other_code_are_compared_only_under_a_named_protocol(ask, cli, folder):
    before = ask("a")[2], ask("a1", "eval.capitals.protocol=v1")[2]
    edit(folder, "words[-1]", "words[2]")
    after = ask("b")[2], ask("b1", "eval.capitals.protocol=v1")[2]
    assert cli("compare", before[0], after[0], "--fail-on-regression")[0] != 0
    assert cli("compare", before[1], after[1], "--fail-on-regression")[0] == 0


def test_its_id_goes_by_its_code_its_keys_and_its_data_wherever_they_lie(folder, tmp_path):
    first = planned(folder).id
    assert planned(OWN).id == first != planned(folder, "eval.capitals.wording={}?x").id
    ids = []
    for name, text in (("a.txt", "a b"), ("b.txt", "a b"), ("c.txt", "a  b")):
        (tmp_path / name).write_text(text)
        ids.append(planned(folder, f"eval.capitals.data={tmp_path / name}").id)
    assert ids[0] == ids[1] != ids[2]
    edit(folder, '"lima"', '"Lima"')
    assert planned(folder).id != first


@pytest.mark.parametrize("wording", ["1.10", "null?", '"[{}]", in é', "a, b: ${c}"])
def test_a_reports_command_needs_only_the_python_file(ask, cli, folder, wording):
    edit(folder, "self.wording.format(country)", "self.wording + country")
    _, _, results = ask("first", f"eval.capitals.wording={json.dumps(wording)}")
    [row] = Results.open(results).evals
    (folder / "eval/capitals.yaml").unlink()
    assert cli(*row["eval_command"][3:], f"results_dir={results}-again")[0] == 0
    again = Results.open(Path(f"{results}-again"))
    assert again.evals[0]["check_id"] == row["check_id"]
    assert again.answers(again.evals[0])[0]["text"] == f"{wording}France"


def test_it_may_have_a_rule_of_its_own(ask, folder):
    rule = (
        "    has_own_test = True\n    def failure(self, columns): return 'Odd.' * (columns['correct'] % 2)\n"
    )
    edit(folder, "    def read(", rule + "    def read(")
    assert "passed, score 0.750" in ask("even", "eval.capitals.floor=null", wrong=2)[1]
    assert "check_failed: Odd." in ask("odd", "eval.capitals.floor=null", wrong=1)[1]


def test_it_may_have_a_client_of_its_own(ask, folder):
    run = """\
    def run(self, questions, client):
        import httpx
        from sweep.evals import Grade
        listed = httpx.get(f"{client.target.url}/v1/models", headers=client.target.headers).json()["data"]
        return Grade({"status": "ok", "score": float(listed[0]["id"] == client.target.model)})
"""
    edit(folder, "    def read(", run + "    def read(")
    status, _, results = ask("run")
    assert (status, Results.open(results).evals[0]["score"]) == (0, 1)


def test_a_typed_key_is_read_as_its_field_says(folder):
    edit(folder, "    wording:", "    shots: int = 0\n    tags: list[str] = []\n    wording:")
    own = planned(
        folder, *(f"eval.capitals.{word}" for word in ("wording=1.10", "shots=3", "tags=[a,b]"))
    ).eval
    assert (own.wording, own.shots, own.tags) == ("1.10", 3, ["a", "b"])


def test_the_stored_config_can_be_an_experiment(folder):
    plan = make_plan(ONE_POINT, folder)
    (folder / "exp").mkdir()
    (folder / "exp/again.yaml").write_text(plan.config_yaml)
    assert [each.id for each in make_plan(["+exp=again"], folder).evals] == [plan.evals[0].id]


@pytest.mark.parametrize("secret", ["", 'JUDGE = {"api_key": "sk-made-up-123"}\n'])
def test_best_yaml_takes_the_file_along_unless_it_holds_a_secret(folder, tmp_path, secret):
    edit(folder, "CAPITALS = {", secret + "CAPITALS = {")
    plan = make_plan([*ONE_POINT, "+axes.args.max-num-seqs=[1,2]", "tune.boots=2"], folder)
    winner = plan.works[-1]
    with ResultsDirectory(tmp_path / "run") as directory:
        for _ in range(2):
            directory.save_best(best_experiment(plan, winner.server.recipe_id), plan.user_files)
    assert (tmp_path / "run/conf/eval/capitals.py").is_symlink() == bool(secret)
    if not secret:
        shutil.rmtree(folder)
    assert make_plan(["+exp=best"], tmp_path / "run/conf").evals[0].id == winner.evals[0].id


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("floor:", "wordng: x\nfloor:", r"Unknown key 'eval\.capitals\.wordng'\. Did you mean 'wording'"),
        ("floor: 0.75", "floor: 75", r"eval\.capitals\.floor: should be"),
        ("_target_: capitals.Capitals", "", r"eval\.capitals\.kind is missing\..*_target_"),
        ("_target_: capitals.Capitals", "kind: capitals", "there is no kind 'capitals'.*_target_"),
    ],
)
def test_a_wrong_key_is_named(folder, old, new, message):
    edit(folder, old, new, "capitals.yaml")
    with pytest.raises(UsageError, match=message):
        planned(folder)


@pytest.mark.parametrize(
    ("old", "new", "status", "message"),
    [
        ("expected=city", "expected=len(city)", 2, "capitals.py, line 21: TypeError"),
        ("CAPITALS.items()", "()", 2, "one or more of Question"),
        ("reply.text", "reply.txt", 1, r"runner_error: \S+capitals.py, line 24: AttributeError"),
        ("words[-1] if words else None", '{"city": words[-1]}', 1, "runner_error: .*a str, not a dict"),
    ],
)
def test_a_fault_in_the_code_is_named_and_not_charged_to_the_server(ask, folder, old, new, status, message):
    edit(folder, old, new)
    exit_status, out, _ = ask("run")
    assert exit_status == status and re.search(message, out) and "bug of its own" not in out
