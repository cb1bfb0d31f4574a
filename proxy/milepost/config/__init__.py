"""Settings as values. `milepost.cli` reads them from flags, variables and the config file."""

from milepost.config.backend import BackendSettings, Policy
from milepost.config.proxy import GIB, MIB, Settings, Tenant

__all__ = ["GIB", "MIB", "BackendSettings", "Policy", "Settings", "Tenant"]
