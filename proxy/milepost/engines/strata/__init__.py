"""Strata, which holds one live history with a *chain* of checkpoints along it, and may *park* others in RAM.

A request can *pin* one checkpoint, or ask for none at all. `checkpoints` has the engine's rules for one history,
`mirror` follows all of them, and `engine` speaks to the server.
"""

from milepost.engines.strata.engine import Strata

__all__ = ["Strata"]
