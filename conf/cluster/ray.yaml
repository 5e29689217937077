# Uses a Ray cluster that is already running.
kind: ray
address: auto  # auto means $RAY_ADDRESS, or else the cluster that runs on this machine
nodes: 1       # how many nodes to wait for before starting
aliases: {}    # maps a GPU name that a node reports to a GPU type, as in Graphics-Device: b300
