# An existing Ray cluster.
kind: ray
address: auto  # RAY_ADDRESS, or else the cluster that runs on this machine
nodes: 1       # how many to wait for before starting
aliases: {}    # the name that a node reports -> a card, such as Graphics-Device: b300
