"""Whole runs with made-up rows, in which everything that names a winner, a verdict or a server must agree.

Each run plans, chooses its points, stores and reports as a real one does. Only the measuring is made up. What
is expected comes from the made-up measurements alone, without any rule of the product's.
"""

import csv
import html
import json
import random
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import product

import pyarrow as pa
import pytest

from sweep.analysis.validity import Flaw
from sweep.columns.schema import ANSWERS
from sweep.plan.plan import make_plan
from sweep.strategy.grid import ServerKey
from tests.report.runs import open_loop
from tests.sessions import traces

# Each row of the grid, and its name. Two are alike but for a flag.
SERVERS = {
    "plain": ("{tp: 2}", "TP2 · plain"),
    "offload": ("{tp: 2, args: {kv-offloading-size: 64}}", "TP2 · offload"),
    "replicas": ("{tp: 1, replicas: 2}", "2xTP1"),
    "split": ("{prefill: {tp: 1, replicas: 2}, decode: {tp: 2}}", "2P1D TP1/TP2"),
}
WORKLOADS = ("random", "prompts", "sessions", "open loop")
STRATEGIES = {"grid": (), "search": ("search=true",), "tuning": ("tune.boots=9",)}
FAULTS = ("invalid", "failed eval", "crash", "client died", "too few requests", "overload")
LOADS, LIMIT = (2, 4, 8), 100
REASON = "The load generator could not keep up."


def cases():
    """Every workload meets every strategy, and every strategy meets every fault."""
    rng, found = random.Random(19), []
    for strategy in STRATEGIES:
        workloads = [each for each in WORKLOADS if (strategy, each) != ("search", "open loop")]
        closed = rng.sample([each for each in workloads if each != "open loop"], 3) * 2
        found += [(workload, strategy, fault) for workload, fault in zip(closed, FAULTS[:-1], strict=False)]
        if "open loop" in workloads:
            found += product(["open loop"], [strategy], ["overload", rng.choice(FAULTS[:-1])])
    return found


@dataclass(frozen=True)
class Measured:
    server: str
    load: int
    repeat: int
    score: float
    verdict: str
    is_sound: bool  # it ran to its end, and nothing spoiled it


@dataclass
class World:
    """The fault strikes the server that would have won. Sessions rank the servers otherwise by output."""

    workload: str
    seed: str
    fault: str | None = None
    log: list[Measured] = field(default_factory=list)

    def __post_init__(self):
        rng = random.Random(self.seed)
        order = rng.sample(list(SERVERS), len(SERVERS))
        self.speed = {name: 100 * 3.0**-place for place, name in enumerate(order)}
        self.holds = {name: rng.choice(LOADS[1:]) for name in SERVERS}
        self.victim = order[0]

    def run(self, ledger, progress):
        for work in ledger.works():
            ledger.resume(work, [])
        ledger.inform(saved=frozenset())
        progress.resumed()
        while work := next(filter(ledger.left, ledger.works()), None):
            key = ServerKey(work.server.recipe_id, work.server.repeat)
            ledger.inform(placed=ledger.strategy.circumstances.placed | {key})
            while left := ledger.left(work):
                table, item = "points" if left.points else "evals", left.first
                columns = self._point(item) if left.points else self._eval(work.points[0].grid_row)
                times = dict.fromkeys(("started_at", "finished_at"), datetime.now(UTC))
                row = item.columns() | {"boot_id": work.server.id, "status": "ok", **times} | columns
                answers, flaws = row.pop("answers", None), row.pop("flaws", [])
                progress.saved(ledger.record(table, row, answers, flaws=flaws))

    def _eval(self, server):
        is_wrong = (server, self.fault) == (self.victim, "failed eval")
        answers = [{"question": n, "phase": "batch", "correct": not is_wrong} for n in range(20)]
        columns = {"score": float(not is_wrong), "answers": pa.Table.from_pylist(answers, ANSWERS)}
        return columns | ({"status": "check_failed", "error": "wrong"} if is_wrong else {})

    def _point(self, point):
        server, load = point.grid_row, int(point.load.request_rate or point.load.concurrency)
        fault = self.fault if server == self.victim else None
        if fault in ("crash", "overload") and load < LOADS[1]:
            fault = None
        score = self.speed[server] * (LOADS[0] if fault == "overload" else load) ** 0.25
        output = 1000 / self.speed[server] * load**0.25 if self.workload == "sessions" else score
        ttft = LIMIT * load / self.holds[server]
        columns = {"completed": 1000, "failed": 0, "thin_percentiles": []}
        columns |= {"p99_ttft_ms": ttft, "after_burst_ms": {"p99_ttft_ms": ttft}}
        if not point.load.is_steady and not point.load.request_rate:
            columns["p99_ttft_ms"] = 50 * ttft  # with the opening burst
        for name, per_gpu in (("output_throughput", output), ("total_token_throughput", score)):
            columns |= {name: per_gpu * point.server.gpus, f"{name}_per_gpu": per_gpu}
        columns |= dict.fromkeys(("output_throughput_per_user", "p90_e2e_throughput_per_user"), 99 / load)
        if self.workload == "sessions":
            columns["sessions_played"] = load
        if point.load.request_rate:
            columns |= open_loop(load, served=load / 3 if fault == "overload" else load)
        verdict = "yes" if ttft <= LIMIT else "no"
        columns, verdict = {
            "invalid": (columns | {"flaws": [Flaw(REASON)]}, "undecided"),
            "crash": ({"status": "server_died", "error": "out of memory"}, "no"),
            "client died": ({"status": "client_died", "error": "killed"}, "undecided"),
            "too few requests": (
                columns | {"thin_percentiles": ["p99_ttft_ms"]},
                verdict.replace("yes", "undecided"),
            ),
            "overload": (columns, "no"),
        }.get(fault, (columns, verdict))
        is_sound = fault not in ("invalid", "crash", "client died")
        self.log.append(Measured(server, load, point.server.repeat, score, verdict, is_sound))
        return columns

    @property
    def accurate(self):
        return [row for row in self.log if (row.server, self.fault) != (self.victim, "failed eval")]

    @property
    def winner(self):
        return max((row for row in self.accurate if row.verdict == "yes"), key=lambda row: row.score)


