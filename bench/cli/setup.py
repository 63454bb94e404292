"""`bench setup`."""

import click


@click.group()
def setup() -> None:
    """Build and install a stack that pip alone cannot."""
