# The engine that is installed beside the runner, or on PATH.
kind: host
