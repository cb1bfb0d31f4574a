"""Strata, which holds one *live* history with a *chain* of checkpoints along it.

It may *park* other histories in RAM. A request can *pin* one checkpoint, so that it is not evicted.
A request can also be *transient*: it takes no checkpoint but the root, and is never parked.

`checkpoints` has the engine's rules for one history, `parking` has those for the others, `mirror`
follows all of them, and `engine` speaks to the server.
"""

from milepost.engines.strata.engine import Strata

__all__ = ["Strata"]
