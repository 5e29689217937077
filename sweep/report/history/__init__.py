"""Several runs together: what changed between them, and one report over them all."""
