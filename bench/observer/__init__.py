"""Runs inside the ranks of a user's script. It needs only the standard library and torch."""
