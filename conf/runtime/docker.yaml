# The recipe's image, in Docker.
kind: docker
