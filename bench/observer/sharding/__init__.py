"""Where each rank keeps its part of a parameter, so that the observer can read and replace it."""
