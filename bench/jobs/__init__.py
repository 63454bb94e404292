"""What is trained: the job model, the built-in jobs, overrides and arms."""
