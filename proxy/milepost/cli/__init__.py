"""The `milepost` command, which reads flags, variables and a config file, and runs a command."""

from milepost.cli.commands import main

__all__ = ["main"]
