"""Placement, the Ray actors and the run loop."""
