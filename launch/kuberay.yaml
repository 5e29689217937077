# Runs a sweep as a RayJob (KubeRay 1.6 or later): kubectl create -f launch/kuberay.yaml
#
# A pod cannot start containers, so IMAGE holds the runner and the engine, and the sweep uses runtime=host.
# KubeRay submits the job through Ray's dashboard, so IMAGE also needs `pip install "ray[default]"`, and both
# `python` and `ray` on its PATH.
#
# Results go to the volume claim `sweep-results`. Creating the job again resumes. Weights and compile caches go
# to the claim `sweep-cache`, which every pod mounts, so it must be ReadWriteMany. For a gated model:
#
#   kubectl create secret generic sweep-hub --from-file=token="$HOME/.cache/huggingface/token"
apiVersion: ray.io/v1
kind: RayJob
metadata:
  generateName: sweep-
spec:
  # cluster.wait_s leaves a worker's replacement the time to pull IMAGE.
  entrypoint: >-
    python -m sweep +exp=minimax_m3_mtp hardware=b200 runtime=host
    cluster=ray cluster.nodes=3 +cluster.wait_s=900 results_dir=/results/minimax_m3_mtp
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0" # the one in IMAGE
    authOptions:
      mode: token # the operator makes a Secret for this job's cluster alone
    headGroupSpec:
      rayStartParams: {num-gpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: &image IMAGE
              env: &env
                - {name: SWEEP_CACHE_DIR, value: /cache}
                - name: SWEEP_NODE_NAME # the next job's pod on this node reuses its compile caches
                  valueFrom:
                    fieldRef: {fieldPath: spec.nodeName}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: sweep-hub, key: token, optional: true}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_USAGE_STATS_REPORT_URL, value: ""}
                # It would count an engine's memory, and kill the runner's actor for it.
                - {name: RAY_memory_monitor_refresh_ms, value: "0"}
                # Engines and the load generator would inherit the nice value of Ray's workers, 15.
                - {name: RAY_worker_niceness, value: "0"}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: results, mountPath: /results}
                - {name: cache, mountPath: /cache}
                # Without this file in its HOME, the head asks cloud metadata servers where it is.
                - {name: bootstrap, mountPath: /root/ray_bootstrap_config.yaml, subPath: config}
          volumes:
            - name: results
              persistentVolumeClaim: {claimName: sweep-results}
            - &cache
              name: cache
              persistentVolumeClaim: {claimName: sweep-cache}
            - name: bootstrap
              downwardAPI:
                items:
                  - path: config
                    fieldRef: {fieldPath: "metadata.annotations['ray-bootstrap-config']"}
        metadata:
          annotations:
            ray-bootstrap-config: "provider: {type: local}"
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {num-cpus: "4"} # Ray starts an idle worker for each; engines get all of the pod's
        template:
          spec:
            containers:
              - name: worker
                image: *image
                env: *env
                resources:
                  # KV offload counts towards this memory. minimax_m3_agentic needs nearly all of a 3 TB node.
                  limits: {nvidia.com/gpu: 8, cpu: "96", memory: 1000Gi}
                volumeMounts:
                  - {name: shared-memory, mountPath: /dev/shm}
                  - {name: cache, mountPath: /cache}
            volumes:
              - *cache
              - name: shared-memory
                emptyDir: {medium: Memory}
