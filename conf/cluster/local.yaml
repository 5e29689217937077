# A private Ray on this machine, on loopback only.
kind: local
