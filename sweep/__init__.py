"""A distributed sweep runner for LLM serving."""

__version__ = "0.1.0"
