"""The typed messages and events between the launcher and its ranks. Standard library only."""
