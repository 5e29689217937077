"""Measuring: one call takes a running deployment and one point or eval, and returns one row."""
