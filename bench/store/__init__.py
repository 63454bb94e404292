"""Reads and writes the versioned folders that hold experiments and runs."""
