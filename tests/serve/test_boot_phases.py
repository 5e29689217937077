"""The lines have the forms in the sources of vLLM 0.26 and 0.36, and of SGLang 0.5.23 and 1.0.1."""

from sweep.cluster.recorder import Recorder
from sweep.engines import get_engine
from sweep.serve.boot_phases import BootPhases
from sweep.store.directory import ResultsDirectory
from sweep.store.ledger import Ledger
from sweep.store.results import Results
from tests.serve.booting import Watcher, quickstart

VLLM = """\
(Worker_TP0 pid=31) INFO 12-31 00:58:58 [default_loader.py:581] Loading weights took 40.10 seconds
(Worker_TP0 pid=31) INFO 12-31 00:59:00 [model_runner.py:472] Model loading took 14.96 GiB memory and 42.222202 seconds
(Worker_TP1 pid=32) INFO 12-31 00:59:01 [model_runner.py:305] Model loading took 14.96 GiB and 43.500000 seconds
(Worker_TP0 pid=31) INFO 12-31 00:59:31 [monitor.py:53] torch.compile took 30.12 s in total
Capturing CUDA graphs (FULL): 100%|██| 35/35\r(Worker_TP0 pid=31) INFO 12-31 01:00:03 [model_runner.py:1295] Graph capturing finished in 4 secs, took 0.48 GiB
(Worker_TP1 pid=32) INFO 12-31 01:00:03 [model_runner.py:1295] Graph capturing finished in 4 secs, took 0.48 GiB
(EngineCore pid=30) INFO 12-31 01:00:03 [core.py:433] init engine (profile, create kv cache, warmup model) took 48.32 s (compilation: 30.12 s)
"""  # noqa: E501
SGLANG = """\
[2026-12-31 01:00:17 TP0 PID91] Load weight end. elapsed=20.25 s, type=LlamaForCausalLM, avail mem=63.53 GB, mem usage=14.98 GB.
[2026-12-31 01:00:17 TP1 PID92] Load weight end. elapsed=21.00 s, type=LlamaForCausalLM, avail mem=63.53 GB, mem usage=14.98 GB.
[2026-12-31 01:00:20 TP0 PID91] Load weight end. elapsed=2.25 s, type=LlamaForCausalLMEagle3, avail mem=62.53 GB, mem usage=1.00 GB.
[2026-12-31 01:01:37 TP0 PID91] Capture target decode CUDA graph end. bs=[1, 2, 4], elapsed=78.75 s, mem usage=0.35 GB, avail mem=38.77 GB.
[2026-12-31 01:01:40 TP0 PID91] Capture draft decode CUDA graph end. elapsed=3.00 s, mem usage=0.10 GB, avail mem=38.67 GB.
"""  # noqa: E501


def phases(engine, **logs):
    found = BootPhases(get_engine(engine))
    for part, text in logs.items():
        found.read(text, part)
    return found.columns()


def test_ranks_run_side_by_side_and_a_draft_model_adds_to_its_rank():
    assert phases("vllm", server=VLLM) == {"weights_s": 43.5, "compile_s": 30.12, "graphs_s": 4}
    assert phases("sglang", server=SGLANG) == {"weights_s": 22.5, "graphs_s": 81.75}


def test_the_slowest_worker_stands_for_a_deployment_and_a_silent_log_gives_nothing():
    prefill = "[2026-12-31 01:00:17] Load weight end. elapsed=50.00 s, type=LlamaForCausalLM\n"
    assert phases("sglang", prefill1=prefill, decode1=SGLANG) == phases("sglang", server=SGLANG)
    assert phases("vllm", server="INFO Application startup complete.\n") == {}


def test_a_boots_row_has_its_phases(tmp_path):
    plan = quickstart(tmp_path)
    with ResultsDirectory(plan.results_dir) as directory:
        ledger = Ledger(plan, directory)
        with Recorder(plan.works[0], {}, ledger, Watcher()) as recorder:
            for line in SGLANG.splitlines(keepends=True):
                recorder.log(line, "")
        ledger.publish(now=True)
    [boot] = Results.open(tmp_path).boots
    assert (boot["weights_s"], boot["compile_s"], boot["graphs_s"]) == (22.5, None, 81.75)
