"""`prompt`: count, check and trim prompts."""

import click


@click.group()
def prompt() -> None:
    """Count, check and trim prompts."""
