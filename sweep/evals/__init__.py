"""Accuracy evals against a running server."""
