"""What a drained backend must still find out, so that its files are not stranded when it stops.

Another engine joins a group by its marker and its fingerprints, and only an engine of that group
can provide them.
"""

from milepost.fleet.pools import Backend
from milepost.store.recognition import may_have_heir
from milepost.store.store import CheckpointStore
from milepost.store.upkeep.stages import is_recognisable


def is_handing_over(store: CheckpointStore, backend: Backend) -> bool:
    """Tell whether a backend has probes left that could bring its files to another."""
    known = store.backends.get(backend.name)
    if known is None or not backend.usable or backend.engine.slot_probe() is None:
        return False
    group = store.catalogue.groups.get(known.capabilities.group or "")
    if group is None or not may_have_heir(group, store.catalogue, store.backends.values()):
        return False
    return bool(known.capabilities.prospects) or not is_recognisable(group)
