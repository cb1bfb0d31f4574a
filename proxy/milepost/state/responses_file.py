"""Who owns each stored response, in the state folder, so that a restart neither opens nor loses one.

Each line is a JSON array: the format's version, an id, its backend and its tenant.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import islice
from pathlib import Path

import msgspec
import structlog

from milepost.state.changes import Noted
from milepost.state.ledger import MOST_RESPONSES, Ledger

log = structlog.get_logger()

VERSION = 1
INTERVAL = 0.25  # seconds of responses whose owners a crash can lose

_Line = tuple[int, str, str, str | None]


class ResponsesFile:
    """Its methods block."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines = 0
        self._failing = False

    def read(self) -> list[Noted]:
        found = []
        with suppress(OSError):  # writing will report it
            for line in self._path.read_bytes().splitlines():
                with suppress(ValueError):  # cut short by a crash
                    version, response_id, backend, tenant = msgspec.json.decode(line, type=_Line)
                    found += [Noted(response_id, backend, tenant)] if version == VERSION else []
        self._lines = len(found)
        return found[-MOST_RESPONSES:]

    def append(self, noted: Sequence[Noted]) -> None:
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _write(self._path, noted, "ab")
            self._lines += len(noted)
            if self._lines > 2 * MOST_RESPONSES:
                _write(draft := self._path.with_suffix(".new"), newest := self.read(), "wb")
                draft.replace(self._path)
                self._lines = len(newest)
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.warning("cannot write the owners of stored responses", cause=str(error))
            self._failing = True


@asynccontextmanager
async def responses_kept(ledger: Ledger, folder: Path, port: int) -> AsyncIterator[None]:
    file = ResponsesFile(folder / f"responses-{port}.jsonl")
    for noted in await asyncio.to_thread(file.read):
        ledger.apply(noted, 0.0)
    written = ledger.responses_noted
    stopping = asyncio.Event()

    async def follow() -> None:
        nonlocal written
        while not stopping.is_set() or written != ledger.responses_noted:
            with suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), INTERVAL)
            newest = [*islice(reversed(ledger.responses.values()), ledger.responses_noted - written)]
            written = ledger.responses_noted
            if newest:
                await asyncio.to_thread(file.append, newest[::-1])

    following = asyncio.create_task(follow())
    try:
        yield
    finally:
        stopping.set()
        await following


def _write(path: Path, noted: Sequence[Noted], mode: str) -> None:
    lines = [(VERSION, each.response_id, each.backend, each.tenant) for each in noted]
    with open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(b"\n" + msgspec.json.Encoder().encode_lines(lines))
