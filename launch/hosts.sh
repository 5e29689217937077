#!/bin/bash
# Runs a sweep on machines that have no scheduler.
#
#   launch/hosts.sh head NODES +exp=NAME [overrides]   runs the sweep, and exits with its status
#   launch/hosts.sh worker HOST:PORT <TOKEN_FILE       on each other machine; the head prints this line
#
# SWEEP_PYTHON names the Python that has the runner.
set -euo pipefail
python=${SWEEP_PYTHON:-python3}
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token

run_worker() {
    read -rs RAY_AUTH_TOKEN
    exec "$python" -m sweep.cluster.node --join "$@"
}

# ssh brings along neither our settings nor an activated environment, so the command names them.
worker_command() {
    local name word words=(env "SWEEP_PYTHON=$("$python" -c 'import sys; print(sys.executable)')")
    for name in SWEEP_CACHE_DIR SWEEP_INTERFACE RAY_TMPDIR HF_HOME HF_HUB_CACHE; do
        [[ -z ${!name:-} ]] || words+=("$name=${!name}")
    done
    # Each word is quoted twice: for the shell here, and for the one that ssh starts.
    for word in "${words[@]}" "$(realpath "$0")"; do printf '%q\n' "$(printf %q "$word")"; done | paste -sd ' '
}

run_head() {
    nodes=$1
    shift
    RAY_AUTH_TOKEN=$("$python" -c 'import secrets; print(secrets.token_hex(32))')
    token_file=$(mktemp) # for its owner alone
    echo "$RAY_AUTH_TOKEN" >"$token_file"

    # Signals reach only this script, which stops the sweep before its cluster. The workers follow the head.
    exec 3< <(exec setsid "$python" -m sweep.cluster.node)
    head=$!
    trap 'rm -f "$token_file"; kill "$head" 2>/dev/null || true; wait' EXIT
    read -r address <&3
    echo "Add each worker with: ssh WORKER $(worker_command) worker $address <$token_file"

    setsid "$python" -m sweep cluster=ray cluster.address="$address" cluster.nodes="$nodes" \
        ++cluster.wait_s=600 "$@" &
    sweep=$!
    trap 'kill "$sweep" 2>/dev/null || true' TERM HUP
    trap 'kill -INT "$sweep" 2>/dev/null || true' INT
    # A signal ends `wait` early, while the sweep is still saving.
    while kill -0 "$sweep" 2>/dev/null; do wait "$sweep" || true; done
    wait "$sweep"
}

if [[ ${1:-} == head && ${2:-} =~ ^[1-9][0-9]*$ ]]; then
    run_head "${@:2}"
elif [[ ${1:-} == worker && -n ${2:-} ]]; then
    run_worker "${@:2}"
else
    echo "usage: $0 head NODES +exp=NAME [overrides] | worker HOST:PORT <TOKEN_FILE" >&2
    exit 2
fi
