"""Asking an installed engine about its flags. The engine here is a few files laid out as SGLang's are.

tests/engines/test_parsers.py asks the real ones.
"""

import os
import sys
from ctypes.util import find_library
from dataclasses import replace
from pathlib import Path

import pytest

from sweep.engines import get_engine
from sweep.engines.sglang import ATTN_DP_SIZE, MOVED_CLIENT
from sweep.engines.vllm import AUTO_NUMA_BIND
from sweep.plan.plan import make_plan
from sweep.runtimes.base import Problem, Unchecked
from sweep.runtimes.engine_parser import learn_dialect, parser_findings
from sweep.runtimes.python import Environment

HERE = Environment("", str(Path(sys.executable).parent))
OLD, NEW = "    enable_dp_attention: A[bool] = False\n", "    attn_dp_size: A[int] = 1\n"
PARSER = """
class ServerArgs:
    attn_dp_size: int = 1
    def add_cli_args(parser):
        for name in "model-path host port tp ep-size attn-dp-size context-length mem-fraction-static".split():
            parser.add_argument("--" + name)
        for name in "attention-backend sampling-backend nnodes dist-init-addr api-key".split():
            parser.add_argument("--" + name)
        parser.add_argument("--enable-metrics", action="store_true")
        parser.add_argument("--node-rank", type=int, choices=[0, 1])
"""


def install(folder, version, files):
    metadata = {f"sglang-{version}.dist-info/METADATA": f"Name: sglang\nVersion: {version}\n"}
    for name, text in ({f"sglang/{name}": text for name, text in files.items()} | metadata).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return os.environ | {"PYTHONPATH": str(folder)}


def server(*overrides):
    return make_plan(["+exp=quickstart", "hardware=h100", "runtime=host", *overrides]).works[0].server


def dp_attention(gpus):
    return server(f"+grid.small.tp={gpus}", f"+grid.small.ep={gpus}", "+grid.small.dp_attention=true")


@pytest.mark.parametrize(
    ("version", "files", "dialect"),
    [
        ("0.5.16", {"srt/server_args.py": OLD, "bench_serving.py": ""}, set()),
        ("0.5.23", {"srt/arg_groups/fields/parallel.py": NEW + OLD, "bench_serving.py": ""}, set()),
        ("1.0.1", {"srt/arg_groups/fields/parallel.py": NEW}, {ATTN_DP_SIZE, MOVED_CLIENT}),
        ("0.0.0.dev1+g1a2b3c", {"srt/arg_groups/fields/parallel.py": NEW}, {ATTN_DP_SIZE, MOVED_CLIENT}),
        ("2.0.0", {}, {ATTN_DP_SIZE, MOVED_CLIENT}),
    ],
)
def test_the_dialect_is_read_without_importing_the_engine(tmp_path, version, files, dialect):
    environ = install(tmp_path, version, files | {"__init__.py": "raise SystemExit(1)"})
    assert learn_dialect(server(), HERE, environ) == dialect


@pytest.mark.parametrize(
    ("setting", "has_numactl", "cpus", "dialect"),
    [
        ("bool | None = None", True, "all", {AUTO_NUMA_BIND}),  # vLLM 0.35
        ("bool | None = None", False, "all", set()),
        ("bool | None = None", True, "some", set()),
        ("bool = False", True, "all", set()),  # vLLM 0.27
    ],
)
@pytest.mark.skipif(not find_library("numa"), reason="needs libnuma")
def test_vllm_binds_by_itself_only_in_a_new_version_on_a_node_that_allows_it(
    tmp_path, setting, has_numactl, cpus, dialect
):
    (tmp_path / "vllm/config").mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").write_text("raise SystemExit(1)")
    (tmp_path / "vllm/config/parallel.py").write_text(f"    numa_bind: {setting}\n")
    count = len(os.sched_getaffinity(0)) + (cpus == "some")
    (tmp_path / "sitecustomize.py").write_text(f"import os; os.cpu_count = lambda: {count}")
    if has_numactl:
        (tmp_path / "numactl").touch(mode=0o755)
    environ = {"PYTHONPATH": str(tmp_path), "PATH": str(tmp_path)}
    assert learn_dialect(server("engine=vllm"), HERE, environ) == dialect


def test_a_runtime_without_python_is_launched_as_planned_and_is_unchecked(tmp_path):
    empty, environ = Environment("", str(tmp_path)), {"PATH": str(tmp_path)}
    assert learn_dialect(server(), empty, environ) == set()
    [finding] = parser_findings([server()], lambda _: empty, environ)
    assert isinstance(finding, Unchecked) and "python3" in finding.what


def test_only_the_flags_of_dp_attention_are_translated():
    engine, planned = get_engine("sglang"), dp_attention(4)
    translated = " ".join(replace(planned, flags=engine.translate(planned.flags, {ATTN_DP_SIZE})).argv)
    assert "--attn-dp-size 4" in translated
    assert translated.replace("--attn-dp-size", "--enable-dp-attention --dp-size") == " ".join(planned.argv)
    assert engine.translate(planned.flags, set()) == planned.flags
    assert engine.translate({"dp-size": 2}, {ATTN_DP_SIZE}) == {"dp-size": 2}


@pytest.fixture
def findings(tmp_path):
    environ = install(tmp_path, "1.0.1", {"__init__.py": "print('noise')", "srt/server_args.py": PARSER})
    return lambda *servers: list(parser_findings(servers, lambda _: HERE, environ))


def test_every_rank_is_checked_as_it_would_be_launched(findings):
    assert findings(server(), dp_attention(16)) == []
    [problem] = findings(dp_attention(24))
    assert "TP24" in problem.what and "--node-rank: invalid choice: 2" in problem.what


def test_servers_with_the_same_wrong_flag_are_one_problem_that_quotes_the_parser(findings):
    wrong = ("+server.args.max-num-seqz=4", "+server.args.secret-token=sk-do-not-show")
    [problem] = findings(server(), server(*wrong), server(*wrong, "+grid.small.tp=2"))
    assert isinstance(problem, Problem) and "sk-do-not-show" not in problem.what
    assert all(
        part in problem.what
        for part in ("TP1 · max-num-seqz=4, ", "TP2.", "unrecognized arguments: --max-num-seqz 4")
    )


def test_a_custom_command_is_unchecked(findings):
    [finding] = findings(replace(server(), program=("./serve.sh",)))
    assert isinstance(finding, Unchecked) and "server.command" in finding.what


def test_an_engine_that_cannot_be_imported_is_unchecked_with_the_cause(tmp_path):
    environ = install(tmp_path, "1.0.1", {"__init__.py": "import no_such_kernel"})
    [finding] = parser_findings([server()], lambda _: HERE, environ)
    assert isinstance(finding, Unchecked) and "No module named 'no_such_kernel'" in finding.what
