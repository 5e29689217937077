import os

# A plan must depend neither on the real hub nor on what this machine has cached of it.
os.environ.setdefault("SWEEP_PLAN_FROM_HUB", "0")
