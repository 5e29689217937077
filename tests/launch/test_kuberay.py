import shlex

import yaml

from sweep.core.files import cache_dir
from sweep.plan.plan import make_plan
from tests.cluster.sweeps import ROOT


def test_the_jobs_sweep_plans_and_fits_its_pods():
    job = yaml.safe_load((ROOT / "launch/kuberay.yaml").read_text())["spec"]
    plan = make_plan(shlex.split(job["entrypoint"])[3:])
    [workers] = job["rayClusterSpec"]["workerGroupSpecs"]
    [worker] = workers["template"]["spec"]["containers"]
    [head] = job["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]

    assert plan.config.cluster.nodes == workers["replicas"] + 1
    assert max(work.server.gpus for work in plan.works) <= worker["resources"]["limits"]["nvidia.com/gpu"]
    assert not any(work.server.runtime.in_container for work in plan.works)
    assert any(plan.results_dir.is_relative_to(mount["mountPath"]) for mount in head["volumeMounts"])


def test_every_pod_keeps_its_weights_on_a_volume_that_outlives_it():
    cluster = yaml.safe_load((ROOT / "launch/kuberay.yaml").read_text())["spec"]["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        [container] = pod["containers"]
        cache = cache_dir({variable["name"]: variable.get("value") for variable in container["env"]})
        [name] = [
            mount["name"] for mount in container["volumeMounts"] if cache.is_relative_to(mount["mountPath"])
        ]
        assert "persistentVolumeClaim" in next(volume for volume in pod["volumes"] if volume["name"] == name)


def test_a_workers_compile_cache_is_named_after_its_node():
    cluster = yaml.safe_load((ROOT / "launch/kuberay.yaml").read_text())["spec"]["rayClusterSpec"]
    [worker] = cluster["workerGroupSpecs"][0]["template"]["spec"]["containers"]
    assert {"name": "SWEEP_NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}} in worker[
        "env"
    ]
