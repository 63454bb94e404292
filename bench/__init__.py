"""Compare distributed training stacks. The public surface is listed in docs/architecture.md."""
