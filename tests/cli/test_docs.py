"""The manual's commands run, its reference agrees with the code, and its links lead somewhere."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from sweep.analysis.gate import Kind
from sweep.cli.main import _COMMANDS, _EXAMPLES, main
from sweep.columns.metrics import LATENCIES, STATISTICS
from sweep.columns.schema import ANSWERS, BOOTS, EVALS, POINTS, REQUESTS, SAMPLES
from sweep.config.load_settings import LoadBlock
from sweep.config.run import Config
from sweep.config.schema import Settings, When
from sweep.core.errors import Status
from sweep.plan.plan import make_plan
from sweep.store.results import Results

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), ROOT / "results/README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)\n```", page(name), re.DOTALL)


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """The folder of a reader who has the example's results, and has saved the guide's config files."""
    shutil.copytree(ROOT / "results/example", tmp_path / "results/example")
    for block in blocks("experiments", "yaml"):
        path = tmp_path / re.match(r"# (my_conf/\S+)", block)[1]
        path.parent.mkdir(parents=True)
        path.write_text(block)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    return tmp_path


@pytest.fixture
def endpoint(stand_in, monkeypatch):
    url, tokenizer = stand_in
    monkeypatch.setenv("URL", url)
    monkeypatch.setenv("TOKENIZER", str(tokenizer))


def paste(block):
    run = subprocess.run(["bash", "-euc", block], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    for folder in re.findall(r"results_dir=(\S+)", block):
        assert {row["status"] for row in Results.open(folder).points} == {"ok"}
    return run.stdout


def commands(text):
    """The arguments of each `python -m sweep` or `sbatch` line."""
    lines = re.findall(
        r"^ *(?:python -m sweep|sbatch .*?\.sbatch) (.*)", text.replace("\\\n", ""), re.MULTILINE
    )
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize(
    "block", [*blocks("workloads", "sh"), *blocks("inferencex", "sh")], ids=lambda block: block.split()[-1]
)
def test_an_example_runs(block, reader, endpoint):
    assert paste(block)


def test_an_endpoint_is_measured_again_and_compared(reader, endpoint):
    measure, compare = blocks("endpoint", "sh")
    paste(f"{measure} osl=8 concurrency=2\n" * 2)
    assert "c=2" in paste(compare)


def test_the_search_finds_the_highest_load(reader, endpoint):
    search, _ = blocks("latency-limits", "sh")
    # A p99 needs 299 requests at each step, so there are two steps, with short replies.
    output = paste(f"{search} isl=32 osl=3 concurrency=3..4 load.tolerance=0.5")
    assert re.search(r"Within the limits.*\n.*\n.* c=4 ", output)


def test_the_demand_sizes_a_fleet(reader, endpoint):
    _, sizing = blocks("latency-limits", "sh")
    output = paste(f"{sizing} isl=32 osl=3 num_requests=8 limits.median_tpot_ms=1000")
    size = re.search(r"run (\d+) x .* is (\d+) h100 GPUs\. .* costs ([\d.]+) an hour", output)
    servers, gpus, cost = map(float, size.groups())
    assert (gpus, cost) == (4 * servers, 18 * servers)


def test_every_experiment_in_the_manual_plans_without_a_warning(reader, capsys):
    shutil.copytree(Path(__file__).parents[1] / "data/own_kinds", "my_conf", dirs_exist_ok=True)
    shown = commands(
        "\n".join([_EXAMPLES, *(path.read_text() for path in PAGES)]).replace("$URL", "http://host")
    )
    made_elsewhere = {"+exp=best", "+exp=imported", "+exp=example", "+exp=NAME", "+exp=smol", "+exp=qwen"}
    overrides = {
        tuple(word for word in words if word not in _COMMANDS)
        for words in shown
        if any(word.startswith("+exp=") for word in words)
        and not made_elsewhere & set(words)
        and words[0] != "bisect"  # which needs its repository
        and not any(word.startswith("load.file=") for word in words)
    }
    assert len(overrides) > 20
    for words in sorted(overrides):
        assert (main(["plan", *words]), capsys.readouterr().err) == (0, ""), words


def test_the_commands_on_results_run(reader, capsys):
    for name in ("main", "branch", "nightly/first", "nightly/second", "b200", "b300"):
        shutil.copytree("results/example", f"results/{name}")
    points = pq.read_table(path := "results/b300/points.parquet")
    place = points.schema.get_field_index("hardware")
    pq.write_table(points.set_column(place, "hardware", [["b300"] * len(points)]), path)
    for words in commands(page("reports") + page("nightly")):
        assert main(words) == 0, words
        assert capsys.readouterr().out


def test_the_guides_experiment_has_the_sizes_that_it_says(reader, capsys):
    whole, _, with_axes = commands(page("experiments"))
    main(whole)
    size = re.search(r"\d+ points on \d+ servers", capsys.readouterr().out)[0]
    assert f'"{size}"' in page("experiments")
    main(with_axes)
    assert "on 6 servers" in capsys.readouterr().out


def test_the_ab_is_the_same_from_a_file(conf):
    [arms] = blocks("ab-test", "yaml")
    typed = make_plan(commands(page("ab-test"))[1])
    written = make_plan(["+exp=ab"], conf(exp__ab=f"defaults: [quickstart]\n{arms}"))
    assert (typed.arms, len(typed.works), len(typed.points)) == (["baseline", "uncached"], 8, 24)
    assert {point.arms for point in typed.points if "--disable-radix-cache" in point.server.argv} == {
        ("uncached",)
    }
    assert [point.id for point in written.points] == [point.id for point in typed.points]


def test_the_guides_deployments_plan(conf):
    text = "\n".join(["model: smollm2_135m\nhardware: h200", *blocks("deployments", "yaml")])
    plan = make_plan(["+exp=mine"], conf(exp__mine=text))
    assert [work.server.gpus for work in plan.works] == [8, 8, 14]


def test_the_flags_give_the_words_that_the_reference_shows(conf):
    examples = re.findall(r"^\| `([\w-]+: .+?)` \| `(--.+?)`", page("reference/keys"), re.MULTILINE)
    assert len(examples) == 5
    for setting, words in examples:
        folder = conf(exp__one=f"defaults: [quickstart]\nserver: {{args: {{{setting}}}}}\n")
        plan = make_plan(["+exp=one", "engine=vllm", "load.chat_template=true"], folder)
        expected = shlex.split(words)
        assert list(plan.works[0].server.argv[-len(expected) :]) == expected


def test_the_python_example_reads_the_example(reader, capsys):
    exec(blocks("reports", "python")[0])
    assert "output_throughput" in capsys.readouterr().out


def test_the_notebook_example_reads_many_runs(reader):
    pytest.importorskip("duckdb")
    Path("example.py").write_text(blocks("reports", "python")[1])
    assert paste("python example.py").count("example") == 2


def documented_columns(*headings):
    """The lines of the tables under these headings. A latency's one line is made into one for each column."""
    sections = dict(re.findall(r"^#+ (.*)\n((?:(?!#).*\n)*)", page("reference/columns"), re.MULTILINE))
    for line in "".join(sections[heading] for heading in headings).splitlines():
        if line.startswith("| `"):
            yield line
        elif line.lower().startswith(tuple(f"| {latency} |" for latency in LATENCIES)):
            for name, statistic, latency in re.findall(r"(`([\w.]+)_(\w+)_ms`)", line):
                yield f"| {name} | `double`, ms ↓ | The {STATISTICS[statistic]} of {latency.upper()}. |"


