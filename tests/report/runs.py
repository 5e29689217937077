"""Builds results directories with made-up metrics."""

from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from itertools import product

import pyarrow as pa

from sweep.columns.schema import ANSWERS, BOOTS, EVALS, POINTS
from sweep.report.write import write_reports
from sweep.store.files import write_table
from sweep.store.results import Results, RunInfo

START = datetime(2026, 1, 1, tzinfo=UTC)
COMMAND = ["python", "-m", "sweep", "+exp=demo", "concurrency=[1,8]"]
HOSTILE = '</script><img src=x onerror="window.hacked=1"><b>bold</b> | [link](x) `a` *b* \\| %{x}\n# heading'
LAYOUTS = [(4, 1, False), (8, 1, False), (4, 4, False), (8, 8, False), (4, 4, True), (8, 8, True)]


def server(arm="baseline", repeat=0, hardware="gpu-a", layout=LAYOUTS[0]):
    tp, ep, dp_attention = layout
    recipe = f"{hardware}-{tp}-{ep}-{dp_attention}-{arm}"
    argv = ["vllm", "serve", "acme/Demo-1-MXFP8", "--tensor-parallel-size", str(tp), "--block-size", "128"]
    argv += ["--speculative-config", '{"method": "eagle3", "num_speculative_tokens": 3}']
    argv += [] if arm == "baseline" else ["--moe-backend", arm]
    return {
        "recipe_id": recipe,
        "server_id": f"{recipe}-{repeat}",
        "boot_id": f"{recipe}-{repeat}",
        "arm": arm,
        "arms": [arm],
        "repeat": repeat,
        "model": "acme/Demo-1-MXFP8",
        "precision": "mxfp8",
        "hardware": hardware,
        "engine": "vllm",
        "engine_version": "0.35.0",
        "image": "acme/vllm:1",
        "tp": tp,
        "ep": ep,
        "dp_attention": dp_attention,
        "gpus": tp,
        "nodes": 1,
        "speculative": False,
        "node": f"{hardware}-0",
        "gpu_ids": [str(gpu) for gpu in range(tp)],
        "argv": argv,
        "env": {"A": "1"},
        "status": "ok",
        "simulated": False,
        "log": f"logs/{recipe}.log",
        "server_command": ["env", "A=1", *argv, "--port", str(8000 + repeat)],
    }


def point(
    concurrency=8, *, arm="baseline", repeat=0, hardware="gpu-a", layout=LAYOUTS[0], isl=1024, **columns
):
    tp, ep, dp_attention = layout
    series = f"{hardware}-{tp}-{ep}-{dp_attention}-{isl}"
    row_id = f"{series}-{concurrency}-{arm}-{repeat}"
    tpot = (
        24 / tp
        + ep / 4
        + 4 * dp_attention
        + concurrency**0.8 * (isl / 1024) ** 0.3 / (2 + ep / 4 + 2 * dp_attention)
    )
    throughput = columns.pop("output_throughput", 1000 * concurrency / tpot)
    url = f"url=http://127.0.0.1:{8000 + repeat}"
    return {
        **dict.fromkeys(POINTS.names),
        **server(arm, repeat, hardware, layout),
        "row_id": row_id,
        "point_id": row_id,
        "series_id": series,
        "num_requests": 10 * concurrency,
        "cell_id": f"{series}-{concurrency}",
        "workload": "random",
        "isl": isl,
        "osl": 1024,
        "concurrency": concurrency,
        "load": "{}",
        "output_throughput": throughput,
        "output_throughput_per_gpu": throughput and throughput / tp,
        "output_throughput_per_user": 1000 / tpot,
        "median_tpot_ms": tpot,
        "median_ttft_ms": isl * concurrency**0.7 / tp / 6,
        "p99_ttft_ms": isl * concurrency / tp / 4,
        "load_command": ["python", "-m", "sweep", "+exp=endpoint", url, f"concurrency={concurrency}"],
        **columns,
    }


def open_loop(offered, served):
    """The columns of an open loop."""
    return {"request_rate": offered, "request_throughput": served, "overloaded": served < 0.9 * offered}


