"""Prompts, the streaming client and the figures worked out from its records."""
