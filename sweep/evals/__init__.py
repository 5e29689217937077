"""Accuracy checks against a server that is up."""
