"""Make one KV event of those that carry on from each other.

Some releases of SGLang send an event for each page. Taken singly, every page would become a span
of its own.
"""

from array import array
from collections.abc import Iterable
from dataclasses import replace

from milepost.engines.kv_events.blocks import has_tokens, is_in_pages
from milepost.engines.kv_events.decode import Cleared, Event, Hash, Removed, Stored
from milepost_tokenizers.steps import Steps


def merged(events: Iterable[Event]) -> Steps[list[Event]]:
    """Return the events with each run of removals, and of consecutive stored pages, as one."""
    runs: list[list[Event]] = []
    previous: Event | None = None
    for event in events:
        if previous is not None and _carries_on(previous, event):
            runs[-1].append(event)
        else:
            runs.append([event])
        previous = event
        yield
    return [_as_one(run) for run in runs]


def _carries_on(previous: Event, event: Event) -> bool:
    """Tell whether an event belongs to the same run as the one before it."""
    if isinstance(previous, Cleared) or isinstance(event, Cleared):
        return False
    if previous.tier != event.tier or previous.group != event.group:
        return False
    if isinstance(previous, Stored) and isinstance(event, Stored):
        both_are_pages = _is_pages_with_tokens(previous) and _is_pages_with_tokens(event)
        return both_are_pages and event.parent == previous.hashes[-1]
    return isinstance(previous, Removed) and isinstance(event, Removed)


def _is_pages_with_tokens(event: Stored) -> bool:
    return is_in_pages(event) and has_tokens(event)


def _as_one(run: list[Event]) -> Event:
    """Return one event with the blocks of a whole run, whose events are all of one type."""
    first = run[0]
    if len(run) == 1 or isinstance(first, Cleared):
        return first
    hashes: list[Hash] = []
    tokens = array("I")
    for event in run:
        if not isinstance(event, Cleared):
            hashes += event.hashes
        if isinstance(event, Stored):
            tokens += event.tokens
    if isinstance(first, Removed):
        return replace(first, hashes=tuple(hashes))
    return replace(first, hashes=tuple(hashes), tokens=tokens)
