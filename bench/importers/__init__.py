"""Reads the logs of other training tools and stores them as runs."""