@pytest.fixture
def play(cli, conf, tmp_path, monkeypatch):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": f"Count to {n}."}) + "\n" for n in range(128)))
    sessions = traces.write(tmp_path, *(traces.trace(traces.call(0, 2), id=f"s{n}") for n in range(128)))
    workloads = {
        "random": ["isl=64", "osl=16", "concurrency=[2,4,8]"],
        "prompts": ["workload=prompts", f"load.file={prompts}", "concurrency=[2,4,8]"],
        "sessions": ["workload=sessions", f"load.file={sessions}", "concurrency=[2,4,8]"],
        "open loop": ["isl=64", "osl=16", "request_rate=[2,4,8]"],
    }
    grid = "".join(f"  {name}: {row}\n" for name, (row, _) in SERVERS.items())
    folder = conf(
        exp__mixed=f"model: smollm2_135m\nhardware: h100\nengine: vllm\nworkload: fixed\ngrid:\n{grid}"
    )
    monkeypatch.setattr("sweep.cli.run.refuse_early", lambda plan: None)
    monkeypatch.setattr("sweep.cli.run.Stop.__init__", lambda stop: setattr(stop, "by", None))
    monkeypatch.setattr("sweep.report.page._plotly_source", lambda: "")

    def played(world, strategy, name):
        monkeypatch.setattr("sweep.cli.run.run", world.run)
        overrides = [*workloads[world.workload], *STRATEGIES[strategy], f"+limits.p99_ttft_ms={LIMIT}"]
        status, terminal, errors = cli(
            "--config-dir", folder, "+exp=mixed", "eval=eos", *overrides, f"results_dir={tmp_path / name}"
        )
        assert "error" not in errors
        return status, terminal

    return played


def load_name(world, load):
    return f"{load} req/s" if world.workload == "open loop" else f"c={load}"