def gsm8k(correctness=(True,) * 10, *, arm="baseline", **columns):
    """A GSM8K row. `save` writes its `correctness` as answers, with None for a request that failed."""
    return {
        **server(arm),
        "row_id": f"check-{arm}",
        "cell_id": "check",
        "eval": "gsm8k",
        "kind": "gsm8k",
        "has_pass_mark": True,
        "protocol": "sglang",
        "score": correctness.count(True) / len(correctness),
        "correct": correctness.count(True),
        "questions": len(correctness),
        "correctness": correctness,
        "eval_command": ["python", "-m", "sweep", "+exp=endpoint", "url=http://127.0.0.1:8000", "eval=gsm8k"],
        **columns,
    }


def repeats(values, concurrency=8, **columns):
    return [
        point(concurrency, repeat=n, output_throughput=value, **columns) for n, value in enumerate(values)
    ]


def grid(concurrencies=(1, 4, 16, 64, 256), gpu_types=("gpu-a", "gpu-b"), **columns):
    places = product(gpu_types, (1024, 8192), LAYOUTS, concurrencies)
    return [point(c, hardware=gpu, isl=isl, layout=layout, **columns) for gpu, isl, layout, c in places]


def schedule(points):
    """Gives the points their times, one boot after another on each node, and returns the boots."""
    boots, clocks = {}, {}
    for row in points:
        now = clocks.get(row["node"], START)
        if row["boot_id"] not in boots:
            times = {"started_at": now + timedelta(minutes=1), "ready_at": now + timedelta(minutes=6)}
            boots[row["boot_id"]] = row | times
            now = times["ready_at"]
        row |= {"started_at": now + timedelta(seconds=15), "finished_at": now + timedelta(minutes=2)}
        clocks[row["node"]] = boots[row["boot_id"]]["finished_at"] = row["finished_at"]
    return list(boots.values())


def save(directory, points, evals=(), boots=(), **run):
    arms = list(dict.fromkeys(arm for row in points for arm in row["arms"])) or ["baseline"]
    info = RunInfo(**{"experiment": "demo", "command": COMMAND, "arms": arms} | run)
    write_table(directory / "points.parquet", pa.Table.from_pylist(points, POINTS), asdict(info))
    write_table(directory / "evals.parquet", pa.Table.from_pylist(list(evals), EVALS))
    write_table(directory / "boots.parquet", pa.Table.from_pylist(list(boots), BOOTS))
    for row in evals:
        answers = [
            {
                "question": n,
                "phase": "batch",
                "correct": bool(right),
                "error": "HTTP 503" if right is None else None,
            }
            for n, right in enumerate(row["correctness"])
        ]
        answers += [answer | {"phase": "serial", "correct": False} for answer in answers]
        write_table(
            directory / "answers" / f"{row['row_id']}.parquet", pa.Table.from_pylist(answers, ANSWERS)
        )
    return Results.open(directory)


def report(directory, points, evals=(), **options):
    markdown, _ = write_reports(save(directory, points, evals, **options))
    return markdown.read_text(encoding="utf-8")


def line_with(text, part):
    [line] = [line for line in text.splitlines() if part in line]
    return line


_NO_GPUS = {"output_throughput_per_gpu": None, "gpu_ids": []}
_NO_SERVER = dict.fromkeys(("engine", "hardware", "precision", "tp", "ep", "gpus", "node", "server_command"))
_FAILED = dict.fromkeys(("output_throughput", "median_ttft_ms", "load_command")) | {"status": "boot_failed"}

# The points of each, and something that its report must say.
KINDS_OF_RUN = {
    "empty": ([], "Nothing has been measured"),
    "all failed": ([point(**_FAILED), point(arm="other", **_FAILED)], "0 points measured, 2 failed"),
    "endpoint": ([point(argv=[], env={}, **_NO_GPUS, **_NO_SERVER)], "| acme/Demo-1-MXFP8 | c=8 |"),
    "cpu": ([point(gpus=0, **_NO_GPUS) | {"hardware": "cpu"}], "| Output tok/s | Tok/s/user |"),
    "open loop": ([point(request_rate=2.5) | {"concurrency": None}], "| 2.5 req/s |"),
    "trace": ([point(mean_concurrency=3.2) | {"concurrency": None}], "| trace clock |"),
    "file": ([point(workload="chats", osl=None) | {"isl": None}], "### chats · gpu-a"),
    "not a number": ([point(), point(16, median_ttft_ms=float("nan"))], "| c=16 |"),
}
