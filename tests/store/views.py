"""One backend whose slots and files a test sets by hand, at round prices.

A token takes 1 MB in a file, 1 ms to save or restore, and 10 ms to prefill. A checkpoint takes as much as ten tokens.
Each save or restore takes 2 ms more.
"""

import math
from dataclasses import replace

from milepost.core.backend_state import BackendState, Rate
from milepost.core.entry import Entry
from milepost.core.file_sizes import FileSizes
from milepost.core.prefill_speed import PrefillSpeed
from milepost.core.protocols import NullMirror, PricingContext
from milepost.core.retention import Checkpoint
from milepost.core.slot_files import Capabilities, CompatGroup, SlotFile, Tombstone, Weights
from milepost.store.backend import StoreBackend
from milepost.store.catalogue import Catalogue
from milepost.store.limits import StoreLimits
from milepost.store.store import CheckpointStore
from tests.support.prompts import prompt, text

MB = 10**6
NOW = 1000.0
SIZES = FileSizes(base=0, per_token=MB, checkpoint_base=10 * MB)
GROUP = CompatGroup("g", Weights("tiny"), SIZES, members=("x",), resumes="checkpoints")
CAPABILITIES = Capabilities("pid 1", "tiny", 32_768, GROUP.id, resumes="checkpoints", erases=True, max_checkpoints=8)


def held(name, tokens=1000, *, then=(), used=NOW, output=0, checkpoints=(), **positions):
    """Return the start of the conversation `name`, followed by the tokens `then`."""
    marks = tuple(Checkpoint(position, used) for position in checkpoints)
    return Entry(prompt([*text(name, tokens), *then], **positions), used, ord(name), output, marks)


def saved(name, entry=None, *, mb=None, group=GROUP.id, **fields):
    """Return a file. By default it has 1,000 tokens of the conversation that it is named for."""
    entry = entry or held(name)
    return SlotFile(name, group, entry, (mb or entry.length) * MB, entry.length, **fields)


def dropped(name, mb, group=GROUP.id):
    return Tombstone(name, group, mb * MB)


def catalogue_of(*files, tombstones=(), groups=(GROUP,)):
    return Catalogue(
        {group.id: group for group in groups},
        {file.name: file for file in files},
        {tombstone.name: tombstone for tombstone in tombstones},
    )


class Slots(NullMirror):
    """Idle slots with these entries, and the candidates that they offer to any request."""

    output_reused = True

    def __init__(self, entries):
        self.held = list(entries)
        self.offers = []

    def idle(self):
        return list(enumerate(self.held))

    def entries(self):
        return [entry for entry in self.held if entry]

    def match(self, request):
        return [replace(offer) for offer in self.offers]

    def may_resume(self, request, entry):
        return True


def view_of(
    *entries, files=(), tombstones=(), engine=None, p_return=1.0, p_evicted=1.0, pause=0.0, has_tiers=False, **limits
):
    """Return the view of the backend `x`. `engine` changes its capabilities."""
    store = CheckpointStore(
        StoreLimits(**{"budget": 10**12, "writes": 10**15, **limits}),
        catalogue_of(*files, tombstones=tombstones),
        has_tiers=has_tiers,
    )
    capabilities = replace(CAPABILITIES, **engine or {})
    store.backends["x"] = StoreBackend(capabilities, pending=False, saving=Rate(1e21, 1e12), measured_at=NOW)
    state = BackendState("x", Slots(entries), served_at=NOW - pause, idle_since=NOW - pause)
    speed = PrefillSpeed(100, math.inf)
    return store.view(state, PricingContext(NOW, lambda _: p_return, usual_speed=speed, p_evicted=lambda _: p_evicted))
