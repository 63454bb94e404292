"""Turns a request into a plan, and refuses whatever cannot run."""
