#!/bin/bash
# Runs a sweep on the nodes of a Slurm job, and exits with its status. Submitting it again resumes.
#
#   sbatch --nodes=2 --gpus-per-node=8 --time=8:00:00 launch/slurm.sbatch +exp=minimax_m3_mtp hardware=b200
#
# With `check` or `serve` before the overrides, it runs that command on the nodes instead.
# SWEEP_PYTHON names the Python that has the runner, at the same path on every node.
#
# With --no-kill, the job outlives a node that fails. With --propagate=NONE, it has the compute nodes' own limits
# on open files and locked memory, which RDMA needs, in place of the login node's.
#
#SBATCH --job-name=sweep
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --no-kill
#SBATCH --propagate=NONE
#SBATCH --signal=B:TERM@90
#SBATCH --open-mode=append
set -euo pipefail
python=${SWEEP_PYTHON:-python3}

RAY_AUTH_TOKEN=$("$python" -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token

# The workers follow the head.
exec 3< <(exec "$python" -m sweep.cluster.node)
head=$!
trap 'kill "$head" 2>/dev/null || true; wait' EXIT
trap 'exit 143' TERM
read -r address <&3

workers=$((SLURM_JOB_NUM_NODES - 1))
if ((workers)); then
    # Whatever the site's defaults, the loss of one node does not end the others.
    srun --nodes="$workers" --ntasks="$workers" --exclude="$SLURMD_NODENAME" --export=ALL --cpu-bind=none \
        --no-kill --kill-on-bad-exit=0 --wait=0 "$python" -m sweep.cluster.node --join "$address" >/dev/null &
fi

command=()
if [[ ${1:-} == check || ${1:-} == serve ]]; then
    command=("$1")
    shift
fi
"$python" -m sweep "${command[@]}" cluster=ray cluster.address="$address" cluster.nodes="$SLURM_JOB_NUM_NODES" "$@" &
sweep=$!
trap 'kill "$sweep" 2>/dev/null || true' TERM INT
# A signal ends `wait` early, while the sweep is still saving.
while kill -0 "$sweep" 2>/dev/null; do wait "$sweep" || true; done
wait "$sweep"
