"""Keep the owner of each stored response in the state folder, in `responses-PORT.jsonl`.

Without it, a restart would either lose a response or open it to others. Each line is a JSON
array of the format's version, the response's id, its backend, its tenant and its user.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import msgspec

from milepost.private_files import Write, append_private, replace_private, writing
from milepost.state.changes import ResponseStored
from milepost.state.ledger import MAX_RESPONSES, Ledger

VERSION = 2


class _Line(msgspec.Struct, array_like=True):
    """One line of the file."""

    version: int
    response_id: str
    backend: str
    tenant: str | None
    user: str = ""  # version 1 has none


def read_responses(path: Path) -> list[ResponseStored]:
    """Return the responses that a file lists, oldest first. This blocks."""
    try:
        data = path.read_bytes()
    except OSError:  # if the cause lasts, the first write reports it
        return []
    responses = []
    for text in data.splitlines():
        try:
            line = msgspec.json.decode(text, type=_Line)
        except ValueError:  # blank, or cut short by a crash
            continue
        if line.version <= VERSION:
            responses.append(ResponseStored(line.response_id, line.backend, line.tenant, line.user))
    return responses


@asynccontextmanager
async def responses_kept(ledger: Ledger, folder: Path, port: int) -> AsyncIterator[None]:
    """Load the responses' owners from their file, and append new ones while the context is open."""
    path = folder / f"responses-{port}.jsonl"
    found = await asyncio.to_thread(read_responses, path)
    for response in found[-MAX_RESPONSES:]:
        ledger.apply(response, 0.0)
    written_count = ledger.responses_stored
    lines_in_file = len(found)

    def next_write(last: bool) -> Write | None:
        nonlocal written_count, lines_in_file
        new_count = ledger.responses_stored - written_count
        if not new_count:
            return None
        written_count = ledger.responses_stored

        if lines_in_file == 0 or lines_in_file > 2 * MAX_RESPONSES:  # half of it is out of date
            lines_in_file = len(ledger.responses)
            return partial(_write, replace_private, path, list(ledger.responses.values()))
        lines_in_file += new_count
        return partial(_write, append_private, path, _newest(ledger, new_count))

    async with writing(next_write, "cannot write the owners of stored responses"):
        yield


def _newest(ledger: Ledger, count: int) -> list[ResponseStored]:
    """Return the last `count` responses in their order, without going through the others."""
    responses = list(islice(reversed(ledger.responses.values()), count))
    responses.reverse()
    return responses


def _write(
    write_file: Callable[[Path, bytes], None],
    path: Path,
    responses: Sequence[ResponseStored],
) -> None:
    """Write a line for each response. A line break comes first, to end one that a crash cut."""
    lines = [(VERSION, stored.response_id, stored.backend, *stored.owner) for stored in responses]
    write_file(path, b"\n" + msgspec.json.Encoder().encode_lines(lines))
