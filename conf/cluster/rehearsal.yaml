# Virtual nodes and a stand-in server, on a private Ray. Every figure is simulated.
kind: rehearsal
virtual_nodes: 1  # for each card
