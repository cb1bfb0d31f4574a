"""Who owns each stored response, in the state folder, so that a restart neither opens nor loses one.

Each line is a JSON array: the format's version, an id, its backend and its tenant.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path

import msgspec

from milepost.private_files import Write, append_private, replace_private, writing
from milepost.state.changes import ResponseStored
from milepost.state.ledger import MOST_RESPONSES, Ledger

VERSION = 1
_Line = tuple[int, str, str, str | None]


def read_responses(path: Path) -> list[ResponseStored]:
    """Read the file, oldest first. It blocks."""
    found = []
    with suppress(OSError):  # writing will report it
        for line in path.read_bytes().splitlines():
            with suppress(ValueError):  # cut short by a crash
                version, response_id, backend, tenant = msgspec.json.decode(line, type=_Line)
                found += [ResponseStored(response_id, backend, tenant)] if version == VERSION else []
    return found


@asynccontextmanager
async def responses_kept(ledger: Ledger, folder: Path, port: int) -> AsyncIterator[None]:
    """Read the file, and append to it. Once half of it is out of date, it is written afresh."""
    path = folder / f"responses-{port}.jsonl"
    found = await asyncio.to_thread(read_responses, path)
    for stored in found[-MOST_RESPONSES:]:
        ledger.apply(stored, 0.0)
    written, lines = ledger.responses_stored, len(found)

    def due(last: bool) -> Write | None:
        nonlocal written, lines
        new, written = ledger.responses_stored - written, ledger.responses_stored
        if not new:
            return None
        if not 0 < lines <= 2 * MOST_RESPONSES:
            lines = len(ledger.responses)
            return partial(_write, replace_private, path, [*ledger.responses.values()])
        lines += new
        return partial(_write, append_private, path, [*islice(reversed(ledger.responses.values()), new)][::-1])

    async with writing(due, "cannot write the owners of stored responses"):
        yield


def _write(how: Callable[[Path, bytes], None], path: Path, responses: Sequence[ResponseStored]) -> None:
    lines = [(VERSION, each.response_id, each.backend, each.tenant) for each in responses]
    how(path, b"\n" + msgspec.json.Encoder().encode_lines(lines))
