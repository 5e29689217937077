# The recipe's image, in enroot.
kind: enroot
