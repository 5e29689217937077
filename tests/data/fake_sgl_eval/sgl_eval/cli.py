"""Stands in for sgl-eval 0.1.3 with --from-dataset. The same tests run on the real one, marked `slow`."""

import argparse
import json
import re
import sys
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from sgl_eval.registry import get


def main(argv):
    parser = argparse.ArgumentParser(prog="sgl-eval")
    for name in ("cmd", "name", "--base-url", "--model", "--api-key", "--out-dir", "--from-dataset"):
        parser.add_argument(name)
    for name in ("--num-threads", "--num-examples", "--n-repeats", "--max-tokens"):
        parser.add_argument(name, type=int)
    args = parser.parse_args(argv)
    get(args.name)
    folder = Path(args.out_dir, f"sgl_eval_{args.name}_20260101-000000")
    folder.mkdir()
    print(f"Run directory: {folder}")
    rows = list(map(json.loads, Path(args.from_dataset).read_text().splitlines()))[: args.num_examples]
    marks, repeats = [], args.n_repeats or 16
    for repeat in range(repeats):
        predictions = [predict(number, row, args) for number, row in enumerate(rows)]
        marks += [each["symbolic_correct"] for each in predictions]
        lines = (json.dumps(each) + "\n" for each in reversed(predictions))
        (folder / f"output-rs{repeat}.jsonl").write_text("".join(lines))
    score = sum(marks) / len(marks)
    print(f"== {args.name} ==\n* {f'pass@1[avg-of-{repeats}]' if repeats > 1 else 'score'}  =  {score:.2%}")
    (folder / "metrics.json").write_text(json.dumps({"n_repeats": repeats, "aggregate": {"score": score}}))
    return 0


def predict(number, row, args):
    url, messages = urlsplit(args.base_url), [{"role": "user", "content": row["problem"]}]
    body = json.dumps({"model": args.model, "messages": messages, "max_tokens": args.max_tokens})
    connection = HTTPConnection(url.netloc)
    connection.request(
        "POST", f"{url.path}/chat/completions", body, {"Authorization": f"Bearer {args.api_key}"}
    )
    response = connection.getresponse()
    text, finish_reason, reply = "", "error", json.loads(response.read())
    if response.status == 200:
        choice = reply["choices"][0]
        text, finish_reason = choice["message"]["content"] or "", choice["finish_reason"]
    else:
        print(f"BadRequestError, returning empty sample: Error code: 400 - {reply}", file=sys.stderr)
    boxed = re.search(r"\\boxed\{(\d+)\}", text)
    return row | {
        "id": f"custom-{number}",
        "generation": text,
        "finish_reason": finish_reason,
        "predicted_answer": boxed and boxed[1],
        "symbolic_correct": bool(boxed) and boxed[1] == row["expected_answer"],
    }