def line_for(field):
    unit, better, meaning = (
        field.metadata.get(key, b"").decode() for key in (b"unit", b"better", b"description")
    )
    kind = "`" + re.sub(r"item: |\[.*", "", re.sub(r"struct<.*>>", "struct>", str(field.type))) + "`"
    arrow = {"higher": " ↑", "lower": " ↓", "": ""}[better]
    return f"| `{field.name}` | {', '.join(filter(None, (kind, unit)))}{arrow} | {meaning} |"


SHARED = ("The server", "The outcome", "Where and when it ran")
POINT_SECTIONS = (
    "The point",
    "Requests and tokens",
    "Metrics",
    "The steady window",
    "Sessions",
    "The load generator",
    "Telemetry",
    "The hardware's limit",
)


@pytest.mark.parametrize(
    ("schema", "headings"),
    [
        pytest.param(POINTS, (*SHARED, *POINT_SECTIONS), id="points"),
        pytest.param(EVALS, (*SHARED, "Evals"), id="evals"),
        pytest.param(BOOTS, (*SHARED, "Boots"), id="boots"),
        pytest.param(REQUESTS, ("Requests",), id="requests"),
        pytest.param(SAMPLES, ("Samples",), id="samples"),
        pytest.param(ANSWERS, ("Answers",), id="answers"),
    ],
)
def test_the_reference_describes_each_column_as_it_is_defined(schema, headings):
    assert set(documented_columns(*headings)) == set(map(line_for, schema))


