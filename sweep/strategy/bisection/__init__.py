"""Finds the first bad commit or image. docs/reference/judging.md gives the rules."""
