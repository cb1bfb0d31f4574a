"""How fast a backend works, gathered from the parts of the ledger that have measured it."""

from typing import NamedTuple

from milepost.core.backend_state import BackendState
from milepost.core.prefill_speed import PrefillSpeed
from milepost.insight.history import History
from milepost.store.store import CheckpointStore


class MeasuredPace(NamedTuple):
    """The `Pace` by which the gain is put in seconds."""

    backend: BackendState
    history: History
    store: CheckpointStore | None

    def prefill_speed(self, model: str) -> PrefillSpeed | None:
        """Return how fast the backend prefills a model, if that has been measured."""
        return self.history.prefill_speed(self.backend, model)

    def copy_seconds(self, tokens: int) -> float:
        """Return how long the engine would take to copy a conversation to its prompt cache.

        That is 0 unless Milepost has turned this cache off, since the engine otherwise makes its
        copies either way. A copy is taken to be as quick as a save to RAM. It is slower where the
        engine has to fill fresh memory, so this errs against Milepost.
        """
        store = self.store
        if store is None or not store.limits.owns_memory:
            return 0.0
        known = store.backends.get(self.backend.name)
        if known is None:
            return 0.0
        group = store.catalogue.groups.get(known.capabilities.group or "")
        if group is None:
            return 0.0
        size = group.sizes.expected(tokens, checkpoints=())  # which the copy shares with its slot
        return known.save_seconds(size)
