# The recipe's image, in the first of enroot, Docker and Podman that the node has.
kind: container
