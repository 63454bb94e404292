"""The built-in stacks, installed as `bench_runners` and found by entry point."""
