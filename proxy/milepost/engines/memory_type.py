"""Work out from an engine's counts of cached tokens what it does not say about its model."""

from collections.abc import Iterable, Sequence

from milepost.config import BackendSettings
from milepost.core.entry import ATTENTION, HYBRID, Entry, MemoryType, sliding_window
from milepost.core.file_sizes import USUAL_WINDOW
from milepost.core.prompt import Prompt
from milepost.core.protocols import MirrorSnapshot, SnapshotEntry
from milepost.core.request import RoutingRequest

MOST_VOTES = 8  # a belief can be overturned in this many requests, however old it is
PROOF = 6  # votes for resuming just where a checkpoint was expected, well short of what matched


class MemoryTypeEstimator:
    """Estimates whether the model can rewind, and whether output comes back as it was generated."""

    def __init__(self, kinds: Sequence[MemoryType]) -> None:
        self._votes = dict.fromkeys(kinds, 0)
        self.current = kinds[0]
        self.output_reused = True
        self.block = 1  # the engine reuses only whole blocks of this many tokens

    @classmethod
    def of(cls, settings: BackendSettings, window: MemoryType | None = None) -> "MemoryTypeEstimator":
        """Allow the kinds that the settings do. Until a branch shows otherwise, a model is taken to rewind."""
        kinds = [ATTENTION, HYBRID, window or sliding_window(settings.window or USUAL_WINDOW)]
        named = "window" if settings.model_kind == "auto" and settings.window else settings.model_kind
        return cls([kind for kind in kinds if named in ("auto", kind.kind)])

    @property
    def proven(self) -> bool:
        """Tell whether a setting or a count has told the believed kind from the others."""
        return len(self._votes) == 1 or any(self._votes.values())

    def settle(self, rewinds: bool) -> None:
        """Take a probe's word on whether the model can go back to any token."""
        left = {kind: votes for kind, votes in self._votes.items() if (kind == ATTENTION) == rewinds}
        self._votes = left or {ATTENTION if rewinds else HYBRID: 0}
        self.current = max(self._votes, key=self._votes.__getitem__)

    def snapshot(self, entries: Iterable[SnapshotEntry]) -> MirrorSnapshot:
        return MirrorSnapshot(tuple(entries), self.current if self.proven else None, self.output_reused)

    def restore(self, snapshot: MirrorSnapshot) -> None:
        self.output_reused = snapshot.output_reused
        if snapshot.memory_type is not None and snapshot.memory_type != self.current:
            self._votes = dict.fromkeys(self._votes, -1) | {snapshot.memory_type: 2}
            self.current = snapshot.memory_type

    def common(self, entry: Entry, prompt: Prompt) -> int:
        return entry.common(prompt, self.output_reused)

    def reuse(self, entry: Entry, prompt: Prompt, kind: MemoryType | None = None) -> int:
        """Count the tokens that an entry spares. Every engine prefills the last again, to sample from it."""
        resumed = entry.resume(entry.common(prompt, self.output_reused), kind or self.current)
        return min(resumed, max(prompt.tokens - 1, 0))

    def explains(self, entry: Entry, request: RoutingRequest, cached: int) -> bool:
        """Tell whether resuming from `entry` gives this count on some kind of model."""
        commons = {entry.common(request.prompt), entry.common(request.prompt, output_reused=True)}
        counts = (entry.resume(common, kind) for kind in self._votes for common in commons)
        return any(abs(count - cached) <= request.tolerance for count in counts)

    def learn(self, entry: Entry, request: RoutingRequest, cached: int) -> None:
        prompt, tolerance = request.prompt, request.tolerance
        most = entry.common(prompt, output_reused=True)
        if cached and entry.output and most == entry.length:
            self.output_reused = cached > entry.prompt.tokens + entry.output // 2
        if max(cached, most) <= tolerance:
            return  # too short to tell the kinds apart
        fits = {kind: abs(self.reuse(entry, prompt, kind) - cached) <= tolerance for kind in self._votes}
        if ATTENTION in fits and request.exact and cached + self.block <= min(entry.common(prompt), prompt.tokens - 1):
            fits[ATTENTION] = False  # exact keys never match more than the tokens do
        if all(fits.values()) or not any(fits.values()):
            return
        if not cached:
            weight = 1  # the entry may just have been gone
        elif fits.get(ATTENTION):
            weight = 2  # a checkpoint may just have been near
        else:
            weight = PROOF
        for kind, fit in fits.items():
            votes = self._votes[kind] + (weight if fit else -weight)
            self._votes[kind] = max(-MOST_VOTES, min(MOST_VOTES, votes))
        self.current = max(self._votes, key=self._votes.__getitem__)
