"""Long work as a generator that pauses often, so that its caller can let an event loop run in between.

A thread is no help with Python code: it keeps the interpreter's lock for milliseconds at a time, and the loop would
wait that long for each of its events.
"""

import asyncio
from collections.abc import Generator
from time import perf_counter
from typing import TypeAlias, TypeVar

_Result = TypeVar("_Result")

Steps: TypeAlias = Generator[None, None, _Result]

SLICE_SECONDS = 0.002


async def sliced(steps: Steps[_Result]) -> _Result:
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
    """All at once, for short work or another thread."""
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        result: _Result = stop.value
        return result
