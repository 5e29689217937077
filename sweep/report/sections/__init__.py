"""Each file turns rows into one part of a `Document`."""
