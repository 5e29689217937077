"""Reads the traces of a profiler, and divides the time of each step among the kinds of kernels."""
