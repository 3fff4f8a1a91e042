"""The command line: a thin layer on the package's functions."""

from camoquant.cli.commands import main

__all__ = ["main"]
