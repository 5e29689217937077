import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweep.core.errors import UsageError
from sweep.engines.base import Dialect
from sweep.engines.routers import dynamo
from sweep.model.parts import example_wiring, pack, spots_of
from sweep.plan.best_experiment import best_experiment
from sweep.plan.diff import describe_changes, json_lines
from sweep.plan.plan import make_plan
from tests.plan.commands import flags_of

SPLIT = ("prefill.replicas=3", "prefill.tp=2", "decode.replicas=2", "decode.tp=4")


def planned(*row, more=(), engine="vllm"):
    common = ["+exp=quickstart", "hardware=b200", f"engine={engine}", "concurrency=1"]
    return make_plan([*common, *(f"+grid.small.{key}" for key in row), *more])


def server_of(*row, **options):
    [work] = planned(*row, **options).works
    return work.server


def commands(server):
    return {(each.part.name, each.part.rank): each.command(Dialect()) for each in example_wiring(server)}


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("vllm", {"tensor-parallel-size": "2", "pipeline-parallel-size": "2", "data-parallel-size": "2"}),
        ("sglang", {"tp": "2", "pp-size": "2", "dp-size": "2"}),
    ],
)
def test_gpus_are_the_product_of_the_sizes(engine, flags):
    row = server_of("tp=2", "pp=2", "dp=2", "replicas=3", engine=engine).columns()
    assert [row[name] for name in ("gpus", "nodes", "pp", "dp", "replicas")] == [24, 3, 2, 2, 3]
    assert [(worker["role"], worker["gpus"]) for worker in row["workers"]] == [("aggregated", 8)] * 3
    assert flags_of(row["argv"]).items() >= flags.items()
    assert f"{engine}_router.launch_router" in row["router_argv"]


def test_only_prefill_context_parallelism_adds_gpus():
    assert server_of("tp=2", more=["+server.args.pcp=2"]).gpus == 4
    assert server_of("tp=2", more=["+server.args.decode-context-parallel-size=2"]).gpus == 2


def test_one_worker_has_no_router_and_keeps_its_id():
    plain, spelt_out = server_of(), server_of("replicas=1", "pp=1", "dp=1")
    assert (plain.id, plain.router, plain.members) == (spelt_out.id, None, (plain,))


def test_every_shape_is_a_server_and_a_series_of_its_own():
    shapes = [(), ("pp=2",), ("dp=2",), ("replicas=2",), ("replicas=3",), SPLIT, SPLIT[1:]]
    points = [planned(*shape).points[0] for shape in shapes]
    assert len({point.id for point in points}) == len({point.series_id for point in points}) == len(shapes)


def test_settings_reach_only_their_role():
    more = [
        *("+recipe.a.when.role=prefill", "+recipe.a.args.enforce-eager=true"),
        *("+recipe.b.when.role=router", "+recipe.b.args.policy=random"),
        *("+recipe.c.when.tp=4", "+recipe.c.env.WIDE=1", "+server.args.seed=7"),
    ]
    plan = planned(*SPLIT, "decode.args.block-size=128", more=more)
    row = plan.points[0].columns()
    prefill, decode = (flags_of(row["workers"][index]["argv"]) for index in (0, -1))
    assert (prefill.keys() - decode.keys(), decode.keys() - prefill.keys()) == (
        {"enforce-eager"},
        {"block-size"},
    )
    assert prefill["seed"] == decode["seed"] == "7" and "policy" not in decode
    assert ["WIDE" in worker["env"] for worker in row["workers"]] == [False] * 3 + [True] * 2
    assert "random" in row["router_argv"] and "--seed" not in row["router_argv"]
    assert (row["gpus"], row["prefill_gpus"], row["decode_gpus"], row["tp"]) == (14, 6, 8, None)
    assert plan.names.boot(row) == "3P2D TP2/TP4"
    assert not plan.notes


@pytest.mark.parametrize("role", ["prefill", "decode", "router"])
def test_a_change_to_any_role_changes_the_id_and_shows_in_the_diff(role, tmp_path):
    before = planned(*SPLIT)
    after = planned(*SPLIT, more=[f"+server.when.role={role}", "+server.args.seed=7"])
    assert before.points[0].id != after.points[0].id
    (tmp_path / "plan").write_text("\n".join(json_lines(before)))
    changes = [line for line in describe_changes(tmp_path / "plan", after) if "seed" in line]
    assert changes == [f"  + {role} --seed 7"]


def test_no_roles_secret_is_shown():
    plan = planned(*SPLIT, "prefill.env.HF_TOKEN=hf_abcdefghij")
    assert "abcdefghij" not in "".join(json_lines(plan))


