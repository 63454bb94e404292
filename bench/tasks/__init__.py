"""Defines tasks, which turn a job's data into batches and a model's outputs into scores."""
