"""Whether two arms did the same work. judge.py is the entry, and docs/parity.md the method."""
