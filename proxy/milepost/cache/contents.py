"""A mirror's contents as plain values, from which another replica's mirror of the same backend is filled."""

from dataclasses import dataclass

from milepost.cache.entry import Entry, Rewind

PARKED = -1


@dataclass(frozen=True, slots=True)
class Held:
    entry: Entry
    place: int = 0  # in the engine's own terms: a slot, a kind of entry, or PARKED
    model: str = ""  # on an engine with a cache for each
    peak: int = 0  # see `llamacpp.prompt_cache.Cached`


@dataclass(frozen=True, slots=True)
class Contents:
    """Adopting adds to what a mirror holds, so long contents can be adopted in parts."""

    held: tuple[Held, ...] = ()  # least recently used first
    rewind: Rewind | None = None  # None until a count has shown it
    replies_return: bool = True
    guess: str = ""  # how the server seems to have been started
    capacity: int | None = None
