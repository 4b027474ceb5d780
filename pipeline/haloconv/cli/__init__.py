"""The command line."""

from haloconv.cli.commands import main

__all__ = ["main"]
