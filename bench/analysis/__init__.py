"""Plain functions from stored events to figures and verdicts."""
