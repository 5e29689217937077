"""The workload of docs/extending.md, which lives outside the package."""

import re
import shutil
from pathlib import Path

import pytest

from sweep.cli.main import main
from sweep.core.errors import UsageError
from sweep.plan.plan import make_plan
from sweep.store.results import Results
from tests.load.test_prefix_cache import CachingServer
from tests.serve.booting import schedule

OWN = Path(__file__).parents[1] / "data/own_kinds"
GUIDE = (Path(__file__).parents[2] / "docs/extending.md").read_text()
ONE_POINT = ("+exp=quickstart", "hardware=cpu", "engine=vllm", "concurrency=1", "workload=tickets")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(OWN, tmp_path / "my_conf")


@pytest.fixture
def send(sweep, folder):
    return lambda server, *overrides: sweep(
        server.url, f"--config-dir={folder}", "workload=tickets", *overrides
    )


def edit(folder, old, new, name="tickets.py"):
    path = folder / "workload" / name
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def planned(folder, *overrides):
    [point] = make_plan([*ONE_POINT, *overrides], folder).points
    return point


def test_the_guide_shows_these_files_and_its_command_passes(tmp_path, monkeypatch):
    files = re.findall(r"Save this as `(my_conf/workload/\S+)`.*?```\w+\n(.*?)```", GUIDE, re.DOTALL)
    assert len(files) == 2
    (tmp_path / "my_conf/workload").mkdir(parents=True)
    for name, text in files:
        assert text == (OWN / name.removeprefix("my_conf/")).read_text()
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    config_dir, *overrides = re.search(r"sweep --config-dir (.*workload=tickets.*)", GUIDE)[1].split()
    points = schedule(make_plan(overrides, Path(config_dir))).points
    assert {(row["workload"], row["status"]) for row in points} == {("tickets", "ok")}


@pytest.mark.parametrize(("share", "tokens"), [(0, 8), (1, 64)])
def test_its_requests_are_sent_as_its_keys_say(share, tokens, serve, send):
    server = serve()
    [row] = send(server, f"load.long_share={share}", "load.prompt_salt=none").points
    assert (row["status"], row["completed"], row["total_output_tokens"]) == ("ok", 16, 16 * tokens)
    assert len({user["content"] for _, user in server.prompts}) == 16


@pytest.mark.parametrize("overrides", [("load.duration_s=0.2",), ("request_rate=100", "num_requests=5")])
def test_it_can_be_sent_for_a_time_or_at_a_rate(overrides, serve, send):
    [row] = send(serve(), *overrides).points
    assert row["status"] == "ok" and row["completed"] > 1


def test_a_rows_command_needs_only_the_python_file(serve, send, folder, tmp_path):
    server = serve()
    [row] = send(server, "load.prompt_salt=none", "concurrency=1").points
    (folder / "workload/tickets.yaml").unlink()
    main([*row["load_command"][3:], f"results_dir={tmp_path / 'again'}"])
    assert Results.open(tmp_path / "again").points[0]["load"] == row["load"]
    assert server.prompts[:8] == server.prompts[-8:]


def test_a_cache_that_held_its_prompts_is_found(serve, send, folder):
    edit(folder, '{random.choice(FAULTS)}."', '{random.choices(FAULTS, k=20)}."')
    server = serve(kind=CachingServer, owner="vllm")
    [cold], [warm] = (send(server, "load.prompt_salt=none", "concurrency=1").points for _ in range(2))
    assert cold["valid"] and "already held prompts" in warm["invalid_reason"]


def test_its_id_follows_its_code_its_keys_and_its_file_but_not_its_folder(folder, tmp_path):
    ids = [planned(folder).id, planned(folder, "load.long_share=0.5").id]
    assert planned(OWN).id == ids[0]
    edit(folder, "random.choice(FAULTS)", "self.records[0]['fault']")
    for name in ("a", "b"):
        (tmp_path / name).write_text(f'{{"fault": "{name}"}}')
        ids.append(planned(folder, f"load.file={tmp_path / name}").id)
    assert len(set(ids)) == 4


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("tickets.yaml", "long_share", "long_shar", r"Unknown key .*long_shar'\. Did you mean 'long_share'"),
        ("tickets.yaml", "0.25", "many", r"long_share: should be"),
        ("tickets.py", "def request(", "def reqest(", "Tickets should define request"),
        ("tickets.py", "long_share", "concurrency", "cannot have a setting named concurrency"),
        ("tickets.py", "choice(FAULTS)", "choice([])", r"Request 0 .*tickets.py, line 11: IndexError"),
        ("tickets.py", '"messages"', '"mesages"', "Request 0 of Tickets cannot be sent: it needs a 'prompt'"),
    ],
)
def test_a_mistake_is_named_before_any_server_boots(name, old, new, message, folder):
    edit(folder, old, new, name)
    with pytest.raises(UsageError, match=message):
        planned(folder)


@pytest.mark.parametrize(
    ("index", "overrides"), [(10, ()), (50, ("load.duration_s=5", "load.client_processes=1"))]
)
def test_a_later_exception_fails_its_point_and_names_the_line(
    index, overrides, serve, send, folder, monkeypatch
):
    monkeypatch.setattr("sweep.load.supervisor._BATCH_REQUESTS", (4, 4))
    edit(folder, "self.long_share\n", f"1 / (index - {index})\n")
    [row] = send(serve(), *overrides).points
    assert row["status"] == "bad_prompts" and "tickets.py, line 12: ZeroDivisionError" in row["error"]
