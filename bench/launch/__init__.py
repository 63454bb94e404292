"""Plan an experiment, then start, place, pace and stop its ranks."""
