from sweep.plan.plan import make_plan
from tests.plan.commands import first

QUICK = ("+exp=quickstart", "hardware=cpu")


def test_a_filter_keeps_the_evals_of_the_servers_that_it_keeps():
    whole, narrowed = (make_plan([*QUICK, "eval=eos", *only]) for only in ([], ["+only.concurrency=1"]))
    assert [check.id for check in narrowed.evals] == [check.id for check in whole.evals] != []


def test_an_evals_data_counts_by_its_content(tmp_path):
    def check_id(name, content):
        (tmp_path / name).mkdir()
        (tmp_path / name / "test.jsonl").write_bytes(content.encode())
        return (
            make_plan([*QUICK, "eval=gsm8k_sglang", f"eval.gsm8k_sglang.data={tmp_path / name}"]).evals[0].id
        )

    assert check_id("a", "{}\n{}\n") == check_id("b", "\ufeff{}\r\n\r\n{}") != check_id("c", "{}\n")


def test_null_drops_an_arm():
    assert make_plan(["+exp=minimax_m3_prefill_graph", "arms.breakable=null"]).arms == ["baseline"]


def test_pythons_booleans_are_booleans():
    flags = first(*QUICK, "engine=vllm", "+server.args.a=True", "+server.args.b=False")["flags"]
    assert (flags["a"], flags["no-b"]) == (True, True)


def test_an_endpoint_takes_a_gpu_type_and_its_clients_requirements():
    row = first("+exp=endpoint", "url=http://127.0.0.1:1", "hardware=h200", "loadgen=sglang", "runtime=venv")
    assert (row["hardware"], row["requirements"][0][:8]) == ("h200", "sglang==")