def test_axes_try_ratios_and_leave_out_what_cannot_be():
    axes = ["+axes.prefill.replicas=[1,2]", "+axes.decode.ep=[1,3]", "+axes.decode.args.seed=[1.10]"]
    plan = planned("prefill.tp=2", "decode.tp=4", more=axes)
    assert [work.server.gpus for work in plan.works] == [6, 8]
    assert [worker.flags.get("seed") for worker in plan.works[0].server.workers] == [None, "1.10"]
    assert "ep (3) must divide tp (4)" in plan.notes[0]


@pytest.mark.parametrize("router", ["native", "dynamo"])
def test_the_best_ratio_is_written_as_an_experiment(router, conf):
    roles = [
        "+recipe.a.when.role=prefill",
        "+recipe.a.args.seed=1",
        "+recipe.b.when.tp=2",
        "+recipe.b.env.A=1",
    ]
    axes = ["+axes.prefill.replicas=[1,2]", "+axes.args.block-size=[16,32]", "+axes.decode.env.B=[1]"]
    plan = planned(*SPLIT, more=[*roles, *axes, f"router={router}", "tune.boots=3"])
    best = plan.works[-1].server
    [again] = make_plan(["+exp=best"], conf(exp__best=best_experiment(plan, best.recipe_id))).works
    assert again.server.id == best.id


def test_the_router_is_told_of_each_worker_and_of_sglangs_bootstrap_port():
    launched = commands(server_of("prefill.tp=8", "decode.tp=8", engine="sglang"))
    prefill, decode = flags_of(launched["prefill1", 0]), flags_of(launched["decode1", 0])
    assert (prefill["disaggregation-mode"], decode["disaggregation-mode"]) == ("prefill", "decode")
    assert launched["router", 0][-5:] == (
        *("--prefill", f"http://NODE0:{prefill['port']}", prefill["disaggregation-bootstrap-port"]),
        *("--decode", f"http://NODE1:{decode['port']}"),
    )


@pytest.mark.parametrize("router", ["native", "dynamo"])
def test_on_one_node_everything_is_on_loopback_and_no_port_is_shared(router):
    wirings = example_wiring(server_of("prefill.replicas=2", "decode.tp=2", more=[f"router={router}"]))
    assert "NODE" not in json.dumps([(each.command(Dialect()), each.additions.env) for each in wirings])
    assert len({each.additions.env["VLLM_NIXL_SIDE_CHANNEL_PORT"] for each in wirings[:3]}) == 3


def test_experts_span_nodes_with_whole_or_split_dp_ranks():
    whole = flags_of(commands(server_of("tp=2", "dp=8", "ep=16"))["", 1])
    assert (whole["data-parallel-size-local"], whole["data-parallel-start-rank"]) == ("4", "4")
    split = flags_of(commands(server_of("tp=16", "dp=2", "ep=32"))["", 3])
    assert (split["nnodes"], split["node-rank"], split["data-parallel-size"]) == ("4", "3", "2")


def test_behind_dynamo_each_node_of_a_data_parallel_worker_takes_requests():
    def ranks(*row, engine="vllm"):
        *workers, _, _ = example_wiring(server_of(*row, engine=engine, more=["router=dynamo"]))
        return [(each.part.takes_requests, flags_of(each.command(Dialect()))) for each in workers]

    for rank, (takes_requests, flags) in enumerate(ranks("tp=16", "ep=16", "dp_attention=true")):
        assert takes_requests and "data-parallel-hybrid-lb" in flags and "headless" not in flags
        assert (flags["data-parallel-size-local"], flags["data-parallel-start-rank"]) == ("8", str(8 * rank))
        assert flags["data-parallel-address"] == "NODE0"
    first, second = ranks("tp=16")
    assert (first[0], second[0]) == (True, False) and "headless" in second[1]
    assert [takes for takes, _ in ranks("tp=16", "dp_attention=true", engine="sglang")] == [True, False]
    [(_, on_one_node)] = ranks("tp=8", "dp_attention=true")
    assert "data-parallel-hybrid-lb" not in on_one_node


@pytest.mark.parametrize(
    ("more", "host"),
    [
        ([], "127.0.0.1"),
        (["server.packages=ai-dynamo==1.5.1"], None),
        (["server.packages=ai-dynamo==1.6.0.dev20260901", "+rules.tested_router=null"], None),
        (["server.packages=[]"], None),  # the image's own, of any age
    ],
)
def test_only_dynamo_1_6_is_given_an_address_where_older_ones_want_an_interface(more, host):
    *dynamos, _ = example_wiring(server_of(more=["router=dynamo", *more]))
    assert [each.additions.env.get("DYN_TCP_RESPONSE_STREAM_HOST") for each in dynamos] == [host, host]


