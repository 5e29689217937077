"""Whatever is wrong, the command exits 2 with a short message that names the cause."""

import pytest

MTP, PLAIN, GRAPH = "+exp=minimax_m3_mtp", "+exp=minimax_m3", "+exp=minimax_m3_prefill_graph"
NGRAM = '+server.args.speculative-config={"method":"ngram","num_speculative_tokens":3}'


def assert_refused(outcome, *phrases):
    status, out, err = outcome
    assert (status, out) == (2, "")
    assert len(err) < 700
    for phrase in phrases:
        assert phrase in err


@pytest.mark.parametrize(
    ("overrides", "phrases"),
    [
        (["+exp=minimax_m3_marlin", "+server.args.moe_backend=marlin"], ["Marlin", "bf16", "from server"]),
        ([GRAPH, "+server.args.cuda-graph-backend-prefill=tc_piecewise"], ["tc_piecewise"]),
        ([GRAPH, "hardware=h200"], ["nvfp4", "Blackwell"]),
        ([MTP, "model=minimax_m3"], ["854 GB", "4 GPUs of 180 GB"]),
        ([MTP, "+server.args.max-model-len=2k"], ["context (2000 tokens)", "2048"]),
        ([PLAIN, NGRAM], ["raw random prompts", "load.chat_template=true"]),
        ([MTP, "+server.args.tensor-parallel-size=2"], ["the layout sets"]),
        ([MTP, "+server.args.port=1"], ["--port"]),
        ([MTP, "+server.args.speculative-config={oops"], ["not valid JSON"]),
        ([MTP, "grid.tp8.ep=2"], ["grid.tp8", "ep must be 1 or 8"]),
        ([MTP, "runtime=host", "+arms.new.image=mine:1"], ["arms.new.image", "runtime=container"]),
        ([PLAIN, "server.acceptance_length=2"], ["needs speculative decoding"]),
        ([GRAPH, "engine=[sglang,vllm]"], ["engine=vllm has no rows"]),
        (["+exp=minimax_m3_mpt"], ["'minimax_m3_mtp'"]),
        ([MTP, "hardware=b20"], ["'b20'", "Did you mean 'b200'"]),
        ([MTP, "hardware=[b200,b30]"], ["'b30'", "Did you mean 'b300'"]),
        ([MTP, "concurency=4"], ["'concurency'", "'concurrency'"]),
        ([MTP, "+server.arg.x=1"], ["'server.arg'", "'args'"]),
        ([MTP, "seed=1"], ["'load.seed'"]),
        ([MTP, "timeouts.boot=1"], ["'boot_s'"]),
        ([MTP, "grid.tp9.concurrency=1"], ["grid.tp9"]),
        ([MTP, "eval.eos.concurrency=1"], ["add eval=eos"]),
        ([MTP, "concurrency=0"], ["concurrency", "greater than 0"]),
        ([MTP, "concurrency=[]"], ["concurrency", "empty"]),
        ([MTP, "concurrency=1,8"], ["[1,8]"]),
        ([MTP, "concurrency=true"], ["concurrency"]),
        ([MTP, "concurrency=[1,", "8]"], ["no spaces"]),
        ([MTP, "repeats=1.5"], ["repeats", "whole number"]),
        ([MTP, "search=maybe"], ["search: should be true or false"]),
        ([MTP, "cache_dir=${oc.env:NOT_SET_HERE}"], ["NOT_SET_HERE, which is not set"]),
        ([MTP, "hardware=b200,b300"], ["hardware=[b200,b300]"]),
        ([GRAPH, "engine=vllm"], ["No row", "engine=vllm"]),
        ([GRAPH, "arms.breakble=null"], ["'breakable'"]),
        ([GRAPH, "eval.canary.questions=0"], ["eval.canary.questions"]),
        ([MTP, "url=http://127.0.0.1:1"], ["+exp=endpoint"]),
        ([MTP, "workload=prompts", "load.file=~nobody-here/x"], ["~nobody-here/x"]),
        ([MTP, "search=true", "limits.p99_ttft_ms=1", "concurrency=1..64", "num_requests=9"], ["up to 9"]),
        ([MTP, "+only.tp=3"], ["only.tp=3", "4, 8"]),
        ([MTP, "+only.concurency=1"], ["'concurrency'"]),
        ([MTP, "limits.p99_ttft=1"], ["'p99_ttft_ms'"]),
        ([MTP, "search=true"], ["needs limits"]),
        ([MTP, "repeats=1000000000"], ["100,000"]),
        ([MTP, "workload=prompts"], ["load.file"]),
        ([MTP, "loadgen=sglang"], ["runtime"]),
        ([MTP, "--multirun"], ["lists"]),
        ([MTP, "--config-dir", "/no/such/folder"], ["/no/such/folder"]),
        (["+exp=endpoint"], ["url=http://HOST:PORT"]),
        (["+exp=endpoint", "url=localhost:8000"], ["url", "http://HOST:PORT"]),
        (["+exp=endpoint", "url=http://localhost:port"], ["url", "http://HOST:PORT"]),
        (["+exp=endpoint", "url=http://localhost:1:2"], ["url", "http://HOST:PORT"]),
        ([], ["+exp=NAME", "quickstart"]),
    ],
)
def test_a_wrong_command_line_is_refused_with_its_cause(cli, overrides, phrases):
    assert_refused(cli("plan", *overrides), *phrases)


def test_the_user_may_insist_on_speculation_with_raw_random_prompts(cli):
    assert cli("plan", PLAIN, NGRAM, "load.allow_raw_speculation=true")[0] == 0


