"""The stand-in server, and the inputs that a rehearsal uses in place of real ones."""
