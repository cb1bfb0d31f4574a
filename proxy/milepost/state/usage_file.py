"""Keep the usage in the state folder, in `usage-PORT.json`.

The file has every replica's rows, so that any one of them can refill a Redis that has lost its own.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from operator import attrgetter
from pathlib import Path

import msgspec
import structlog

from milepost.private_files import Write, replace_private, writing
from milepost.state.usage import Totals, UsageBook, UsageRow

log = structlog.get_logger()

VERSION = 1
WRITE_INTERVAL = 10.0  # seconds between writes, and so of usage that a crash can lose without Redis

# A row's day, source, tenant and user, and then its totals in the order of their fields.
_StoredRow = tuple[int, int, str, str, tuple[int, int, int, int, int, int, float]]
_stored_totals = attrgetter(
    "requests",
    "failed_requests",
    "estimated_requests",
    "prompt_tokens",
    "cached_tokens",
    "output_tokens",
    "wait_seconds",
)


class _Document(msgspec.Struct):
    """The whole file. The rows are decoded only once the version is known."""

    version: int
    rows: msgspec.Raw = msgspec.Raw(b"[]")


@asynccontextmanager
async def usage_kept(
    book: UsageBook, folder: Path, port: int, clock: Callable[[], float]
) -> AsyncIterator[None]:
    """Load the usage from its file, and keep the file current while the context is open."""
    path = folder / f"usage-{port}.json"
    found = await asyncio.to_thread(read_usage, path)
    book.merge(found or ())
    written_revision = book.revision
    written_at = -math.inf

    def next_write(last: bool) -> Write | None:
        nonlocal written_revision, written_at
        if found is None or book.revision == written_revision:
            return None
        if not last and clock() - written_at < WRITE_INTERVAL:
            return None
        written_revision = book.revision
        written_at = clock()
        return partial(_write, path, list(book))

    warning = "cannot write the usage; it will not outlive Milepost"
    async with writing(next_write, warning, retries=True):
        yield


def read_usage(path: Path) -> list[UsageRow] | None:
    """Return the rows in a file, or None if it is a later release's and must be left alone.

    A file that is missing or damaged counts as empty. This blocks.
    """
    try:
        document = msgspec.json.decode(path.read_bytes(), type=_Document)
        if document.version > VERSION:
            log.warning("the usage is from a later release and is left alone", path=str(path))
            return None
        rows = msgspec.json.decode(document.rows, type=list[_StoredRow])
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, RecursionError) as error:
        cause = type(error).__name__
        log.warning("cannot read the usage; starting without it", path=str(path), cause=cause)
        return []
    return [
        UsageRow(day, source, tenant, user, Totals(*totals))
        for day, source, tenant, user, totals in rows
    ]


def _write(path: Path, rows: Sequence[UsageRow]) -> None:
    stored = [(*row.key, _stored_totals(row.totals)) for row in rows]
    replace_private(path, msgspec.json.encode({"version": VERSION, "rows": stored}))
