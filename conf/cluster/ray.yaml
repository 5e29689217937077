# An existing Ray cluster.
kind: ray
address: auto  # RAY_ADDRESS, or else the cluster that runs on this machine
aliases: {}    # the name that a node reports -> a card, such as Graphics-Device: b300
