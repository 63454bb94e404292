"""Runs any bench.tasks.own.TextTask: caches its examples, batches them and joins its outputs."""
