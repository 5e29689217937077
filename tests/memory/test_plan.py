import json
import shutil

import pytest

from sweep.core.errors import UsageError
from sweep.plan.plan import make_plan
from tests.memory.checkpoints import LLAMA_8B, QWEN_235B, public_checkpoints, write_checkpoint

EXPERIMENT = """
model: own
hardware: h200
engine: vllm
workload: fixed
grid:
  one: {tp: 1, isl: 3000, osl: 1000, concurrency: [8, 1024]}
"""


@pytest.fixture
def own(conf, tmp_path):
    """Writes an experiment for a checkpoint with this config, and returns the arguments that plan it."""

    def write(config, weights_gb=None):
        folder = write_checkpoint(tmp_path / "own", config, weights_gb)
        files = conf(exp__own=EXPERIMENT, model__own=f"{{checkpoint: {folder}, precision: bf16}}")
        return ["plan", "--config-dir", files, "+exp=own"]

    return write


def test_a_plan_shows_the_capacity_and_marks_the_loads_beyond_it(own, cli):
    status, out, err = cli(*own(LLAMA_8B), "+server.args.kv-cache-memory-bytes=5G")
    assert (status, err) == (0, "")
    assert "c=8, c=1024*  (* beyond the KV cache, which holds 10)" in out
    assert "KV cache: about 41,000 tokens" in out
    line = json.loads(
        cli(*own(LLAMA_8B), "+server.args.kv-cache-memory-bytes=5G", "--json")[1].splitlines()[0]
    )
    assert (line["kv_bytes_per_token"], line["predicted_kv_tokens"]) == (131_072, 40_960)


def test_the_caches_of_the_workers_that_decode_are_added_up(own, cli):
    split = ["grid.one.tp=null", "+grid.one.prefill.tp=1", "+grid.one.decode.replicas=2", "+router=native"]
    out = cli(*own(LLAMA_8B), *split, "+server.args.kv-cache-memory-bytes=5G")[1]
    assert "which holds 20)" in out and "KV cache of each prefill worker" in out


def test_a_refusal_names_its_rule_and_axes_leave_out_what_cannot_boot(own, cli):
    arguments = own(QWEN_235B, weights_gb=236)
    status, _, err = cli(*arguments, "grid.one.tp=3")
    assert status == 2 and "64 attention heads" in err and "+rules.model_fits=null" in err
    assert cli(*arguments, "grid.one.tp=3", "+rules.model_fits=null")[0] == 0
    status, out, err = cli(*arguments, "grid.one.tp=2", "+axes.args.gpu-memory-utilization=[0.7,0.9]")
    assert status == 0 and "on 1 server" in out and "the weights (236 GB) do not fit" in err


def test_an_unknown_architecture_plans_and_is_called_unknown(own, cli):
    arguments = own(LLAMA_8B | {"model_type": "llama9"})
    status, out, _ = cli(*arguments)
    assert status == 0 and "is unknown, because its architecture (llama9)" in out and "*" not in out
    line = json.loads(cli(*arguments, "--json")[1].splitlines()[0])
    assert (line["kv_bytes_per_token"], line["predicted_kv_tokens"]) == (None, None)


@pytest.mark.slow
def test_every_public_config_plans_or_is_refused_or_unknown(conf, tmp_path):
    outcomes = {}
    for name, folder in public_checkpoints(tmp_path / "public").items():
        shutil.rmtree(tmp_path / "conf", ignore_errors=True)
        files = conf(exp__own=EXPERIMENT, model__own=f"{{checkpoint: {folder}, precision: bf16}}")
        settings = [
            "hardware=b300",
            "engine=[vllm,sglang]",
            "grid.one.tp=8",
            "+rules.precision_as_named=null",
        ]
        try:
            fits = [work.server.fit for work in make_plan(["+exp=own", *settings], files).works]
        except UsageError as error:
            assert "do not fit" in str(error)
            outcomes[name] = "refused"
            continue
        assert all(fit.kv_tokens or (fit.unknown and not fit.shape) for fit in fits)
        outcomes[name] = "predicted" if fits[0].kv_tokens else "unknown"
    print({kind: list(outcomes.values()).count(kind) for kind in set(outcomes.values())})
    assert list(outcomes.values()).count("predicted") > 0.85 * len(outcomes)
