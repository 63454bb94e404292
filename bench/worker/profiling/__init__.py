"""Inside a rank's untimed launch: finds out where each moment of some steps is spent."""
