"""Long work as a generator that pauses often, so that its caller can let an event loop run in between.

A thread is no help with Python code: it keeps the interpreter's lock for milliseconds at a time, and the loop would
wait that long for each of its events.
"""

import asyncio
from collections.abc import Generator, Iterator, Sequence
from time import perf_counter
from typing import TypeAlias, TypeVar

_Result = TypeVar("_Result")

Steps: TypeAlias = Generator[None, None, _Result]

SLICE_SECONDS = 0.002
_TEXT_CHARACTERS = 64  # what one more text in a batch costs, however short


async def sliced(steps: Steps[_Result]) -> _Result:
    """Runs the steps to their result, and lets the event loop run after each slice of time."""
    deadline = perf_counter() + SLICE_SECONDS
    try:
        while True:
            next(steps)
            if perf_counter() > deadline:
                await asyncio.sleep(0)
                deadline = perf_counter() + SLICE_SECONDS
    except StopIteration as stop:
        result: _Result = stop.value
        return result


def finish(steps: Steps[_Result]) -> _Result:
    """Runs the steps all at once, for short work or on another thread."""
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        result: _Result = stop.value
        return result


def batches(texts: Sequence[str], characters: int) -> Iterator[list[str]]:
    """Yields runs of texts that are within that size. A longer text goes alone."""
    batch: list[str] = []
    size = 0
    for text in texts:
        if batch and size + len(text) > characters:
            yield batch
            batch, size = [], 0
        batch.append(text)
        size += len(text) + _TEXT_CHARACTERS
    if batch:
        yield batch
