"""Serving: starts a deployment, says when it is ready, reports its health and stops it."""
