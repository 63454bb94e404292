"""Turns stored events into figures and verdicts, with plain functions."""
