"""What is measured beside the ranks, and the live display."""
