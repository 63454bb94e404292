"""What the observer has to know of particular libraries. None is imported unless a script does."""
