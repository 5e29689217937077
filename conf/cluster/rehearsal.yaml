# Rehearses a run with virtual nodes and a stand-in server, on a private Ray cluster. Every metric is simulated.
kind: rehearsal
virtual_nodes: 1  # for each GPU type