def test_every_key_is_documented():
    code = " ".join(re.findall(r"`+[^`]+`+", page("reference/keys")))
    keys = {key for block in (Config, LoadBlock, Settings, When) for key in block.model_fields}
    assert [key for key in keys - {"experiment"} if not re.search(rf"\b{key}\b", code)] == []


def test_every_status_is_documented():
    assert [status for status in Status if f"`{status}`" not in page("reference/statuses")] == []


def test_every_finding_of_the_gate_is_documented():
    assert [kind for kind in Kind if f"`{kind}`" not in page("reference/judging")] == []


def test_every_command_and_option_is_documented(capsys):
    reference = page("reference/commands") + page("reference/inferencex")
    for command in _COMMANDS:
        with pytest.raises(SystemExit):
            main([command, "--help"])
        options = set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
        assert [word for word in (f"[`{command}", *options) if word not in reference] == []


def test_the_help_has_an_example_of_each_way_to_use_the_runner(capsys):
    assert main(["--help"]) == 0
    examples = capsys.readouterr().out.partition("examples:")[2].partition("common overrides")[0]
    assert all(key in examples for key in ("+arms.", "+axes.", "limits.", "tune.boots=", "url="))


def anchors(path):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def mentions():
    """Each link in a page, and each page that any file names: the file, and the path and anchor."""
    for path in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", path.read_text()):
            name, _, anchor = target.partition("#")
            yield path, (path.parent / name if name else path).resolve(), anchor
    others = [path for folder in ("sweep", "conf", "launch", "tests") for path in (ROOT / folder).rglob("*")]
    for path in (*PAGES, *others):
        if path.suffix in (".md", ".py", ".yaml", ".sh", ".sbatch", ".html", ".js"):
            for name, anchor in re.findall(r"(?<![\w/])(docs/[\w/-]+\.md)(?:#([\w-]+))?", path.read_text()):
                yield path, ROOT / name, anchor


def test_every_page_and_anchor_that_is_named_exists():
    broken = [
        f"{source.relative_to(ROOT)}: {target.name}#{anchor}"
        for source, target, anchor in mentions()
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken, "\n".join(broken)


def test_the_architecture_gives_each_package_one_line():
    table = (ROOT / "docs/architecture.md").read_text().partition("## Packages")[2].partition("\n## ")[0]
    packages = [path.parent.name for path in ROOT.glob("sweep/*/__init__.py")]
    assert sorted(re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)) == sorted(packages)


def test_the_readme_leads_to_every_page():
    linked = {target for source, target, _ in mentions() if source == ROOT / "README.md"}
    assert set(PAGES) - linked == {ROOT / "README.md"}
