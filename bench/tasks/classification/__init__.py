"""Text classification: single sentences or pairs."""
