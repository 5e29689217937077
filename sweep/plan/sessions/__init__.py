"""Reads recorded agent sessions and conversations, and works out how each is to be played."""
