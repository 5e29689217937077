import pytest

from sweep.cluster.nodes import nodes_of, require_room, slot_on
from sweep.core.errors import UsageError
from sweep.node.facts import NodeFacts
from sweep.node.gpus import Gpu
from tests.cluster.sweeps import drill


def facts(gpu_type="NVIDIA B200", ids="01234567", declared=None, label="", max_files=65536):
    gpus = tuple(Gpu(gpu_id, gpu_type, 180) for gpu_id in ids)
    declared = len(ids) if declared is None else declared
    return NodeFacts("id", "rack1", "192.0.2.1", declared, label, gpus, tuple(range(64)), max_files)


def refusal(plan, *factss):
    nodes = [node for each in factss for node in nodes_of(each, plan)]
    with pytest.raises(UsageError) as error:
        require_room(nodes, plan)
    return str(error.value)


@pytest.mark.parametrize(
    ("found", "overrides", "gpu_types"),
    [
        (facts("NVIDIA B200"), [], {"b200"}),
        (facts("NVIDIA B300 SXM6 AC"), [], {"b300"}),
        (facts("NVIDIA GB200"), [], set()),
        (facts(ids="", declared=8, label="B300"), [], {"b300"}),
        (facts("NVIDIA Graphics Device", label="Graphics-Device"), [], set()),
        (
            facts("NVIDIA Graphics Device", label="Graphics-Device"),
            ["+cluster.aliases.Graphics-Device=b300"],
            {"b300"},
        ),
    ],
)
def test_a_gpu_type_is_known_by_its_name_its_label_or_an_alias(found, overrides, gpu_types):
    [node] = nodes_of(found, drill("cluster=ray", "hardware=[b200,b300]", *overrides))
    assert (node.gpu_types, node.gpus) == (gpu_types, 8)


def test_a_slot_has_the_ids_that_the_node_was_given():
    [node] = nodes_of(facts(ids="4567"), drill("cluster=ray"))
    assert slot_on(node, range(2, 4), 2).gpu_ids == ("6", "7")


def test_an_exclusive_slot_has_every_cpu_but_only_its_servers_gpus():
    [node] = nodes_of(facts(), drill("cluster=ray"))
    slot = slot_on(node, range(8), 4)
    assert (slot.gpu_ids, len(slot.server_cpus + slot.load_cpus)) == (tuple("0123"), 64)


@pytest.mark.parametrize(("cluster", "declared", "gpus"), [("ray", 4, 4), ("ray", 0, 0), ("local", 0, 8)])
def test_on_a_cluster_only_the_gpus_that_ray_declares_are_used(cluster, declared, gpus):
    [node] = nodes_of(facts(declared=declared), drill(f"cluster={cluster}"))
    assert node.gpus == gpus


def test_a_rehearsal_has_enough_virtual_nodes_for_its_widest_server():
    nodes = nodes_of(facts(ids=""), drill("cluster=rehearsal", "hardware=[b200,gb300]", "grid.short.tp=8"))
    assert [(*node.gpu_types, node.gpus) for node in nodes] == [("b200", 8), ("gb300", 4), ("gb300", 4)]
    assert all(node.virtual for node in nodes)


def test_a_server_that_no_node_fits_is_refused_with_what_was_found():
    message = refusal(drill("cluster=ray"), facts(ids="01"), facts("NVIDIA H100"))
    assert all(part in message for part in ("4 x b200", "2 x NVIDIA B200", "8 x NVIDIA H100"))


def test_a_server_across_nodes_needs_enough_of_them():
    plan = drill("cluster=ray", "hardware=gb300", "grid.short.tp=8")
    assert "4 x gb300 on each of 2 nodes" in refusal(plan, facts("NVIDIA GB300", "0123"))


def test_a_node_that_cannot_open_enough_files_is_refused():
    assert "of 256 on rack1" in refusal(drill("cluster=ray", "concurrency=512"), facts(max_files=256))
