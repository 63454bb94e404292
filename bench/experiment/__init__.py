"""The workflows, one in each file, and the probes and repeats that they share."""
