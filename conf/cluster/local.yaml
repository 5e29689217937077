# Starts a private Ray cluster on this machine. It listens on loopback only.
kind: local