def table_after(text, title):
    """The first Markdown table under a heading, as a dict for each line."""
    lines = re.search(r"(^\|.*\n)+", text.partition(f"## {title}\n")[2], re.MULTILINE)[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.parametrize(("workload", "strategy", "fault"), cases())
def test_everything_agrees(play, cli, tmp_path, workload, strategy, fault):
    seed = f"{workload} {strategy} {fault}"
    healthy, faulty = World(workload, seed), World(workload, seed, fault)
    for world, name in ((healthy, "a"), (faulty, "b")):
        status, terminal = play(world, strategy, name)
        # A search is meant to overload its server, and tuning to find the recipes that do not work.
        excused = {"search": ["crash"], "tuning": ["crash", "failed eval"]}.get(strategy, [])
        assert status == (world.fault in {*FAULTS[:4]} - {*excused})
        check_winner(world, strategy, terminal, tmp_path / name)
        check_each_point(world, terminal, tmp_path / name, cli)
        check_inferencex(world, strategy, tmp_path / name, cli)
    assert healthy.winner.server == faulty.victim and faulty.winner != healthy.winner

    # Too few requests for a limit leave the throughput known, and a grid is judged by that alone.
    fails = fault != "too few requests" or strategy != "grid"
    for gate in ("compare", "trend"):
        status, text, _ = cli(gate, tmp_path / "a", tmp_path / "b", "--fail-on-regression")
        reasons = re.search(r"^## Why .*?(?=^## |\Z)", text, re.MULTILINE | re.DOTALL)
        blamed = {server for server, (_, name) in SERVERS.items() if reasons and f"| {name}" in reasons[0]}
        assert (status, blamed) == (fails, {faulty.victim} if fails else set()), text


def check_winner(world, strategy, terminal, folder):
    winner, name = world.winner, SERVERS[world.winner.server][1]
    markdown, page = ((folder / f"report.{kind}").read_text() for kind in ("md", "html"))
    for text in (terminal, markdown, html.unescape(page)):
        [(server, load, score)] = re.findall(
            r"(?:Winner|Best within.*?): (.+?) at (.+?), with ([\d.]+)", text
        )
        assert server in (name, f"the starting recipe ({name})") and load == load_name(world, winner.load)
        assert float(score) == pytest.approx(winner.score, rel=1e-3)
    ranking = table_after(markdown, "Within the limits")
    assert (ranking[0]["Rank"], ranking[0]["Server"]) == ("1", name)
    assert re.search(rf"^ +1  {re.escape(name)}  ", terminal, re.MULTILINE)
    ranked = {SERVERS[row.server][1] for row in world.accurate if row.verdict == "yes"}
    assert {line["Server"] for line in ranking if line["Rank"]} == ranked
    if strategy == "tuning":
        best = make_plan(["+exp=best"], folder / "conf")
        assert {point.grid_row for point in best.points} == {winner.server}


def check_each_point(world, terminal, folder, cli):
    expected = {(SERVERS[row.server][1], row.load, row.repeat): row.verdict for row in world.log}
    cli("export", folder, "--format", "csv", "--out", folder / "out.csv")
    rows = list(csv.DictReader((folder / "out.csv").read_text().splitlines()))
    keys = [
        (r["server_name"], int(float(r["request_rate"] or r["concurrency"])), int(r["repeat"])) for r in rows
    ]
    assert {key: row["within_limits"] for key, row in zip(keys, rows, strict=True)} == expected
    best = {key[:2] for key, row in zip(keys, rows, strict=True) if row["best"] == "True"}
    assert best == {(SERVERS[world.winner.server][1], world.winner.load)}

    speed = table_after((folder / "report.md").read_text(), "Speed")
    assert {(line["Server"], line["Load"]): line["Within the limits"] for line in speed} == {
        (name, load_name(world, load)): verdict for (name, load, _), verdict in expected.items()
    }
    data = json.loads(re.search(r'id="data".*?>(.*?)</script>', (folder / "report.html").read_text())[1])
    labels = [
        dict(zip(data["labels"], map(data["texts"].__getitem__, r["labels"]), strict=True))
        for r in data["rows"]
    ]
    assert {(one["Server"], one["Load"], int(one["Repeat"])): one["Within the limits"] for one in labels} == {
        (name, load_name(world, load), n + 1): verdict for (name, load, n), verdict in expected.items()
    }
    for (name, load, repeat), verdict in expected.items():
        server = re.escape(f"{name} · #{repeat + 1}" if repeat else name)
        assert re.search(rf"^{server}  .* {load_name(world, load)}  .*  {verdict}\b", terminal, re.MULTILINE)
        assert re.search(rf"^\[[\d/]+\] {server}, .* {load_name(world, load)}: ", terminal, re.MULTILINE)
    assert (REASON in terminal.rpartition("Throughout")[2]) == (world.fault == "invalid")


def check_inferencex(world, strategy, folder, cli):
    status, _, _ = cli("export", folder, "--format", "inferencex", "--out", folder / "out.json")
    is_steady = world.workload == "random" and strategy != "grid"
    if is_steady or world.workload == "open loop":
        assert status == 2
        return
    exported = []
    for result in json.loads((folder / "out.json").read_text()):
        replay = result.get("request_metrics")
        score = replay["throughput"]["per_gpu"]["total_tput_tps"] if replay else result["tput_per_gpu"]
        exported.append((result["conc"], round(score, 6)))
    sound = {row for row in world.accurate if row.is_sound}
    assert sorted(exported) == sorted((row.load, round(row.score, 6)) for row in sound)
