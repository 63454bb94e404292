"""Other tools' logs, read into runs."""
