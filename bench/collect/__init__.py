"""Measures the host and its GPUs from outside the ranks, and shows live progress."""
