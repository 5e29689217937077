"""Starts an experiment from a published recipe, and gives the winner back."""
