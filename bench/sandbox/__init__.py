"""Runs a user's command so that the kernel keeps its writes away from the user's files."""
