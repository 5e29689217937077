"""`gsm8k_inferencex` against real lm-eval, run as InferenceX's `run_lm_eval` runs it.

SWEEP_INFERENCEX is a checkout of InferenceX at commit 843c6254. SWEEP_LM_EVAL is the Python of an environment
with `lm-eval[api]` at the commit that it pins, b315ef3b, and with torch and transformers.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from sweep.evals.client import EvalClient
from sweep.evals.gsm8k import Gsm8k

pytestmark = [pytest.mark.engines, pytest.mark.slow]
QUESTIONS, CONCURRENCY, CONTEXT = 20, 4, 8192 + 1024 + 256


def given(name):
    if name not in os.environ:
        pytest.skip(f"needs third-party code: set {name}")
    return Path(os.environ[name])


def reply(request):
    return 200, {"choices": [{"index": 0, "message": {"content": "#### 18"}, "finish_reason": "stop"}]}


def run_lm_eval(server, folder):
    """Their task and their patch of lm-eval are used as they are, except that the data come from files."""
    evals = given("SWEEP_INFERENCEX") / "utils/evals"
    files = {split: str(folder / f"{split}.jsonl") for split in ("train", "test")}
    local = {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": files}}
    (folder / "gsm8k.yaml").write_text(
        yaml.safe_dump(yaml.safe_load((evals / "gsm8k.yaml").read_text()) | local)
    )
    shutil.copy(evals / "patches/lm_eval_sitecustomize.py", folder / "sitecustomize.py")
    model = (
        f"model=model,base_url={server.url}/v1/chat/completions,api_key=EMPTY,eos_string=</s>,max_retries=5,"
        f"num_concurrent={CONCURRENCY},timeout=1800,tokenized_requests=False,max_length={CONTEXT}"
    )
    command = [
        *(given("SWEEP_LM_EVAL"), "-m", "lm_eval", "--model", "local-chat-completions"),
        *("--apply_chat_template", "--tasks", folder / "gsm8k.yaml", "--output_path", folder / "out"),
        *("--log_samples", "--model_args", model, "--limit", str(QUESTIONS)),
        *("--gen_kwargs", f"max_tokens={CONTEXT - 4096},temperature=0,top_p=1"),
    ]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder / "hub")}
    subprocess.run(command, env=os.environ | offline | {"PYTHONPATH": str(folder)}, cwd=folder, check=True)
    [results] = (folder / "out").rglob("results_*.json")
    return json.loads(results.read_text())["results"]["gsm8k"]


def bodies(server):
    return sorted(server.requests, key=lambda request: request["messages"][-1]["content"])


def test_the_requests_are_those_of_lm_eval(serve, reference, tmp_path):
    shutil.copy(reference / "test.jsonl", tmp_path)
    shutil.copy(
        min(reference.glob("train*.jsonl")), tmp_path / "train.jsonl"
    )  # the whole split, or its start
    theirs, ours = serve(reply), serve(reply)
    scores = run_lm_eval(theirs, tmp_path)
    settings = {"data": str(tmp_path), "questions": QUESTIONS, "concurrency": CONCURRENCY}
    eval = Gsm8k(name="gsm8k_inferencex", protocol="inferencex", **settings)
    columns = eval.grade(eval.prepare(), EvalClient(ours.target, CONTEXT, 30)).columns
    assert len(theirs.requests) == QUESTIONS
    assert (ours.routes, bodies(ours)) == (theirs.routes, bodies(theirs))
    assert columns["score"] == scores["exact_match,strict-match"] > 0
    assert columns["flexible_score"] == scores["exact_match,flexible-extract"]
