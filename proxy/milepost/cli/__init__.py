"""The `milepost` command: turns flags, variables and a config file into `Settings`, and runs a command."""

from milepost.cli.commands import main

__all__ = ["main"]
