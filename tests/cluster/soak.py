"""Kills parts of a real three-node cluster at random while it sweeps servers and deployments. Needs root.

python -m tests.cluster.soak --kills 50 --seed 1
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.cluster.network import Cluster, Network
from tests.cluster.sweeps import STAND_IN, Drill, kill, matching

SPLIT = "+grid.split={prefill:{tp:2},decode:{tp:2},isl:16,osl:16,concurrency:1}"
SWEEP = ("simulate=true", SPLIT, "repeats=8", "osl=60", "concurrency=[1,2,3,4,5,6]")
ACTOR = "ray::ServerActor"


def soak(network, folder, kills, seed):
    """Whenever a sweep ends before the kills do, it is checked and another begins."""
    chance = random.Random(seed)
    victims = (["actor", "server", "driver", "node", "actor", "server"] * kills)[:kills]
    chance.shuffle(victims)
    tally = Counter(victims)
    cluster = Cluster(network)
    cluster.add(2)
    while victims:
        run = cluster.sweep(Drill(folder / f"sweep-{tally['sweeps']}", *SWEEP))
        killed = Counter()
        while victims and run.process.poll() is None:
            time.sleep(chance.uniform(0.5, 3))
            if matching(network.processes(), STAND_IN) and _strike(
                victims[-1], network, cluster, run, chance
            ):
                killed[victims.pop()] += 1
        _check(network, cluster, run, killed)
        tally.update(sweeps=1, points=len(run.results.points))
    cluster.stop()
    network.assert_gone("")
    return tally


def _strike(victim, network, cluster, run, chance):
    if victim == "driver":
        run.process.kill()
        run.process.wait()
        cluster.sweep(run)
    elif victim == "node":
        cluster.kill_node(chance.choice(cluster.workers))
        cluster.add()
    elif found := matching(network.processes(), ACTOR if victim == "actor" else STAND_IN):
        kill([chance.choice(found)])
    else:
        return False
    return True


def _check(network, cluster, run, killed):
    """A killed server is a finding, and fails its rows. Nothing else may."""
    status = run.process.wait(600)
    failed = [row for row in run.history() if row["status"] not in ("ok", "node_lost")]
    deaths = {"server_died", "worker_died", "router_died", "boot_failed"}
    assert {row["status"] for row in failed} <= deaths, run.output
    assert len({row["boot_id"] for row in failed}) <= killed["server"], run.output
    assert status == any(row["status"] != "ok" for row in run.results.points), run.output
    if status:
        cluster.sweep(run, "retry_failed=true").finish()
    run.assert_each_point_once()
    network.assert_gone(STAND_IN, ACTOR, "ray::NodeActor")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"Results and logs are in {folder}.", flush=True)
    with Network() as network:
        tally = soak(network, folder, arguments.kills, arguments.seed)
    print(f"Every point was measured once, and no process is left: {dict(tally)}")
