# The recipe's image, in Podman.
kind: podman
