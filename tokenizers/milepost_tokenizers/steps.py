"""Run long work in steps, so that an event loop can run in between.

A function that returns `Steps[T]` is a generator. It says `yield` wherever it may be paused, and
returns a T. Another such function calls it with `yield from`, and `sliced` or `finish` runs it.

A thread would be no help with Python code. It keeps the interpreter's lock for milliseconds at a
time, and the loop would wait that long for each of its events.
"""

import asyncio
from collections.abc import Generator, Iterator, Sequence
from time import perf_counter
from typing import TypeAlias, TypeVar

_Result = TypeVar("_Result")

Steps: TypeAlias = Generator[None, None, _Result]

SLICE_SECONDS = 0.002
_OVERHEAD_CHARACTERS = 64  # what one more text in a batch costs, however short it is


async def sliced(steps: Steps[_Result]) -> _Result:
    """Run steps to their result, and let the event loop run after each slice of time."""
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
    """Run steps to their result without a pause, for short work or on another thread."""
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        result: _Result = stop.value
        return result


def batches(texts: Sequence[str], max_characters: int) -> Iterator[list[str]]:
    """Yield the texts in order, in batches of a bounded size. A longer text goes alone."""
    batch: list[str] = []
    size = 0
    for text in texts:
        if batch and size + len(text) > max_characters:
            yield batch
            batch = []
            size = 0
        batch.append(text)
        size += len(text) + _OVERHEAD_CHARACTERS
    if batch:
        yield batch
