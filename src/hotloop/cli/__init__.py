"""The `hotloop` command."""

from hotloop.cli.command import main

__all__ = ["main"]
