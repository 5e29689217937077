import pytest

from sweep.cluster.hosts import Member, hosts_of, require_room
from sweep.cluster.jobs import job_for
from sweep.errors import UsageError
from sweep.gpus import Gpu
from sweep.serve.node import Machine
from tests.cluster.sweeps import drill


def member(card="NVIDIA B200", ids="01234567", declared=None, label="", most_files=65536):
    gpus = tuple(Gpu(gpu_id, card, 180) for gpu_id in ids)
    machine = Machine("rack1", gpus, tuple(range(64)), most_files)
    return Member("id", "rack1", "192.0.2.1", machine, len(ids) if declared is None else declared, label)


def refusal(plan, *members):
    hosts = [host for each in members for host in hosts_of(each, plan)]
    with pytest.raises(UsageError) as error:
        require_room([job_for([work], exclusive=False) for work in plan.works], hosts, plan)
    return str(error.value)


@pytest.mark.parametrize(
    ("found", "overrides", "cards"),
    [
        (member("NVIDIA B200"), [], {"b200"}),
        (member("NVIDIA B300 SXM6 AC"), [], {"b300"}),
        (member("NVIDIA GB200"), [], set()),
        (member(ids="", declared=8, label="B300"), [], {"b300"}),
        (member("NVIDIA Graphics Device", label="Graphics-Device"), [], set()),
        (
            member("NVIDIA Graphics Device", label="Graphics-Device"),
            ["+cluster.aliases.Graphics-Device=b300"],
            {"b300"},
        ),
    ],
)
def test_a_card_is_known_by_its_name_its_label_or_an_alias(found, overrides, cards):
    [host] = hosts_of(found, drill("cluster=ray", "hardware=[b200,b300]", *overrides))
    assert (host.node.cards, host.node.gpus) == (cards, 8)


def test_a_slot_has_the_ids_that_the_node_was_given():
    [host] = hosts_of(member(ids="4567"), drill("cluster=ray"))
    assert host.slot(range(2, 4), 2).gpu_ids == ("6", "7")


def test_an_exclusive_slot_has_every_cpu_but_only_its_servers_gpus():
    [host] = hosts_of(member(), drill("cluster=ray"))
    slot = host.slot(range(8), 4)
    assert (slot.gpu_ids, len(slot.server_cpus + slot.load_cpus)) == (tuple("0123"), 64)


@pytest.mark.parametrize(("cluster", "declared", "gpus"), [("ray", 4, 4), ("ray", 0, 0), ("local", 0, 8)])
def test_on_a_cluster_only_the_gpus_that_ray_declares_are_used(cluster, declared, gpus):
    [host] = hosts_of(member(declared=declared), drill(f"cluster={cluster}"))
    assert host.node.gpus == gpus


def test_a_rehearsal_has_enough_virtual_nodes_for_its_widest_server():
    hosts = hosts_of(member(ids=""), drill("cluster=rehearsal", "hardware=[b200,gb300]", "grid.short.tp=8"))
    assert [(*host.node.cards, host.node.gpus) for host in hosts] == [("b200", 8), ("gb300", 4), ("gb300", 4)]
    assert all(host.virtual for host in hosts)


def test_r9_a_server_that_no_node_fits_is_refused_with_what_was_found():
    message = refusal(drill("cluster=ray"), member(ids="01"), member("NVIDIA H100"))
    assert all(part in message for part in ("4 x b200", "2 x NVIDIA B200", "8 x NVIDIA H100"))


def test_r9_a_server_across_nodes_needs_enough_of_them():
    plan = drill("cluster=ray", "hardware=gb300", "grid.short.tp=8")
    assert "4 x gb300 on each of 2 nodes" in refusal(plan, member("NVIDIA GB300", "0123"))


def test_a_node_that_cannot_open_enough_files_is_refused():
    assert "of 256 on rack1" in refusal(drill("cluster=ray", "concurrency=512"), member(most_files=256))
