"""Settings as values, each declared once.

A field of `Settings`, of `BackendSettings` or of an engine's options is declared with `setting`:
its default, its *kind* (how it is read) and its meaning. Its flag, its variable, its key in the
config file, its line in `--help` and its row in the docs all follow from that.
`milepost.cli.settings` reads them.
"""

from milepost.config.settings import GIB, MIB, BackendSettings, Settings, Tenant, User

__all__ = ["GIB", "MIB", "BackendSettings", "Settings", "Tenant", "User"]
