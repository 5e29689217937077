"""Tuning searches the plan's servers for the best one, and boots only a few of them."""
