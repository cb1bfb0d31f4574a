"""Work out from an engine's counts of cached tokens what it does not say about its model.

Each kind of model predicts a different count for a prompt that branches off a cached one. A count
that only some kinds predict is a vote for those, and against the others.
"""

from collections.abc import Iterable, Sequence

from milepost.config import BackendSettings
from milepost.core.entry import ATTENTION, HYBRID, Entry, MemoryType, sliding_window
from milepost.core.file_sizes import USUAL_WINDOW
from milepost.core.prompt import Prompt
from milepost.core.protocols import MirrorSnapshot, SnapshotEntry
from milepost.core.request import RoutingRequest

MAX_VOTES = 8  # a belief can be overturned in about this many requests, however old it is
MISS_VOTES = 1  # for reusing nothing: the entry may just have been gone
REWIND_VOTES = 2  # for reusing all that matched: a checkpoint may just have been near
CHECKPOINT_VOTES = 6  # for resuming at an expected checkpoint, well short of what matched
SNAPSHOT_VOTES = 2  # for the kind that a snapshot names


class MemoryTypeEstimator:
    """An estimate of whether a model can rewind, and whether its output comes back as generated."""

    def __init__(self, kinds: Sequence[MemoryType]) -> None:
        self._votes = dict.fromkeys(kinds, 0)
        self.current = kinds[0]  # the kind with the most votes, and the earliest on a tie
        self.output_reused = True
        self.block = 1  # the engine reuses only whole blocks of this many tokens

    @classmethod
    def of(
        cls,
        settings: BackendSettings,
        window: MemoryType | None = None,
    ) -> "MemoryTypeEstimator":
        """Return an estimator over the kinds that a backend's settings allow.

        Until a branch shows otherwise, a model is taken to rewind.
        """
        if window is None:
            window = sliding_window(settings.window or USUAL_WINDOW)
        kinds = [ATTENTION, HYBRID, window]
        allowed: str = settings.model_kind
        if allowed == "auto" and settings.window:
            allowed = "window"
        return cls([kind for kind in kinds if allowed in ("auto", kind.kind)])

    @property
    def proven(self) -> bool:
        """Tell whether a setting or a count has told the believed kind from the others."""
        return len(self._votes) == 1 or any(self._votes.values())

    @property
    def rewinds(self) -> bool:
        """Tell whether the model is believed to resume at any token."""
        return self.current == ATTENTION

    def settle(self, rewinds: bool) -> None:
        """Take a probe's word on whether the model can go back to any token."""
        if rewinds:
            self._votes = {ATTENTION: self._votes.get(ATTENTION, 0)}
        else:
            self._votes.pop(ATTENTION, None)
            if not self._votes:
                self._votes[HYBRID] = 0
        self._elect()

    def snapshot(self, entries: Iterable[SnapshotEntry]) -> MirrorSnapshot:
        """Return a snapshot of these entries, with the model's kind if that is proven."""
        kind = None
        if self.proven:
            kind = self.current
        return MirrorSnapshot(tuple(entries), kind, self.output_reused)

    def restore(self, snapshot: MirrorSnapshot) -> None:
        """Believe what a snapshot says of the model, with a lead that counts can overturn."""
        self.output_reused = snapshot.output_reused
        kind = snapshot.memory_type
        if kind is not None and kind != self.current:
            self._votes = dict.fromkeys(self._votes, -1)
            self._votes[kind] = SNAPSHOT_VOTES
            self.current = kind

    def common(self, entry: Entry, prompt: Prompt) -> int:
        """Count the tokens that an entry shares with a prompt, its output too if that returns."""
        return entry.common(prompt, self.output_reused)

    def reuse(self, entry: Entry, prompt: Prompt, kind: MemoryType | None = None) -> int:
        """Count the tokens of a prompt that an entry spares, on `kind` or the believed kind.

        Every engine prefills the last token again, to sample from it.
        """
        common = entry.common(prompt, self.output_reused)
        resumed = entry.resume(common, kind or self.current)
        return min(resumed, max(prompt.tokens - 1, 0))

    def explains(self, entry: Entry, request: RoutingRequest, cached: int) -> bool:
        """Tell whether resuming from `entry` gives this count on some kind of model."""
        without_output = entry.common(request.prompt)
        with_output = entry.common(request.prompt, output_reused=True)
        for kind in self._votes:
            for common in {without_output, with_output}:
                if abs(entry.resume(common, kind) - cached) <= request.tolerance:
                    return True
        return False

    def learn(self, entry: Entry, request: RoutingRequest, cached: int) -> None:
        """Learn from the engine's count of cached tokens for a request whose source was `entry`."""
        common = entry.common(request.prompt, output_reused=True)
        could_reuse_output = entry.output > 0 and common == entry.length
        if cached and could_reuse_output:
            middle_of_output = entry.prompt.tokens + entry.output // 2
            self.output_reused = cached > middle_of_output
        if max(cached, common) <= request.tolerance:
            return  # too short to tell the kinds apart

        fitting = [kind for kind in self._votes if self._fits(kind, entry, request, cached)]
        tells_kinds_apart = 0 < len(fitting) < len(self._votes)
        if not tells_kinds_apart:
            return
        if not cached:
            self._vote(fitting, MISS_VOTES)
        elif ATTENTION in fitting:
            self._vote(fitting, REWIND_VOTES)
        else:
            self._vote(fitting, CHECKPOINT_VOTES)

    def _fits(self, kind: MemoryType, entry: Entry, request: RoutingRequest, cached: int) -> bool:
        """Tell whether a model of this kind would have given this count."""
        prompt = request.prompt
        if request.exact and kind == ATTENTION:
            # Exact keys never match more than the tokens do, so no tolerance excuses a shortfall.
            surely_common = min(entry.common(prompt), prompt.tokens - 1)
            if cached + self.block <= surely_common:
                return False
        return abs(self.reuse(entry, prompt, kind) - cached) <= request.tolerance

    def _vote(self, fitting: Sequence[MemoryType], weight: int) -> None:
        """Add votes to the kinds that fit a count, take as many from the others, and elect anew.

        No kind has more than `MAX_VOTES` for it or against it.
        """
        for kind, votes in self._votes.items():
            if kind in fitting:
                self._votes[kind] = min(votes + weight, MAX_VOTES)
            else:
                self._votes[kind] = max(votes - weight, -MAX_VOTES)
        self._elect()

    def _elect(self) -> None:
        self.current = max(self._votes, key=self._votes.__getitem__)
