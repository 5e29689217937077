import re
import shlex
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt

from sweep.report.commands import script
from sweep.report.markdown import MAX_CHARACTERS
from sweep.report.write import write_reports
from tests.report.runs import COMMAND, HOSTILE, KINDS_OF_RUN, grid, gsm8k, line_with, point, report, save


@pytest.mark.parametrize("kind", KINDS_OF_RUN)
def test_every_kind_of_run_has_a_report_that_ends_with_its_command(tmp_path, kind):
    points, expected = KINDS_OF_RUN[kind]
    text = report(tmp_path, points)
    assert expected in text
    assert not re.search(r"\b(None|nan)\b", text)
    assert shlex.split(text.splitlines()[-1]) == COMMAND
    assert (tmp_path / "report.html").exists()


def test_an_unfinished_run_says_so(tmp_path):
    text = report(tmp_path, [point()], arms=["baseline", "other"], unfinished_points=3, unfinished_checks=1)
    assert "Unfinished: 3 points and 1 eval" in text
    assert "not measured" in line_with(text, "| TP4 · c=8")


def test_failures_show_their_cause_and_the_planned_command(tmp_path):
    dead = {
        "status": "boot_failed",
        "error": "CUDA out of memory",
        "server_command": None,
        "load_command": None,
    }
    text = report(tmp_path, [point(1, **dead), point(2, **dead)])
    assert re.search(r"c=1, .*c=2 .*boot_failed.*logs/", line_with(text, "CUDA out of memory"))
    assert "env A=1 vllm serve" in text and "never booted" in text


def test_a_boot_that_was_tried_again_is_listed(tmp_path):
    lost = point(boot_id="first", status="node_lost", error="The node went away")
    assert "boot on gpu-a-0" in line_with(report(tmp_path, [point()], boots=[lost]), "went away")


def test_failed_evals_and_warnings_are_shown(tmp_path):
    failed = gsm8k(
        [True, False], status="check_failed", floor=0.9, score_low=0.1, score_high=0.9, truncated=1
    )
    text = report(tmp_path, [point(checks_passed=False, warnings=["The client fell behind"])], [failed])
    assert "| 0.9 | ⚠ FAILED: 0.500 (0.100 to 0.900), 1 of 2, 1 truncated" in text
    assert "⚠ failed an eval" in line_with(text, "| TP4 | c=8")
    assert "The client fell behind" in text


def test_simulated_data_is_marked_in_the_title_and_every_table(tmp_path):
    points = [point(arm=arm, simulated=True, warnings=["slow"]) for arm in ("baseline", "other")]
    text = report(tmp_path, points, [gsm8k(simulated=True)], limits={"median_tpot_ms": 50})
    headers = re.findall(r"^(.*)\n\|--", text, re.MULTILINE)
    assert "SIMULATED" in text.splitlines()[0]
    assert len(headers) >= 7 and all("(simulated)" in header for header in headers)


def test_commands_that_are_printed_together_share_a_boot(tmp_path):
    points = [point(1), point(2, status="server_died"), point(1, repeat=1), point(2, repeat=1)]
    blocks = re.findall(r"<details>.*?</details>", report(tmp_path, points, [gsm8k()]), re.DOTALL)
    assert [re.findall(r"800\d", block) for block in blocks] == [["8000"] * 3, ["8001"] * 2]


def test_series_that_differ_only_in_flags_have_different_names(tmp_path):
    text = report(tmp_path, [point(), point(series_id="other", cell_id="other", row_id="other")])
    assert "| TP4 · variant 1 |" in text and "| TP4 · variant 2 |" in text


def test_122_points_fit_a_pull_request_with_every_command(tmp_path):
    points = [*grid(), point(512), point(1024)]
    for row in points:
        row["load_command"] += [f"a_long_setting_number_{n}=12345" for n in range(16)]
    text = report(tmp_path, points)
    assert len(text) < MAX_CHARACTERS
    assert text.count("\nmeasure concurrency=") == len(points) == 122
    assert "left out" not in text


def test_a_report_that_cannot_fit_says_what_it_left_out(tmp_path):
    text = report(tmp_path, grid(range(1, 40)))
    assert len(text) < MAX_CHARACTERS and "more rows left out" in text


def test_compact_commands_run_as_the_whole_ones_do():
    commands = [["printf", "[%s]", "shared " * 30, '{"a": "$HOME"}', f"it's {n}", str(n)] for n in range(3)]
    whole, compact = script(commands), script(commands, compact=True)
    assert len(compact) < len(whole)
    assert subprocess.check_output(["sh", "-c", compact]) == subprocess.check_output(["sh", "-c", whole])


def test_hostile_text_stays_text(tmp_path):
    def rendered(text):
        columns = {
            "model": text,
            "workload": text,
            "warnings": [text],
            "server_command": ["echo", f"\n```\n{text}"],
        }
        points = [point(**columns), point(arm=text, status="died", error=text, **columns)]
        markdown = report(tmp_path, points, experiment=text, command=["run", text])
        return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)

    hostile, harmless = rendered(HOSTILE), rendered("harmless")
    assert re.findall(r"<(\w+)", hostile) == re.findall(r"<(\w+)", harmless)
    assert "| [link](x) `a` *b* \\| %{x} # heading</td>" in hostile


def test_no_secret_appears(tmp_path):
    secret = {"server_command": None, "argv": ["serve", "--api-key", "s3cret"], "env": {"HF_TOKEN": "s3cret"}}
    results = save(tmp_path, [point(), point(arm="other", **secret)], command=["run", "HF_TOKEN=s3cret"])
    assert not any("s3cret" in path.read_text() for path in write_reports(results))


def test_one_arm_needs_no_slow_import(tmp_path):
    save(tmp_path, [point(), point(repeat=1)])
    program = (
        "import sys, pathlib, sweep.report.write as w\n"
        "w.write_reports(w.Results.open(pathlib.Path(sys.argv[1])))\n"
        "print({'scipy', 'plotly'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True).strip() == "set()"
