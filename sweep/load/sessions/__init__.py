"""Plays recorded sessions: their order of events, their prompts and their columns."""