def test_a_recipe_may_name_the_interface_for_dynamos_replies():
    worker, *_ = example_wiring(
        server_of(more=["router=dynamo", "+server.env.DYN_TCP_RESPONSE_STREAM_HOST=ib0"])
    )
    assert (worker.part.server.env | worker.additions.env)["DYN_TCP_RESPONSE_STREAM_HOST"] == "ib0"


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_version_of_dynamo_stands_for_the_tested_release_of_its_series(engine):
    assert dynamo.tested_packages("1.3.0.dev20260710", engine)[0] == "ai-dynamo==1.3.1"
    assert dynamo.tested_packages("0.9.1", engine) is dynamo.tested_packages("8f3c21d", engine) is None
    shipped = server_of(engine=engine, more=["router=dynamo"]).runtime.packages
    assert list(shipped) == dynamo.tested_packages(dynamo.TESTED_RELEASES[-1], engine)


@pytest.mark.parametrize(
    ("spread", "nodes"),
    [("false", [0, 0, 1, 0]), ("by_role", [1, 1, 1, 0]), ("true", [1, 2, 3, 0])],
)
def test_workers_are_spread_one_to_a_node_or_by_role(spread, nodes):
    row = ("prefill.replicas=3", "prefill.tp=2", "decode.tp=4", f"spread_workers={spread}")
    server = server_of(*row)
    assert [spot.node for [spot] in spots_of(server)] == nodes and server.nodes == max(nodes) + 1


def test_spreading_makes_another_server_only_if_it_moves_a_worker():
    assert server_of(*SPLIT, "spread_workers=true").id != server_of(*SPLIT).id
    whole_nodes = ("prefill.tp=8", "decode.tp=8")
    assert server_of(*whole_nodes, "spread_workers=true").columns() == server_of(*whole_nodes).columns()


def test_a_router_has_an_environment_of_its_own_beside_containers():
    more = ["runtime=docker", "server.image=vllm/vllm-openai:1"]
    assert [each.runtime.kind for each in server_of("replicas=2", more=more).members][1:] == [
        "docker",
        "venv",
    ]
    worker, frontend, etcd = server_of(more=[*more, "router=dynamo"]).members
    assert (frontend.runtime, etcd.runtime.kind) == (worker.runtime, "host")


@pytest.mark.parametrize(
    ("row", "more", "message"),
    [
        (["tp=2", "dp=2", "dp_attention=true"], [], "dp must be 1"),
        (["prefill.tp=2"], [], "both prefill and decode"),
        ([*SPLIT, "tp=2"], [], "tp belongs inside"),
        (["tp=4", "pp=3"], [], "multiple of a node's 8 GPUs"),
        (["tp=8", "replicas=1000"], [], "the limit is 1,024"),
        (["tp=8", "dp=2"], ["engine=sglang"], "cannot span nodes"),
        (["replicas=2"], ["engine=sglang", "prompt_format=ids"], "refuses prompts that are token ids"),
        (SPLIT, ["+server.env.VLLM_NIXL_SIDE_CHANNEL_PORT=5600"], "set for you at launch"),
        (SPLIT, ["engine=sglang", "+server.args.disaggregation-mode=decode"], "the layout sets"),
        (SPLIT, ["+server.when.role=router", "+server.args.disable-retries=null"], "must not retry"),
        ([*SPLIT, "decode.args.served-model-name=other"], [], "the same served-model-name"),
        ([], ["+axes.prefill.replicas=[2]"], "no row has prefill and decode"),
        (SPLIT, ["+axes.replicas=[2]"], "axes.prefill.replicas"),
        ([], ["router=dinamo"], "dynamo"),
        ([], ["router=dynamo", "server.packages=ai-dynamo==0.9.1"], "0.9.1 is not one of the tested"),
        ([], ["router=dynamo", "server.packages=ai-dynamo==1.3.0.dev20260710"], "rules.tested_router=null"),
        ([], ["router=dynamo", "runtime=venv", "server.requirements=vllm==0.36.0"], "Pin vLLM 0.31.0"),
        ([], ["router=dynamo", "runtime=docker", "server.image=vllm/vllm-openai:v0.36.0"], "not start on"),
    ],
)
def test_what_cannot_work_is_refused(row, more, message):
    with pytest.raises(UsageError, match=message):
        planned(*row, more=more)


@given(st.lists(st.sampled_from([1, 2, 3, 4, 8, 16]), min_size=1, max_size=12))
def test_workers_get_aligned_gpus_of_their_own_on_few_nodes(sizes):
    spots = pack(sizes, 8, groups=[None] * len(sizes))
    taken = [(spot.node, gpu) for ranks in spots for spot in ranks for gpu in spot.gpus]
    assert [sum(len(spot.gpus) for spot in ranks) for ranks in spots] == sizes
    assert len(set(taken)) == len(taken)
    assert all(spot.gpus.start % (len(spot.gpus) + (len(spot.gpus) == 3)) == 0 for r in spots for spot in r)
    if 3 not in sizes:
        assert len({node for node, _ in taken}) == -(-sum(sizes) // 8)