def test_a_rule_can_be_turned_off_as_its_message_says(cli):
    overrides = (GRAPH, "hardware=h200")
    assert "add rules.nvfp4_off_blackwell=null" in cli("plan", *overrides)[2]
    assert cli("plan", *overrides, "rules.nvfp4_off_blackwell=null")[0] == 0


def test_a_filter_can_leave_out_the_rows_that_are_refused(cli):
    assert cli("plan", MTP, "model=minimax_m3", "+only.tp=8")[0] == 0


def test_a_rule_holds_whatever_the_case_of_a_precision(cli, conf):
    folder = conf(model__loud="checkpoint: a/b\nprecision: BF16\n")
    marlin = ("model=loud", "engine=vllm", "+server.args.moe-backend=marlin")
    assert_refused(cli("plan", "+exp=quickstart", "--config-dir", folder, *marlin), "Marlin")


def test_a_file_that_builds_on_itself_is_refused(cli, conf):
    assert_refused(cli("plan", "+exp=loop", "--config-dir", conf(exp__loop="defaults: loop\n")), "itself")


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        (b'{"timestamp": 1, "input_length": 512, "output_length": 1, "hash_ids": [1, 2]}', "too many"),
        (b'{"timestamp": 1, "note": "caf\xe9"}', "UTF-8"),
        (b'{"timestamp": 1, "input_length": 5}', "output_length"),
    ],
)
def test_a_bad_line_of_a_trace_is_named(cli, tmp_path, line, phrase):
    (tmp_path / "t.jsonl").write_bytes(b'{"timestamp": 0, "input_length": 9, "output_length": 1}\n' + line)
    outcome = cli("plan", "+exp=quickstart", "workload=trace", f"load.file={tmp_path}/t.jsonl")
    assert_refused(outcome, "t.jsonl, line 2", phrase)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [{"content": "a"}]}', "messages[0] needs a 'role'"),
        ('{"messages": [{"role": "user", "content": 1}]}', "should be text or a list, not a whole number"),
        ('{"prompt": "a", "max_tokens": "many"}', "max_tokens should be a whole number, not text"),
        ('{"prompt": "a", "max_tokens": 0}', "max_tokens should be a whole number >= 1"),
        ('{"prompt": "\\ud83d"}', "half of a Unicode character"),
        ('"a"', "it should be a mapping, not text"),
        ("{oops", "not valid JSON"),
    ],
)
def test_a_bad_line_of_a_prompt_file_is_explained_in_plain_words(cli, tmp_path, line, message):
    (tmp_path / "p.jsonl").write_text('{"prompt": "fine"}\n' + line)
    outcome = cli("plan", "+exp=quickstart", "workload=prompts", f"load.file={tmp_path}/p.jsonl")
    assert_refused(outcome, "p.jsonl, line 2", message)


@pytest.mark.parametrize("override", ["gpu_hour_price.b20=4", "+weights.Nobody/Model=/w"])
def test_a_name_that_matches_nothing_gets_a_warning(cli, override):
    status, _, err = cli("plan", MTP, override)
    assert status == 0 and f"{override.lstrip('+').partition('=')[0]} does nothing" in err


def test_a_misspelt_command_gets_a_suggestion(cli):
    assert_refused(cli("plann", MTP), "Did you mean 'plan'")


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ("grid:\n  a: {concurrency: [1, 2}\n", ["mine.yaml, line 3", "broken YAML"]),
        ("grid:\n\ta: 1\n", ["mine.yaml, line 3"]),
        ("isl: 1\nisl: 2\n", ["mine.yaml, line 3", "'isl' is given twice"]),
        ("gird: {}\n", ["'gird'", "'grid'"]),
        ("grid: {a: {concurency: 1}}\n", ["'grid.a.concurency'", "'concurrency'"]),
        ("recipe: {a: {when: {hardware: b20}}}\n", ["recipe.a.when.hardware", "'b200'"]),
        ("recipe: {a: {when: {generation: blackwel}}}\n", ["'blackwell'"]),
        ("recipe: {a: {when: {arm: new}}}\n", ["no arm 'new'"]),
        ("recipe: {a: {args: {x: $(ils + 1)}}}\n", ["'ils'", "'isl'"]),
        ("recipe: {a: {args: {x: $(1 // 0)}}}\n", ["$(1 // 0)"]),
        ("recipe:\n  a:\n    args:\n      x: ${isl}\n", ["line 5", "$(isl)"]),
        ("recipe:\n  a:\n    args:\n      x: ${nowhere}\n", ["nowhere"]),
        ("recipe: {a: {args: [x]}}\n", ["recipe.a.args"]),
        ("grid: [1]\n", ["grid"]),
        ("recipe: {a: {args: {x: $(gpus)G}}}\n", ["$(gpus) must be a whole value"]),
        ("recipe:\n  a:\n    args:\n      x: ${HOME}/x\n", ["${oc.env:HOME}"]),
        ("# caf\xe9\n".encode("latin-1"), ["mine.yaml", "UTF-8"]),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(cli, conf, text, phrases):
    folder = conf(exp__mine=text if isinstance(text, bytes) else f"defaults: [quickstart]\n{text}")
    assert_refused(cli("plan", "+exp=mine", "--config-dir", folder), *phrases)


def test_a_users_file_that_a_bundled_one_would_hide_is_refused(cli, conf):
    folder = conf(hardware__b200="gpus_per_node: 4\n")
    assert_refused(cli("plan", MTP, "--config-dir", folder), str(folder / "hardware/b200.yaml"), "hidden")


def test_without_the_hardware_a_run_stops_before_it_writes(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert_refused(cli(MTP, f"results_dir={tmp_path}/r"), "8 x b200", "no GPU", "plan", "cluster=rehearsal")
    assert not (tmp_path / "r").exists()
