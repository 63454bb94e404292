"""The versioned run folder."""
